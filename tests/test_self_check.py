import subprocess
import sys

import jax
import pytest

from jaxreg import _self_check
from jaxreg._self_check import CHECKS

COST = CHECKS["squared_error"]


def run(check, capsys, devices=slice(1, 2)):
    """The exit status, and the printed lines."""
    status = _self_check.main({"cost": check}, jax.devices("cpu")[devices])
    return status, capsys.readouterr().out.splitlines()


def test_each_result_is_checked_in_each_precision_on_each_device(capsys):
    status, lines = run(COST, capsys, slice(2))
    assert status == 0
    assert lines[1].count("float32") == lines[1].count("float64") == 2
    assert [line.count(" ok") for line in lines[2:5]] == [4, 4, 4]
    assert lines[-1] == "All 12 match."
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(("factor", "failures"), [(1 + 1e-6, 3), (1.001, 6), (float("nan"), 6)])
def test_a_mismatch_fails_in_the_precisions_that_can_see_it(capsys, factor, failures):
    wrong = COST._replace(compute=lambda rows: [factor * a for a in COST.compute(rows)])
    status, lines = run(wrong, capsys)
    assert status == 1
    assert lines[-1] == f"{failures} of 6 FAILED."


def test_a_result_on_another_device_fails(capsys):
    moved = COST._replace(
        compute=lambda rows: jax.device_put(COST.compute(rows), jax.devices("cpu")[0])
    )
    status, lines = run(moved, capsys)
    assert status == 1
    assert "dtype, shape and devices" in lines[5]


def test_an_exception_fails_and_is_shown(capsys):
    def broken(rows):
        raise RuntimeError("out of memory")

    status, lines = run(COST._replace(compute=broken), capsys)
    assert status == 1
    assert "RuntimeError: out of memory" in lines[5]


@pytest.mark.slow
def test_the_command_passes():
    done = subprocess.run([sys.executable, "-m", "jaxreg"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(name in done.stdout for name in CHECKS)
