"""Every engine and plan, forced on the same small inputs and compared with `reference`.

Each entry of `LINEAR_PLANS` and `LOESS_PLANS` forces one route, and names a function that only
that route calls. So no engine is reached by data size alone, and no test silently changes route.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreg import fit_linear, fit_loess, reference
from jaxreg._frontend.linear import fitting, host_rows, routes
from jaxreg._frontend.loess import engines, operator, smoother, threads
from jaxreg._linear import accumulate, estimate, least_squares, plain, refine
from jaxreg._local import banded, chebyshev_tree, fast, mapped
from jaxreg._local.plan import Plan
from jaxreg._local.sample import DOUBTFUL
from jaxreg._numerics import programs, tiles

RNG = np.random.default_rng(0)
ROW_COUNT = 200
X = RNG.uniform(0, 6, (ROW_COUNT, 2))
Y = np.sin(X) + RNG.normal(0, 0.3, X.shape)  # two series
WEIGHTS = RNG.uniform(0.5, 2, ROW_COUNT)
QUERIES = np.linspace(0.1, 5.9, 40)


class Patch(NamedTuple):
    owner: object
    name: str
    replace: Callable  # from the original attribute to its replacement


class ForcedPlan(NamedTuple):
    witness: tuple[object, str]
    patches: tuple[Patch, ...] = ()
    is_traceable: bool = True


def return_constant(owner, name, value):
    return Patch(owner, name, lambda _: lambda *args, **options: value)


def raise_flag(owner, name, index):
    """Set the flag at `index` of a function's results, which requests a fallback."""

    def replace(original):
        def call(*args, **options):
            results = list(original(*args, **options))
            results[index] = results[index] | True
            return results

        return call

    return Patch(owner, name, replace)


def flag_every_query(original):
    def call(*args):
        fits = original(*args)
        return fits._replace(status=jnp.full_like(fits.status, DOUBTFUL))

    return call


def split_host_rows(_):
    return lambda rows, dtype: host_rows.Pieces(rows, 56, dtype)


NO_DIRECT_LINEAR = return_constant(fitting, "_by_plain_engine", None)
LINEAR_PLANS = {
    "direct": ForcedPlan((plain, "least_squares"), is_traceable=False),
    "cholesky": ForcedPlan((accumulate, "_factorise"), (NO_DIRECT_LINEAR,)),
    "householder": ForcedPlan(
        (accumulate, "_householder"), (NO_DIRECT_LINEAR, raise_flag(accumulate, "_factorise", 1))
    ),
    "svd": ForcedPlan(
        (least_squares, "_least_norm"),
        (NO_DIRECT_LINEAR, raise_flag(least_squares, "_full_rank", 2)),
    ),
    "refined": ForcedPlan(
        (refine, "refine"), (NO_DIRECT_LINEAR, raise_flag(estimate, "_first_estimate", 1))
    ),
    "double-double": ForcedPlan(
        (refine, "refine"), (NO_DIRECT_LINEAR, raise_flag(estimate, "_first_estimate", 2))
    ),
    "host chunks": ForcedPlan(
        (host_rows, "_as_buffer"), (Patch(routes, "from_host", split_host_rows),), False
    ),
}


def force_moments(plan, *patches):
    return (
        return_constant(smoother.Smoother, "is_plain", False),
        return_constant(smoother, "plan_for", plan),
        *patches,
    )


