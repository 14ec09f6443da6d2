"""Programs are few and bounded, and a user's function is known by what it computes."""

import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxreg import (
    GradientDescent,
    fit_linear,
    fit_linear_stream,
    fit_loess,
    fit_polynomial,
    fit_stl,
    reference,
)
from jaxreg._numerics import programs

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 14))
x, y = X[:, 0], X[:, 0] + RNG.normal(size=60)


def run(code):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_changed_closure_is_never_stale(x64):
    def kernel(u):
        return (1 - u**2) ** power

    for power in (1, 20, 2.5):  # noqa: B007
        assert_allclose(
            fit_loess(x, y, kernel=kernel).predict(), reference.loess(x, y, kernel=kernel)
        )

    def total(power):
        return fit_loess(x, y, kernel=lambda u: (1 - u**2) ** power).predict(x[:3]).sum()

    slope = (total(2.5 + 1e-5) - total(2.5 - 1e-5)) / 2e-5
    assert jax.jit(jax.grad(total))(2.5) == pytest.approx(slope, rel=1e-6)


def test_a_fit_keeps_the_values_that_it_was_made_with():
    table = np.array([1.0, 0.5, 0])
    fit = fit_loess(x, y, kernel=jax.jit(lambda u: jnp.interp(u, jnp.linspace(0, 1, 3), table)))
    table[1] = 0.01
    assert_allclose(fit.predict(), reference.loess(x, y, kernel="triangular"))


@pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
@pytest.mark.parametrize(
    "fit",
    [
        lambda k: fit_loess(x, y, kernel=lambda u: 1 - k * u**2).predict(),
        lambda k: fit_linear(x, y, loss=lambda eta, y: jnp.sqrt(k + (eta - y) ** 2)).theta,
        lambda k: (
            fit_linear(x, y, solver=GradientDescent(max_steps=5, optimizer=optax.adam(k))).theta
        ),
    ],
    ids=["kernel", "loss", "optimizer"],
)
def test_new_functions_with_new_values_compile_nothing(fit, compilations):
    first = fit(0.1)
    compilations.clear()
    results = [fit(k) for k in np.linspace(0.1, 0.9, 30).tolist()]
    assert not compilations
    assert_allclose(results[0], first, rtol=0)
    assert np.all(np.diff([result[1] for result in results]) != 0)


def test_small_fits_share_their_programs(compilations):
    def analyse(columns, degree, series):
        str(fit_linear(X[:, :columns], y).summary())
        fit_polynomial(x, x**2 + y + 5, degree)
        fit_loess(x, X[:, :series]).derivative(x[:series], order=degree - 2)

    analyse(1, 2, 2)
    compilations.clear()
    analyse(14, 3, 7)
    assert not compilations


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux lists its memory maps")
def test_the_least_used_programs_are_dropped(monkeypatch):
    @programs.program("count")
    def sums(values, count):
        return [jnp.sin(values[: k + 1]).sum() for k in range(count % 7, count % 7 + 10)]

    monkeypatch.setattr(programs, "_programs", type(programs._programs)())
    before = programs._memory_maps()
    monkeypatch.setattr(programs, "_MOST_MAPS", before + 100)
    with jax.default_device("cpu"):  # an accelerator's programs take no memory maps
        for count in range(100):
            sums(np.arange(30.0 + count), count)
    assert programs._memory_maps() < before + 200
    assert 0 < len(programs._programs) < 100


@pytest.mark.parametrize(
    "optimizer", [optax.adam(0.1), optax.lookahead(optax.sgd(0.5), 3, 0.5), optax.lbfgs()]
)
def test_optimisers_work_and_pickle(optimizer):
    solver = GradientDescent(optimizer=optimizer, tol=1e-7)
    line = pickle.loads(pickle.dumps(fit_linear(x, y, solver=solver)))
    assert_allclose(line.theta, reference.fit_linear(x, y), atol=1e-6)
    curve = pickle.loads(pickle.dumps(fit_loess(x, y, degree=1, solver=solver)))
    assert_allclose(curve.predict(x[:3]), reference.loess(x, y, x[:3], degree=1), atol=1e-5)


