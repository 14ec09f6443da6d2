"""All that jaxreg needs of JAX beyond its stable interface. Check here first for a new version."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np
from jax._src.core import trace_state_clean
from jax.extend import core
from jax.interpreters import ad, batching, mlir

Jaxpr = core.Jaxpr
Tracer = jax.core.Tracer
Zero = ad.Zero
eval_jaxpr = jax.core.eval_jaxpr
is_undefined_primal = ad.is_undefined_primal
outside_traces = jax.core.eval_context


def is_tracing() -> bool:
    return not trace_state_clean()


def is_mapped(value: Any) -> bool:
    """Whether `vmap` is the innermost transformation of a value."""
    return isinstance(value, Tracer) and hasattr(value, "batch_dim")


_USUAL = (
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.transfer_guard_host_to_device, "allow"),
    (jax.transfer_guard_device_to_host, "allow"),
    (jax.transfer_guard_device_to_device, "allow"),
    # Programs mark padding, missing values and failed fits with NaN and infinity.
    (jax.debug_nans, False),
    (jax.debug_infs, False),
)


def made_strict() -> list[Any]:
    """Contexts that undo what the caller has made strict, which is meant for its own code."""
    contexts = [setting(usual) for setting, usual in _USUAL if setting.value not in (None, usual)]
    return [*contexts, jax.disable_jit(False)] if jax.config.jax_disable_jit else contexts


@contextmanager
def usual_settings() -> Iterator[None]:
    """Derivative and batching rules need these too, as they may run after their call returns."""
    with ExitStack() as stack:
        for context in made_strict():
            stack.enter_context(context)
        yield


def _varying(tree: Any) -> frozenset[Any]:
    """The axes of a caller's `shard_map` along which any leaf differs from device to device."""
    types = (a if hasattr(a, "mat") else jax.typeof(a) for a in jax.tree.leaves(tree))
    return frozenset().union(*(each.mat.varying for each in types))


def _vary(tree: Any, axes: frozenset[Any]) -> Any:
    def cast(leaf: Any) -> Any:
        missing = tuple(axes - _varying(leaf))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)


def on_every_device(tree: Any) -> Any:
    """Values or shapes, typed as differing along all axes of a caller's `shard_map`."""
    axes = frozenset(jax.sharding.get_abstract_mesh().manual_axes)
    if not axes:
        return tree
    shape = jax.ShapeDtypeStruct
    return _vary(
        jax.tree.map(lambda a: np.zeros(a.shape, a.dtype) if type(a) is shape else a, tree), axes
    )


def zeros(aval: Any) -> Any:
    return _vary(jax.numpy.zeros(aval.shape, aval.dtype), _varying(aval))


