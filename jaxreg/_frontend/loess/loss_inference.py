"""The statistics of a LOESS fit by another loss, from its fits at the rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._frontend.loess.queries import Answers
from jaxreg._frontend.loess.smoother import Smoother
from jaxreg._frontend.placement import fetch, namespace
from jaxreg._local.sample import LocalFits, Request, Sample, Squares
from jaxreg._numerics.arrays import dot, nonzero_or_one
from jaxreg._numerics.programs import program
from jaxreg._numerics.scale import ldexp
from jaxreg._optim import likelihood, robust
from jaxreg._optim.cost import Problem
from jaxreg._optim.losses import Family, Likelihood, Quantile, Robust, at_levels, levels_of
from jaxreg._optim.minimise import left_out
from jaxreg._optim.objective import Objective
from jaxreg._optim.selection import Tally


def _by_series(function: Callable[..., Any], sample: Sample, fits: LocalFits) -> Any:
    """function(problem, offset, reach, stderr, unit weight), where θ = 0 gives the fits."""
    assert fits.squares is not None
    assert fits.leverage is not None
    loss = sample.method.loss

    def of_series(
        y: Array, weights: Array, offset: Array, eta: Array, level: Any, *others: Array
    ) -> Any:
        # An infinite limit has the statistics of a large η.
        eta = jnp.where(jnp.abs(eta) == jnp.finfo(eta.dtype).max, 60 * jnp.sign(eta), eta)
        constant = jnp.ones((len(y), 1), y.dtype)
        problem = Problem(constant, y, weights, loss=at_levels(loss, level), offset=eta + offset)
        return function(problem, offset, *others)

    offset = 0.0 if sample.offset is None else sample.offset
    arrays = jnp.broadcast_arrays(
        sample.y, sample.weights, offset, fits.value[:, 0], fits.leverage, fits.squares[:, 0]
    )  # type: ignore[arg-type]
    unit_weight = ldexp(jnp.ones_like(sample.y[0]), -sample.weight_exponent)
    return jax.vmap(of_series, -1, -1)(*arrays[:4], levels_of(loss), *arrays[4:], unit_weight)


def tallies(sample: Sample, fits: LocalFits) -> tuple[Array, Tally]:
    """The leverages (n, series), and a candidate's sums."""

    def of_series(problem: Problem, _: Array, reach: Array, *__: Array) -> tuple[Array, Tally]:
        scale: Any = (
            robust.scale_of(Objective(problem), None) if isinstance(problem.loss, Robust) else None
        )
        return left_out(*problem.tamed(None), reach, scale)

    return _by_series(of_series, sample, fits)  # type: ignore[no-any-return]


def _of_likelihood(
    problem: Problem, offset: Array, reach: Array, stderr: Array, unit_weight: Array
) -> dict[str, Array]:
    (problem, eta), loss = problem.tamed(None), problem.loss
    information = problem.weighted(likelihood.information(loss, eta))
    # A separated window passes through its own row.
    found, counts = jnp.isfinite(reach + stderr), problem.counts
    reach, stderr = (jnp.where(found, a, 0) for a in (reach, stderr))
    variance = stderr**2 / (unit_weight if loss.known_dispersion else 1)
    trace, enp = (dot(information, a) + dot(counts, ~found) for a in (reach, variance))
    df = counts.sum() - 2 * trace + enp
    null = likelihood.null_level(Objective(problem._replace(offset=offset)), True) + offset
    pearson = likelihood.pearson_squares(problem, eta).sum() / nonzero_or_one(df)
    return {
        "deviance": problem.weighted(loss.score(eta, problem.y)).sum(),
        "null_deviance": problem.weighted(loss.score(null, problem.y)).sum(),
        "dispersion": unit_weight
        if loss.known_dispersion
        else jnp.where(df > 1e-6, pearson, jnp.nan),
        "df_resid": df,
        "enp": enp,
        "trace_hat": trace,
    }


@program()
def _statistics(sample: Sample, fits: LocalFits) -> dict[str, Array]:
    if isinstance(sample.method.loss, Likelihood):
        return _by_series(_of_likelihood, sample, fits)  # type: ignore[no-any-return]
    return {
        "sigma": _by_series(lambda rows, *_: robust.scale_of(Objective(rows), None), sample, fits)
    }


def statistics(smoother: Smoother) -> dict[str, Array]:
    """The members of a summary that the loss has, (series,) each, in the solvers' units."""
    if not isinstance(smoother.sample.method.loss, Likelihood | Robust):
        return {}
    sample = replace(smoother.sample, solver=None)
    return _statistics(
        sample, smoother.of(sample, Request(leverage=True, squares=Squares.VARIANCE)).at_rows()
    )


def describe_unknown_stderr(answers: Answers, loss: Family | None) -> list[str]:
    """Return a warning message if concrete quantile fits with status OK have NaN errors."""
    stderr = answers.fits.squares
    if stderr is None or not isinstance(loss, Quantile):
        return []
    is_unknown = namespace(stderr).isnan(stderr).any(axis=1) & (answers.fits.status == 0)
    if answers.asked is not None:
        is_unknown &= answers.asked
    unknown_count = int(fetch(is_unknown.sum()))
    if not unknown_count:
        return []
    return [
        f"Standard errors are NaN in {unknown_count:,} of {is_unknown.size:,} local fits: too few "
        "rows of the window lie beyond the quantile, or its residuals are tied. Widen the window, "
        "lower the degree, or use a tau nearer 0.5."
    ]