@pytest.mark.parametrize("fit", [fit_linear, fit_loess])
def test_a_buffer_may_be_reused_as_soon_as_a_call_returns(fit):
    result = fit(jnp.asarray(x), jnp.asarray(y))
    memory = np.empty(300_016, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][:300_000]  # the device shares aligned memory
    expected = result.predict(1.0)
    for _ in range(10):
        buffer[:] = 1
        found = result.predict(buffer)
        buffer[:] = 2
        assert_allclose(found, expected, rtol=1e-4)


def test_the_start_method_of_multiprocessing_is_left_open():
    run("""
        import multiprocessing, numpy as np, jaxreg
        x = np.arange(100.0)
        jaxreg.fit_linear_stream([(x, x)], progress=True)
        multiprocessing.set_start_method("spawn")
    """)


@pytest.mark.parametrize(
    "work",
    [
        "fit_loess(x, x, kernel=lambda u: 1 - u**5).predict()",
        "fit_linear(x, x, solver=GradientDescent(1e-12, max_steps=10**9))",
        "fit_loess(x[:20_000], np.sin(x[:20_000]), loss=losses.Quantile(x[1:100] / 100)).predict()",
    ],
    ids=["loess", "descent", "nested pools"],
)
@pytest.mark.slow
def test_an_interrupt_ends_work_that_would_take_minutes(work):
    found = run(f"""
        import signal, threading, numpy as np
        from jaxreg import *
        x = np.arange(1e6)
        main_thread = threading.main_thread().ident
        threading.Timer(6, signal.pthread_kill, [main_thread, signal.SIGINT]).start()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.alarm(60)  # ends a process that goes on working
        try:
            {work}
        except KeyboardInterrupt:
            print("stopped")
    """)
    assert found == "stopped\n"


def fits(x, y):
    return fit_linear(x, y).interval(x)[1] + fit_loess(x, y).predict()


def test_a_caller_may_forbid_implicit_transfers():
    on_device = jax.device_put((np.float32(x), np.float32(y)))
    with jax.transfer_guard("disallow"):
        found = fits(x, y), fits(*on_device)
    assert_allclose(*found, atol=1e-4)


def test_fits_can_be_exported():
    arrays = np.float32(x), np.float32(y)
    exported = jax.export.export(jax.jit(fits))(*arrays)
    assert_allclose(exported.call(*arrays), fits(x, y), atol=1e-4)


@pytest.mark.parametrize("check", [True, False])
def test_fits_work_inside_a_callers_shard_map(check):
    mesh = jax.make_mesh(
        (2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    each = jax.shard_map(
        fits, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"), check_vma=check
    )
    expected = np.r_[fits(x[:30], y[:30]), fits(x[30:], y[30:])]
    assert_allclose(jax.jit(each)(np.float32(x), np.float32(y)), expected, atol=1e-4)


@pytest.mark.slow
def test_large_fits_have_gradients_inside_a_callers_shard_map(rng):
    def total(x, y):
        curve = fit_loess(x, y, span=0.3, degree=1).predict(x[:200])
        return (curve.sum() + fit_linear(x, y, loss=lambda e, y: jnp.hypot(1, e - y)).coef)[:1]

    mesh = jax.make_mesh(
        (2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    each = jax.shard_map(total, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    x, y = np.float32(rng.normal(size=(2, 10_000)))
    gradient = jax.jit(jax.grad(lambda y: each(x, y)[0]))(y)
    # A shift of y moves each of the 200 values as far, and no slope.
    assert_allclose(np.reshape(gradient, (2, -1)).sum(axis=1), [200, 0], atol=1e-2)


@pytest.mark.parametrize("option", [jax.debug_nans, jax.debug_infs, jax.disable_jit])
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_debugging_options_change_no_result(option, convert):
    def analyse():
        summary = fit_linear(convert(x), convert(y), cov="HC3").summary()
        band = fit_loess(convert(x), convert(y)).interval(convert(x[:2]))
        return np.hstack([summary.p, summary.f, *band, fit_stl(convert(y), 6).trend])

    expected = analyse()
    with option(True):
        assert_allclose(analyse(), expected, rtol=0)


def test_progress_needs_no_stderr(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    for progress in None, True:
        fit = fit_linear_stream([(x, y)], progress=progress)
        assert_allclose(fit.theta, reference.fit_linear(x, y))
