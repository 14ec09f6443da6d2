"""Solvers, kernels and bandwidths, in the forms that the pure code takes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg import _jax
from jaxreg._frontend import checks, labels
from jaxreg._frontend.conversion import PLAIN
from jaxreg._frontend.data import Schema, read_by_name
from jaxreg._frontend.placement import AnyArray, Placement, fetch, is_traced, namespace
from jaxreg._frontend.reading import Form, read_numbers
from jaxreg._local.profiles import NAMED, Kernel
from jaxreg._numerics.captured import Captured
from jaxreg._numerics.programs import program
from jaxreg._optim.descent import Descent, GradientDescent
from jaxreg._optim.optimizers import Optimizer


def read_theta(theta: Any, what: str, schema: Schema, names: Sequence[str]) -> AnyArray:
    """Coefficients (terms, ...). Labels must be the terms' `names`, but for the intercept's."""
    entries = labels.fields(theta)
    if entries is None:
        found = read_numbers(theta, what, Form(PLAIN, schema.series_axes))
        index = labels.own_labels(found.axes[0].labels) if found.axes else None
        if index is None:
            return found.values
        entries = dict(zip(index, found.values, strict=True))
    by_text = {str(name): value for name, value in entries.items()}
    spare = [name for name in by_text if name not in names]
    if len(spare) == 1 and "intercept" in names and "intercept" not in by_text:
        by_text["intercept"] = by_text.pop(spare[0])
    if set(by_text) != set(names):
        raise ValueError(
            f"{what} is labelled {list(entries)}, but the terms are {list(names)}. Use those "
            "names, or pass a plain array to match by position."
        )
    return read_numbers([by_text[name] for name in names], what).values


def read_solver(
    solver: GradientDescent | None,
    place: Placement,
    degree: int,
    schema: Schema,
    intercept: bool = True,
) -> Descent | None:
    """`init` becomes (1 + p, 1 or series), with a zero where there is no intercept."""
    if solver is None:
        return None
    names = schema.term_names(degree, intercept)
    init, terms, series = solver.init, len(names), schema.series
    if init is not None:
        init = read_theta(init, "init", schema, names)
        if init.shape not in ((terms,), (terms, *series)):
            raise ValueError(
                f"init has shape {init.shape}, but theta has {terms} entries"
                f"{', intercept first' if intercept else ''}. Give it shape ({terms},)."
            )
        checks.in_range(init, "init", "real", np.isreal)
        init = place.number(init).reshape(terms, -1)
        init = namespace(init).pad(init, [(int(not intercept), 0), (0, 0)])
    rate, tol = (v if v is None else place.number(v) for v in (solver.learning_rate, solver.tol))
    seed = solver.seed if is_traced(solver.seed) else np.uint32(solver.seed)
    optimizer = solver.optimizer and Optimizer.of(solver.optimizer, terms + (not intercept))
    arrays = {"learning_rate": rate, "init": init, "tol": tol, "seed": seed, "optimizer": optimizer}
    return Descent(
        **vars(solver) | arrays, interruptible=solver.max_steps > 10**6 and not place.traced
    )


def solver_values(solver: GradientDescent | None) -> Any:
    """All that may be traced in a solver, with what its optimiser closes over."""
    hidden = solver is not None and solver.optimizer is not None and _jax.is_tracing()
    return solver, Optimizer.of(solver.optimizer, 1) if solver and hidden else None


def _scalars(count: int, dtype: np.dtype) -> tuple[Any, ...]:
    return (jax.ShapeDtypeStruct((), dtype),) * count


def read_elementwise(function: Any, name: str, arguments: str) -> Captured:
    """A user's function of scalars."""
    if not callable(function):
        raise TypeError(
            f"{name} must be a name or a JAX function of {arguments}, not {function!r}."
        )
    try:
        captured = Captured.of(function, partial(_scalars, arguments.count(",") + 1))
    except (TypeError, IndexError) as error:
        raise TypeError(
            f"{name} must be an elementwise function of {arguments}, written in jax.numpy, with "
            f"jnp.where in place of `if`. Tracing it raised: {error}"
        ) from error
    if [getattr(v.aval, "shape", None) for v in captured.computation.jaxprs[0].outvars] != [()]:
        raise ValueError(f"{name} must work elementwise: one number for each {arguments}.")
    if _jax.mixes_rows(function, arguments.count(",") + 1):
        raise ValueError(
            f"{name} must work elementwise, but it combines rows, as a mean or a sum does. Compute "
            "such values beforehand, and close over them."
        )
    return captured


@program()
def _kernel_probe(kernel: Kernel) -> AnyArray:
    return kernel.profile(jnp.linspace(0, 1, 33))


def read_kernel(kernel: Any) -> Kernel:
    if isinstance(kernel, str):
        checks.one_of(kernel, "kernel", NAMED)
        return NAMED[kernel]
    if getattr(kernel, "__module__", None) == "jaxreg.kernels":
        return NAMED[kernel.__name__]
    custom = Kernel("custom", custom=read_elementwise(kernel, "kernel", "u"))
    if not is_traced(custom):
        with Placement(True, False, np.dtype(np.float64)).scope():
            probe = _kernel_probe(custom)
            checks.in_range(
                probe, "A kernel's weights on 0 ≤ u ≤ 1", "at least 0", lambda w: w > -1e-6
            )
    return custom


def read_bandwidth(bandwidth: Any, schema: Schema) -> AnyArray:
    """(p,): one bandwidth for each predictor, in seconds for times."""
    times = {unit.kind for unit in schema.units} != {"number"}
    if times and type(bandwidth) in (list, tuple) and not is_traced(bandwidth):
        bandwidth = np.array(bandwidth, object)
    column = read_by_name(bandwidth, "bandwidth", schema, PLAIN * schema.width)
    values = column.values
    if values.shape not in ((), (schema.width,)):
        raise ValueError(
            f"bandwidth has shape {values.shape}. Give one value, or one for each of the "
            f"{schema.width} predictor(s)."
        )
    for j, unit in enumerate(schema.units):
        wanted = "number" if unit.kind == "number" else "time span"
        if column.units[j % len(column.units)].kind != wanted:
            example = "" if wanted == "number" else ", such as np.timedelta64(7, 'D')"
            raise TypeError(
                f"bandwidth must be a {wanted} for a predictor of {unit.kind}s{example}."
            )
    checks.in_range(values, "bandwidth", "above 0", lambda v: v > 0)
    values = values if is_traced(values) else fetch(values)
    return namespace(values).broadcast_to(values, (schema.width,))
