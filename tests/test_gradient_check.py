import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg._gradient_check import check_gradient

rng = np.random.default_rng(0)
DESIGN = np.column_stack([np.ones(50), rng.normal(size=50), 1e6 * rng.normal(size=50)])
EXACT = DESIGN @ [0.3, -1.7, 2e-6]
NOISY = EXACT + rng.normal(size=50)


def with_tangent_scaled(f, factor):
    """f, with a custom_jvp that multiplies its gradient by `factor`."""
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda x, t: (x[0], t[0] * jnp.asarray(factor, t[0].dtype)))
    return lambda x: f(identity(x))


def with_cotangent_scaled(f, factor):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (g * factor,))
    return lambda x: f(identity(x))


def sines(x):
    return jnp.sin(x).sum()


# Finite differences can test the first entry of each of these in float64.
BADLY_SCALED = {
    "mixed sizes": (lambda x: jnp.log(x).sum(), [1e-8, 1e8]),
    "small component": (lambda x: 1e-10 * x[0] ** 2 + jnp.sin(x[1]), [0.7, 0.4]),
    "tiny entry of a wide function": (lambda x: jnp.exp(x).sum(), [1e-30, 1.0]),
    "timestamp in a bump": (lambda x: jnp.exp(-((x - 1.7e9) ** 2)).sum(), [1.7e9 + 0.4]),
    "timestamp in a wave": (sines, [1.7e9]),
    "ripple on a trend": (lambda x: (x + jnp.sin(x)).sum(), [1.7e9]),
    "zeros": (lambda x: jnp.tanh(1e8 * x[0]) + x[1] ** 3, [0.0, 0.0]),
    "offset": (lambda x: 1e9 + sines(x), [0.3, 2.0]),
    "cancellation": (lambda x: (jnp.exp(x) - 1).sum(), [1e-9]),
    "root near zero": (lambda x: jnp.sqrt(x).sum(), [1e-14, 4.0]),
    "log near one": (lambda x: jnp.log(1 - x).sum(), [1 - 2.0**-22]),
    "raw units": (lambda x: jnp.mean((DESIGN @ x - NOISY) ** 2), [0.0, 0.0, 0.0]),
}
BEYOND_DIFFERENCES = {
    "swamped entry": (lambda x: (x**2).sum(), [1e-8, 1e8]),
    "swamped narrow feature": (lambda x: jnp.tanh(1e8 * x[0]) + x[1] ** 2, [1e-8, 1e8]),
    "huge offset": (lambda x: 1e18 + sines(x), [0.3, 1.7e9]),
    "minimum": (lambda x: ((x - 1) ** 2).sum() + jnp.cosh(x[0] - 1), [1.0, 1.0]),
    "kinks": (lambda x: (jnp.abs(x) + jax.nn.relu(x)).sum(), [0.0, -1e-6]),
    "stairs": (lambda x: jnp.floor(x).sum(), [1000.3]),
    "saturation": (lambda x: (jnp.tanh(x) - 1).sum(), [15.0]),
    "edge": (lambda x: (x**1.5).sum(), [0.0]),
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", BADLY_SCALED | BEYOND_DIFFERENCES)
def test_no_false_alarm(name, dtype):
    f, x = (BADLY_SCALED | BEYOND_DIFFERENCES)[name]
    report = check_gradient(f, np.array(x, dtype))
    assert report.ok, report


@pytest.mark.parametrize("name", BADLY_SCALED)
def test_half_a_percent_in_one_entry_is_caught(name):
    f, x = BADLY_SCALED[name]
    factor = np.append(1.005, np.ones(len(x) - 1))
    report = check_gradient(with_tangent_scaled(f, factor), np.array(x))
    assert not report.ok, report
    assert [row.name for row in report.rows if row.mismatch > 1] == ["x[0]"]


@pytest.mark.parametrize("name", ["timestamp in a bump", "cancellation", "offset"])
def test_a_lost_gradient_is_caught(name):
    f, x = BADLY_SCALED[name]
    assert not check_gradient(lambda x: f(jax.lax.stop_gradient(x)), np.array(x)).ok


def test_a_gradient_that_should_be_zero_is_caught():
    assert not check_gradient(lambda x: 1 + x - jax.lax.stop_gradient(x), 0.5).ok


def test_float32_catches_a_few_percent():
    assert not check_gradient(with_tangent_scaled(sines, 1.03), jnp.array([0.3, 1.0])).ok


@pytest.mark.parametrize("factor", [1.0, 1.005])
def test_custom_vjp_goes_on_without_forward_mode(factor):
    report = check_gradient(with_cotangent_scaled(sines, factor), np.array([0.3, 1.0]))
    assert report.ok == (factor == 1)
    assert "Forward mode is unavailable" in str(report)


def test_while_loop_goes_on_without_reverse_mode():
    report = check_gradient(lambda x: jax.lax.while_loop(lambda v: v < 9, jnp.square, x), 1.5)
    assert report.ok
    assert report.rows[0].forward == pytest.approx(8 * 1.5**7)
    assert "Reverse mode is unavailable" in str(report)


@pytest.mark.parametrize("y", [EXACT, NOISY], ids=["exact", "noisy"])
def test_reference_at_a_minimum(y):
    report = check_gradient(
        lambda theta: jnp.sum((DESIGN @ theta - y) ** 2) / 2,
        np.linalg.lstsq(DESIGN, y)[0],
        reference=lambda theta: DESIGN.T @ (DESIGN @ theta - y),
    )
    assert report.ok, report


def test_reference_decides_where_differences_cannot():
    x = np.array([0.3, 1.0])
    right = check_gradient(lambda x: 1e18 + sines(x), x, reference=np.cos)
    assert right.ok
    assert "unresolved" in str(right)
    assert not check_gradient(lambda x: 1e18 + sines(x), x, reference=1.005 * np.cos(x)).ok


@pytest.mark.parametrize("f", [jnp.sqrt, lambda x: jnp.sqrt(x**2), lambda x: x + jnp.nan])
def test_non_finite_results_are_not_ok(f):
    assert not check_gradient(f, 0.0)


def test_pytree_with_integers_held_fixed():
    x = {"w": np.array([[1.0, 2.0]]), "b": 0.5, "power": 3, "pick": np.array([1])}
    report = check_gradient(
        lambda x: x["b"] * (x["w"][0, x["pick"]] ** x["power"]).sum(),
        x,
        reference={"w": [[0, 6]], "b": 8, "power": None, "pick": None},
    )
    assert report.ok
    slopes = {row.name: row.numeric for row in report.rows}
    assert slopes == pytest.approx({"x['b']": 8, "x['w'][0, 0]": 0, "x['w'][0, 1]": 6})


def test_float64_without_the_flag():
    before = jax.config.jax_enable_x64
    assert check_gradient(jnp.sin, 0.3).rows[0].reverse == pytest.approx(np.cos(0.3), rel=1e-15)
    assert jax.config.jax_enable_x64 == before


def test_function_that_cannot_be_compiled():
    def f(x):
        if x <= 0:
            raise ValueError("x must be positive")
        return 1e12 + jnp.log(x)

    assert check_gradient(f, 0.01).ok


def test_function_is_traced_once_for_each_mode():
    calls = []
    check_gradient(lambda x: calls.append(1) or sines(x), np.arange(5.0))
    assert len(calls) <= 3


def test_large_inputs_are_sampled():
    x = np.random.default_rng(1).normal(size=20_000)
    report = check_gradient(sines, x)
    assert report.ok
    assert "of 20000 entries" in str(report)
    assert len(str(report).splitlines()) < 20
    assert report == check_gradient(sines, x)

    factor = np.where(np.arange(len(x)) == 12_345, 1.005, 1.0)
    assert not check_gradient(with_tangent_scaled(sines, factor), x).ok
    assert check_gradient(sines, x, reference=factor * np.cos(x)).rows[0].name == "x[12345]"


def test_report_is_an_immutable_table():
    report = check_gradient(lambda x: x["<a>"] ** 2, {"<a>": 3.0}, reference={"<a>": 7.0})
    title, header, row = repr(report).splitlines()[:3]
    assert title == "Gradient check: FAILED"
    assert header.split()[:3] == ["reverse", "forward", "reference"]
    assert row.split()[:5] == ["x['<a>']", "6", "6", "7", "6"]
    assert "&lt;a&gt;" in report._repr_html_()
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.ok = True


@pytest.mark.parametrize(
    ("f", "x", "reference", "error", "message"),
    [
        (jnp.sin, np.ones(2), None, TypeError, r"scalar, not shape \(2,\)"),
        (lambda x: (x, x), 1.0, None, TypeError, "scalar, not a tuple"),
        (jnp.argmax, np.ones(2), None, TypeError, "floating-point scalar"),
        (sines, 3, None, TypeError, "no floating-point entries"),
        (sines, 1j, None, TypeError, "complex"),
        (sines, np.array([1, np.nan]), None, ValueError, r"x\[1\] is not finite"),
        (sines, np.ones(2), np.ones(3), ValueError, r"reference has shape \(3,\)"),
        (sines, np.ones(2), lambda x: None, ValueError, "returned None"),
        (lambda x: x["a"], {"a": 1.0}, {"b": 1.0}, ValueError, "x's structure"),
    ],
)
def test_bad_arguments(f, x, reference, error, message):
    with pytest.raises(error, match=message):
        check_gradient(f, x, reference=reference)


def test_traced_input_is_refused():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: check_gradient(sines, x).ok)(1.0)