FLAG_EVERY_QUERY = Patch(fast, "_in_monomials", flag_every_query)
LOESS_PLANS = {
    "direct": ForcedPlan(
        (mapped, "fit_all"), (return_constant(smoother.Smoother, "is_plain", True),)
    ),
    "single queries": ForcedPlan((fast, "_in_monomials"), force_moments(Plan(1, 0))),
    "tiles": ForcedPlan((fast, "_in_monomials"), force_moments(Plan(8, 0))),
    "summaries": ForcedPlan((chebyshev_tree, "build"), force_moments(Plan(8, 2))),
    "orthogonal": ForcedPlan((fast, "_in_own_basis"), force_moments(Plan(1, 0, stable=True))),
    "direct refit": ForcedPlan((engines, "refit"), force_moments(Plan(8, 0), FLAG_EVERY_QUERY)),
    "banded": ForcedPlan((banded, "fit"), (return_constant(banded, "band_of", 104),)),
    "smoother matrix": ForcedPlan(
        (operator, "applied"),
        force_moments(
            Plan(8, 0), Patch(operator, "pays", lambda _: lambda sample: sample.y.shape[1] == 2)
        ),
        False,
    ),
    "query chunks": ForcedPlan(
        (threads, "by_queries"),
        force_moments(Plan(8, 0), return_constant(threads, "queries_at_once", 16)),
        False,
    ),
    "series chunks": ForcedPlan(
        (threads, "by_series"),
        force_moments(Plan(8, 0), return_constant(threads, "series_at_once", 1)),
        False,
    ),
    "accelerator": ForcedPlan(
        (fast, "_in_monomials"),
        force_moments(Plan(8, 0), return_constant(tiles, "platform", "gpu")),
    ),
}


class Model(NamedTuple):
    """A fit that is linear in y (n, series), and its closed form for one series."""

    plans: dict[str, ForcedPlan]
    predict: Callable
    predict_reference: Callable


MODELS = {
    "linear": Model(
        LINEAR_PLANS,
        lambda y: fit_linear(X, y, weights=WEIGHTS).theta,
        lambda y: reference.fit_linear(X, y, weights=WEIGHTS),
    ),
    "loess": Model(
        LOESS_PLANS,
        lambda y: fit_loess(X[:, 0], y, weights=WEIGHTS, span=0.5).predict(QUERIES),
        lambda y: reference.loess(X[:, 0], y, QUERIES, weights=WEIGHTS, span=0.5),
    ),
}
CASES = [(model, plan) for model in MODELS for plan in MODELS[model].plans]
TRACEABLE_CASES = [(model, plan) for model, plan in CASES if MODELS[model].plans[plan].is_traceable]


@pytest.fixture
def witness_calls(model, plan, monkeypatch):
    """Force the plan, and return a list that gains an entry at each call of its witness."""
    forced = MODELS[model].plans[plan]
    calls = []
    # Programs that were traced under other patches must not be reused.
    monkeypatch.setattr(programs, "_programs", type(programs._programs)())
    for patch in forced.patches:
        monkeypatch.setattr(
            patch.owner, patch.name, patch.replace(getattr(patch.owner, patch.name))
        )
    witness = getattr(*forced.witness)

    def record_call(*args, **options):
        calls.append(True)
        return witness(*args, **options)

    monkeypatch.setattr(*forced.witness, record_call)
    return calls


def compute_expected(model, y):
    return np.column_stack([MODELS[model].predict_reference(series) for series in y.T])


@pytest.mark.parametrize(("model", "plan"), CASES)
def test_plan_matches_reference(model, plan, witness_calls):
    assert_allclose(MODELS[model].predict(Y), compute_expected(model, Y), atol=1e-10)
    assert witness_calls


@pytest.mark.slow
@pytest.mark.parametrize(("model", "plan"), TRACEABLE_CASES)
def test_plan_matches_reference_under_jit_vmap_and_grad(model, plan, witness_calls, x64):
    """The fit is linear in y, so Σ fit(y)·c has the gradient g with g·d = Σ fit(d)·c."""
    batch = np.stack([Y, Y[::-1]])
    expected = np.stack([compute_expected(model, y) for y in batch])
    cotangent = np.cos(np.arange(expected[0].size)).reshape(expected[0].shape)

    def compute_total(y):
        values = MODELS[model].predict(y)
        return jnp.sum(values * cotangent), values

    gradients, values = jax.jit(jax.vmap(jax.grad(compute_total, has_aux=True)))(batch)
    assert_allclose(values, expected, atol=1e-10)
    assert_allclose(np.sum(gradients[0] * batch[1]), np.sum(expected[1] * cotangent), atol=1e-9)
    assert witness_calls
