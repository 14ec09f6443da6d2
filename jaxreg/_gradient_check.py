"""Compare a function's automatic derivatives with finite differences and a closed form."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxreg._frontend.placement import is_traced
from jaxreg._frontend.tables import Table
from jaxreg._numerics.differences import SAFETY, finite_difference

_MOST_ENTRIES = 200  # checked one by one; a larger input is sampled
_PRINTED_ROWS = 12


class GradientRow(NamedTuple):
    """The derivative along one entry or random direction; None where a method is absent."""

    name: str
    reverse: float | None
    forward: float | None
    numeric: float
    numeric_error: float
    reference: float | None
    mismatch: float  # the worst disagreement over its tolerance, so at most 1 when all agree
    resolved: bool  # whether finite differences were sharp enough to tell


@dataclass(frozen=True, repr=False)
class GradientReport:
    """What `check_gradient` found. ``rows`` holds everything that was checked, worst first."""

    ok: bool
    rows: tuple[GradientRow, ...]
    notes: tuple[str, ...]

    def _table(self) -> Table:
        headings = {
            "reverse": "reverse",
            "forward": "forward",
            "reference": "reference",
            "numeric": "finite diff.",
            "numeric_error": "its error",
        }
        fields = [field for field in headings if getattr(self.rows[0], field) is not None]
        rows = [
            [
                row.name,
                *(getattr(row, field) for field in fields),
                "FAILED" if row.mismatch > 1 else "ok" if row.resolved else "unresolved",
            ]
            for row in self.rows[:_PRINTED_ROWS]
        ]
        notes = list(self.notes)
        if hidden := len(self.rows) - len(rows):
            notes.insert(0, f"{hidden} more rows, none worse, are in .rows.")
        return Table(
            f"Gradient check: {'ok' if self.ok else 'FAILED'}",
            ["", *(headings[field] for field in fields), "verdict"],
            rows,
            notes,
        )

    def __bool__(self) -> bool:
        # Otherwise `assert check_gradient(f, x)` could never fail.
        return self.ok

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


def _real_leaves(x: Any) -> dict[int, tuple[str, np.ndarray]]:
    """The name and the values of each floating-point leaf, by its place among all leaves."""
    found = {}
    for place, (path, leaf) in enumerate(jax.tree.leaves_with_path(x)):
        name = "x" + jax.tree_util.keystr(path)
        if is_traced(leaf):
            raise TypeError("check_gradient needs concrete x; call it outside jit or vmap")
        dtype = getattr(leaf, "dtype", type(leaf) if isinstance(leaf, float | complex) else int)
        if jnp.issubdtype(dtype, jnp.complexfloating):
            raise TypeError(f"{name} is complex; pass its two real parts")
        if jnp.issubdtype(dtype, jnp.floating):
            found[place] = name, np.asarray(leaf)
    if not sum(values.size for _, values in found.values()):
        raise TypeError("x has no floating-point entries, and integers are held fixed")
    return found


def _compiled(function: Callable, *example: Any, unless: str | None = None) -> Any:
    """The function, compiled if it can be; None if it raises an error that mentions `unless`."""
    # Any failure to compile is retried eagerly, where a real error in f surfaces by itself.
    with contextlib.suppress(Exception):
        return jax.jit(function).lower(*example).compile()
    try:
        function(*example)
    except (TypeError, ValueError) as error:
        if unless is None or unless not in str(error):
            raise
        return None
    return function


def _excess(a: Any, b: Any, tolerance: float, allowance: Any) -> np.ndarray:
    """The gap between two values over the gap allowed; infinite if either is not finite."""
    gap = np.abs(np.subtract(a, b))
    allowed = tolerance * np.maximum(np.abs(a), np.abs(b)) + allowance
    return np.where(np.isfinite(gap), np.where(gap > 0, gap / allowed, 0.0), np.inf)


class _Check:
    """f as a function of one vector of x's real entries, with its derivatives by each method."""

    def __init__(self, f: Callable[[Any], Any], x: Any, real: dict[int, Any]) -> None:
        self.f, self.real, (self.leaves, self.structure) = f, real, jax.tree.flatten(x)
        with jax.numpy_dtype_promotion("standard"):
            self.point, self.unravel = ravel_pytree([values for _, values in real.values()])
        self.starts = np.cumsum([0, *(values.size for _, values in real.values())])
        point, sizes = self.point, np.abs(np.asarray(self.point, float))
        if not np.isfinite(sizes).all():
            entry = self.name(int(np.argmin(np.isfinite(sizes))))
            raise ValueError(f"{entry} is not finite; check the gradient at a finite point")

        self.value_at = _compiled(self.flat, point)
        self.value = self.value_at(point)
        dtypes = self.value.dtype, *(values.dtype for _, values in real.values())
        self.limits = max(map(jnp.finfo, dtypes), key=lambda limits: float(limits.eps))
        self.eps, self.tolerance = float(self.limits.eps), float(self.limits.eps) ** 0.4
        self.forward = _compiled(
            lambda a, b: jax.jvp(self.flat, (a,), (b,))[1], point, point, unless="custom_vjp"
        )
        # With neither mode there is nothing to check, so the error is let through.
        excuse = "Reverse-mode differentiation does not work" if self.forward else None
        self.reverse = _compiled(jax.grad(self.flat), point, unless=excuse)
        self.gradient = self.reverse and np.asarray(self.reverse(point), float)

        self.zero = sizes < float(self.limits.tiny)
        # Powers of two, so that x plus a step is exact.
        self.units = np.where(self.zero, 1.0, np.ldexp(0.5, np.frexp(sizes)[1]))
        # At a minimum the gradient is all rounding, and a relative tolerance means nothing.
        self.rounding = SAFETY * self.gradient_change(self.eps * sizes)
        self.drift = self.gradient_change(self.tolerance * np.maximum(sizes, 1))

    def flat(self, vector: jax.Array) -> jax.Array:
        moved = dict(zip(self.real, self.unravel(vector), strict=True))
        leaves = [moved.get(k, leaf) for k, leaf in enumerate(self.leaves)]
        value = self.f(jax.tree.unflatten(self.structure, leaves))
        if not isinstance(value, jax.Array | np.ndarray | np.generic | float | int):
            raise TypeError(f"f must return a scalar, not a {type(value).__name__}")
        value = jnp.asarray(value)
        if value.shape != ():
            raise TypeError(f"f must return a scalar, not shape {value.shape}; sum it")
        if not jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(f"f must return a real floating-point scalar, not {value.dtype}")
        return value

    def name(self, entry: int) -> str:
        k = int(np.searchsorted(self.starts, entry, side="right")) - 1
        name, values = list(self.real.values())[k]
        index = ", ".join(map(str, np.unravel_index(entry - self.starts[k], values.shape)))
        return name + f"[{index}]" * bool(index)

    def shifted(self, function: Callable[..., Any], shift: np.ndarray) -> np.ndarray:
        """NaN where f refuses, as it may outside its domain."""
        point = jnp.asarray(np.asarray(self.point) + shift, self.point.dtype)
        try:
            return np.asarray(function(point), float)
        except ArithmeticError, ValueError:
            return np.array(np.nan)

    def gradient_change(self, distances: np.ndarray) -> np.ndarray:
        """How far each entry of the gradient moves when x moves by about so much."""
        rng, change = np.random.default_rng(0), np.zeros_like(distances)
        for _ in range(4 * bool(self.reverse)):
            shift = distances * rng.uniform(1, 2, len(change)) * rng.choice([-1, 1], len(change))
            change = np.fmax(change, np.abs(self.gradient - self.shifted(self.reverse, shift)))
        return np.nan_to_num(change, posinf=0.0)

    def read_reference(self, gradient: Any) -> tuple[np.ndarray, float]:
        """As a vector, with the tolerance that its precision allows."""
        try:
            leaves = self.structure.flatten_up_to(gradient)  # type: ignore[attr-defined]
        except (TypeError, ValueError) as error:
            raise ValueError(f"reference must have x's structure, {self.structure}") from error
        pieces = [np.asarray(leaves[k]) for k in self.real]
        for piece, (name, values) in zip(pieces, self.real.values(), strict=True):
            if piece.shape != values.shape:
                raise ValueError(
                    f"reference{name[1:]} has shape {piece.shape}, but {name} has {values.shape}"
                )
        grains = [float(jnp.finfo(a.dtype).eps) for a in pieces if a.dtype.kind not in "iub"]
        return np.concatenate(pieces, axis=None).astype(float), max([self.eps, *grains]) ** 0.4

    def entries(self, reference: Any) -> list[int]:
        """All; or the doubtful, the extreme, the first of each leaf, and some at random."""
        size = len(self.units)
        if size <= _MOST_ENTRIES:
            return list(range(size))
        chosen = [*np.random.default_rng(0).choice(size, 16), *self.starts[:-1][:_MOST_ENTRIES], -1]
        if self.reverse:
            sizes = np.abs(self.gradient)
            chosen += [sizes.argmax(), sizes.argmin(), np.where(sizes > 0, sizes, np.inf).argmin()]
        if self.reverse and reference:
            doubt = _excess(self.gradient, reference[0], reference[1], self.rounding)
            chosen += list(np.argsort(doubt)[-4:])
        return sorted({int(entry) % size for entry in chosen})

    def row(self, name: str, signs: np.ndarray, reference: Any) -> GradientRow:
        """Compare the slopes along a direction that moves some entries by their own sizes."""
        tolerance, moved = self.tolerance, signs != 0
        # The direction's largest entry is 1, so that a lone entry gives its partial derivative.
        unit = float(self.units[moved].max())
        direction = signs * self.units / unit
        reverse = self.reverse and float(self.gradient[moved] @ direction[moved])
        closed_form = reference and float(reference[0][moved] @ direction[moved])
        tangent = direction.astype(self.point.dtype)
        forward = self.forward and float(self.forward(self.point, tangent))
        claimed = forward if reverse is None else reverse

        # Zero has no size of its own to suggest a smallest step.
        first = max(
            2.0**-60 if self.zero[moved].all() else self.eps, float(self.limits.tiny) / unit
        )
        slope = finite_difference(
            lambda step: float(self.shifted(self.value_at, step * unit * direction)),
            *(first, 1 / unit, self.limits, unit * claimed),
        )
        numeric, error = float(slope.value / unit), float(slope.error / unit)

        rounding, drift = (
            float(np.linalg.norm(a * direction)) for a in (self.rounding, self.drift)
        )
        if self.reverse and moved.sum() > 1:
            rounding += tolerance * float(np.linalg.norm(self.gradient * direction))
        # Blunt finite differences must not excuse a gap between the exact methods.
        exact = rounding + (error if reverse is None else min(error, drift))
        mismatch = max(
            _excess(claimed, claimed if forward is None else forward, tolerance, exact),
            _excess(claimed, closed_form, reference[1], exact) if reference else 0,
            _excess(claimed, numeric, tolerance, rounding + error) if np.isfinite(error) else 0,
        )
        # A zero has no digits to resolve, but an error this small still confirms it.
        negligible = tolerance * min(abs(float(self.value)) + self.eps, 1) / max(unit, 1)
        resolved = slope.sharp or max(error, abs(claimed)) <= negligible
        return GradientRow(
            name, reverse, forward, numeric, error, closed_form, float(mismatch), resolved
        )

    def report(self, gradient: Any) -> GradientReport:
        reference = None if gradient is None else self.read_reference(gradient)
        index, entries = np.arange(len(self.units)), self.entries(reference)
        rows = [self.row(self.name(entry), index == entry, reference) for entry in entries]
        notes = [f"Relative tolerance {self.tolerance:.0e}, plus the estimated errors."]
        if len(entries) < len(index):
            signs = np.random.default_rng(1).choice([-1, 1], (3, len(index)))
            rows += [self.row(f"direction {k}", each, reference) for k, each in enumerate(signs, 1)]
            notes.append(f"Checked {len(entries)} of {len(index)} entries, and random directions.")
        if not self.forward:
            notes.append("Forward mode is unavailable, because f uses a custom_vjp.")
        if not self.reverse:
            notes.append("Reverse mode is unavailable, because f has a loop of unknown length.")
        if unresolved := sum(not row.resolved and row.mismatch <= 1 for row in rows):
            notes.append(
                f"Unresolved in {unresolved} of {len(rows)} rows: finite differences agree, but "
                "only within their error (a slope near zero, a kink, an edge, or rounding in f)."
            )
        finite = bool(np.isfinite(float(self.value)))
        notes += [] if finite else [f"f(x) is {self.value}."]
        rows.sort(key=lambda r: (r.mismatch <= 1, r.mismatch <= 1 and r.resolved, -r.mismatch))
        return GradientReport(finite and rows[0].mismatch <= 1, tuple(rows), tuple(notes))


