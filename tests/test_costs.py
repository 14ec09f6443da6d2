import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreg import costs, fit_linear, kernels, reference

THETA = np.array([0.5, 1, -2, 0.3])


@pytest.fixture
def data(rng):
    X = rng.normal(size=(30, 3))
    return X, 1 + X @ [2, -3, 0.5] + rng.normal(size=30), rng.uniform(0.5, 2, 30)


def test_values_by_hand():
    line = [1, 3], [1, 2, 3, 4], [4, 6, 10, 15]
    assert costs.squared_error(*line) == 0.625
    assert costs.squared_error(*line).dtype == np.float64
    assert costs.squared_error(*line, reduction="sum") == 2.5
    assert costs.squared_error(*line, [1, 2, 1, 0]) == 0.25
    assert costs.squared_error(*line, ridge=2) == (5 + 18) / 8
    assert costs.squared_error([3], *line[1:], intercept=False) == 11 / 8
    assert_allclose(costs.gaussian_nll(line[0], 1, *line[1:]), 2.5 + 2 * np.log(2 * np.pi))
    assert costs.local_squared_error(*line, 4, 1.5, kernel="uniform") == 1


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_value_and_gradient_by_hand(self):
        cost = self.variant(jax.value_and_grad(costs.squared_error))
        found = cost(jnp.array([1.0, 3]), jnp.arange(1.0, 5), jnp.array([4.0, 6, 10, 15]))
        chex.assert_trees_all_close(found, (0.625, jnp.array([-0.25, -1.5])))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("options", [{}, {"reduction": "sum", "ridge": 3.0, "intercept": False}])
def test_squared_error_derivatives(data, options):
    def cost(theta):
        return costs.squared_error(theta, *data, **options)

    theta = THETA[1:] if options else THETA
    for suffix, f in {"": cost, "_gradient": jax.grad(cost), "_hessian": jax.hessian(cost)}.items():
        expected = getattr(reference, f"squared_error{suffix}")(theta, *data, **options)
        assert_allclose(jax.jit(f)(theta), expected, rtol=1e-12)
    best = fit_linear(*data[:2], weights=data[2], intercept=not options, ridge=3.0 * bool(options))
    assert_allclose(jax.jit(jax.grad(cost))(best.theta), 0, atol=1e-12)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kernel", kernels.__all__)
def test_local_cost_with_each_kernel(data, kernel):
    rest = *data[:2], np.array([0.1, 0, -0.2]), np.array([2, 1.5, 3])
    cost = jax.value_and_grad(lambda t: costs.local_squared_error(t, *rest, kernel=kernel))
    value, gradient = jax.jit(cost)(THETA)
    assert_allclose(value, reference.local_squared_error(THETA, *rest, kernel=kernel), rtol=1e-12)
    assert_allclose(gradient, reference.local_squared_error_gradient(THETA, *rest, kernel=kernel))


@pytest.mark.usefixtures("x64")
def test_maximum_likelihood_is_least_squares(data):
    def nll(point):
        return costs.gaussian_nll(point[:-1], point[-1], *data)

    gradient, hessian = jax.jit(jax.grad(nll)), jax.jit(jax.hessian(nll))
    point = np.append(THETA, 2.0)
    assert_allclose(jax.jit(nll)(point), reference.gaussian_nll(THETA, 2.0, *data))
    assert_allclose(gradient(point), reference.gaussian_nll_gradient(THETA, 2.0, *data))
    assert_allclose(hessian(point), reference.gaussian_nll_hessian(THETA, 2.0, *data))
    for _ in range(1000):
        point = point - 0.01 * np.asarray(gradient(point))
    s = fit_linear(*data[:2], weights=data[2]).summary()
    assert_allclose(point, np.append(s.theta, s.sigma_mle), rtol=1e-10)
    assert_allclose(jax.jit(nll)(point), -s.log_likelihood)
    assert_allclose(np.linalg.inv(hessian(point))[:4, :4] * 30 / s.df_resid, s.covariance)


@pytest.mark.parametrize("placeholder", [np.nan, np.inf, 1e300])
def test_a_deleted_row_may_hold_anything(placeholder):
    x, y = [1, 2, 3, placeholder], [4, 6, 10, -placeholder]
    assert costs.squared_error([1, 3], x, y, [1, 2, 1, 0]) == 0.25


def test_bad_arguments(data):
    X, y, _ = data
    with pytest.raises(ValueError, match=r"shape \(4,\)"):
        costs.squared_error(THETA[1:], X, y)
    with pytest.raises(ValueError, match="one series"):
        costs.squared_error(THETA, X, X)
    with pytest.raises(ValueError, match="reduction"):
        costs.squared_error(THETA, X, y, reduction="median")
    with pytest.raises(ValueError, match="sigma"):
        costs.gaussian_nll(THETA, 0, X, y)
    with pytest.raises(ValueError, match="missing") as caught:
        costs.squared_error(THETA, X, y * np.nan)
    assert "missing='drop'" not in str(caught.value)