def _carry_type(step: Callable[[Any], Any], start: Any) -> Callable[[Any], Any]:
    """In a `shard_map`, JAX wants a loop's constant start to be typed as its later values are."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return lambda carry: carry
    axes = _varying((start, jax.make_jaxpr(step)(start).out_avals))
    return lambda carry: _vary(carry, axes)


def while_loop(goes_on: Callable[[Any], Any], step: Callable[[Any], Any], start: Any) -> Any:
    typed = _carry_type(lambda carry: (goes_on(carry), step(carry)), start)
    return jax.lax.while_loop(goes_on, lambda carry: typed(step(carry)), typed(start))


def fori_loop(low: Any, high: Any, step: Callable[[Any, Any], Any], start: Any) -> Any:
    typed = _carry_type(lambda carry: (high, step(jax.numpy.int32(0), carry)), start)
    return jax.lax.fori_loop(low, high, lambda k, carry: typed(step(k, carry)), typed(start))


def scan(step: Callable[[Any, Any], Any], start: Any, items: Any = None, **length: int) -> Any:
    typed = _carry_type(lambda carry: step(carry, jax.tree.map(lambda a: a[0], items)), start)

    def advance(carry: Any, item: Any) -> Any:
        carry, output = step(carry, item)
        return typed(carry), output

    return jax.lax.scan(advance, typed(start), items, **length)  # type: ignore[arg-type]


def cond(flag: Any, compute: Callable[[], Any], otherwise: Any) -> Any:
    """`compute()` if the flag is set. A Python flag compiles only its own branch."""
    if isinstance(flag, bool):
        return compute() if flag else otherwise
    typed = _carry_type(lambda _: (flag, compute()), otherwise)
    return jax.lax.cond(flag, lambda: typed(compute()), lambda: typed(otherwise))


def with_numbers_as_arguments(traced: Any) -> tuple[Jaxpr, list[Any]]:
    """A traced function that takes its constants and real literals first, and their values."""
    jaxpr, values = traced.jaxpr, list(traced.consts)
    constants = list(jaxpr.constvars)

    def hoisted(atom: Any) -> Any:
        dtype = atom.aval.dtype
        if not isinstance(atom, core.Literal) or dtype.kind != "f":
            return atom
        values.append(np.asarray(atom.val, dtype))
        constants.append(core.Var(atom.aval))
        return constants[-1]

    equations = [each.replace(invars=list(map(hoisted, each.invars))) for each in jaxpr.eqns]
    outputs = list(map(hoisted, jaxpr.outvars))
    inputs = [*constants, *jaxpr.invars]
    return jaxpr.replace(constvars=[], invars=inputs, eqns=equations, outvars=outputs), values


def derivative_text(jaxpr: Jaxpr) -> str:
    """What a function's own derivative rules compute, which its printed form leaves out."""

    def total(*inputs: Any) -> Any:
        outputs = eval_jaxpr(jaxpr, [], *inputs)
        return sum(a.sum() for a in outputs if a.dtype.kind == "f")

    avals: list[Any] = [var.aval for var in jaxpr.invars]
    with jax.enable_x64(False), usual_settings():
        gradient = jax.grad(total, range(len(avals)), allow_int=True)
        traced = jax.make_jaxpr(lambda: gradient(*map(zeros, avals)))()
    return str(traced) + str([a.tobytes() for a in traced.consts if not isinstance(a, Tracer)])


def mixes_rows(function: Callable[..., Any], arguments: int) -> bool:
    """Whether a function of vectors reduces, sorts or accumulates along them."""
    rows = 997  # no other axis is likely to have this length
    try:
        with usual_settings(), jax.disable_jit():
            vectors = [jax.ShapeDtypeStruct((rows,), np.float32)] * arguments
            traced = jax.make_jaxpr(lambda *given: function(*given))(*vectors)
    except TypeError, ValueError:  # it takes scalars only
        return False
    for each in traced.jaxpr.eqns:
        if each.primitive.name.startswith(("reduce_", "cum", "arg", "sort")):
            axes = each.params.get("axes", [each.params.get("axis", each.params.get("dimension"))])
            if any(k is not None and each.invars[0].aval.shape[k] == rows for k in axes):  # type: ignore[attr-defined]
                return True
    return False


def primitive(
    name: str,
    run: Callable[..., Sequence[Any]],
    *,
    eager: Callable[..., Any],
    shapes: Callable[..., Any],
    jvp: Callable[..., Any],
    transpose: Callable[..., Any],
    batch: Callable[..., Any],
) -> Any:
    """An operation with several results that compiles as `run` does, with rules of its own."""
    made: Any = core.Primitive(name)
    made.multiple_results = True
    made.def_impl(eager)
    made.def_abstract_eval(shapes)
    run = usual_settings()(run)
    mlir.register_lowering(made, mlir.lower_fun(run, multiple_results=True))
    made.to_lojax = run  # JAX takes this way if it must first expand an operation
    ad.primitive_jvps[made] = usual_settings()(jvp)
    ad.primitive_transposes[made] = usual_settings()(transpose)

    @usual_settings()
    def batch_or_bind(_: Any, arguments: Any, axes: Any, **parameters: Any) -> Any:
        if any(axis is not None for axis in axes):
            return batch(arguments, axes, **parameters)
        results = made.bind(*arguments, **parameters)
        return results, [None] * len(results)

    batching.fancy_primitive_batchers[made] = batch_or_bind
    return made