def check_gradient(f: Callable[[Any], Any], x: Any, *, reference: Any = None) -> GradientReport:
    """Check the gradient of ``f`` at ``x`` by reverse mode, forward mode and finite differences.

    Args:
        f: A function from ``x`` to a real scalar. It need not be jittable. It is also called far
            from ``x``, where it may return NaN or raise `ValueError`.
        x: A pytree of arrays of any shape. Integer leaves are held fixed. NumPy float64 and Python
            floats are checked in float64 whatever the x64 flag says. Past 200 entries, a fixed
            sample of them and a few random directions are checked.
        reference: The gradient in closed form, with the structure and shapes of ``x``, or a
            function of ``x`` that returns it.

    Returns:
        A report that prints as a table. Its ``ok`` is true when the value and the gradient are
        finite and all methods agree, to 5e-7 in float64 or 2e-3 in float32 plus their estimated
        errors. Rows that finite differences are too blunt to test pass as "unresolved". A
        narrow feature lower than the rounding of f's own value is invisible to them and may fail
        a right gradient; remove f's constant offset, or use float64.
    """
    real = _real_leaves(x)
    double = any(values.dtype == np.float64 for _, values in real.values())
    # The search leaves f's domain on purpose, and reduced-precision products would swamp it.
    with (
        jax.enable_x64(True) if double else contextlib.nullcontext(),
        jax.default_matmul_precision("highest"),
        jax.debug_nans(False),
        np.errstate(all="ignore"),
    ):
        check = _Check(f, x, real)
        closed_form = reference(x) if callable(reference) else reference
        if closed_form is None and reference is not None:
            raise ValueError("reference returned None instead of the gradient")
        return check.report(closed_form)
