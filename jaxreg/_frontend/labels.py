"""Labels on rows, columns and dimensions: each is honoured, or the call is refused."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from narwhals.stable.v2 import dependencies

from jaxreg._frontend import conversion
from jaxreg._frontend.placement import AnyArray, fetch, is_traced

_MAX_LABELLED_ARGUMENTS = 5  # x, y, weights, offset and covariates


class Axis(NamedTuple):
    """What is known of one axis of an argument."""

    dimension: Hashable | None = None  # its name in xarray
    labels: Any = None  # a pandas index along rows; a tuple along any other axis
    is_values: bool = False  # whether the argument is itself that index


def is_data_array(values: Any) -> bool:
    return hasattr(values, "indexes") and not isinstance(values, Mapping)


def own_labels(index: Any) -> tuple[Any, ...] | None:
    """A pandas index's labels, unless they only number the positions."""
    numbered = index is None or (type(index).__name__ == "RangeIndex" and index.start == 0)
    return None if numbered else tuple(index)


def require_names(found: Collection[Any], wanted: Collection[Any], what: str) -> None:
    present = set(found)
    if absent := [name for name in wanted if name not in present]:
        raise ValueError(
            f"{what} lacks the columns {absent[:20]}. Give it the names {list(wanted)[:20]}, or "
            "pass a plain array to match by position."
        )
    if len(present) < len(found):
        raise ValueError(f"{what} repeats a name. Give each column its own.")


def fields(record: Any) -> Mapping[Any, Any] | None:
    """The entries of a mapping, a named tuple, a structured array or a labelled vector."""
    if isinstance(record, Mapping):
        return record
    if isinstance(record, tuple) and hasattr(record, "_fields"):
        return dict(zip(record._fields, record, strict=True))
    if isinstance(record, np.ndarray | np.void) and record.dtype.names:
        return {name: record[name] for name in record.dtype.names}
    if is_data_array(record) and record.ndim == 1:
        record = record.to_pandas()
    if dependencies.is_pandas_series(record) and (names := own_labels(record.index)):
        require_names(names, (), "A labelled row")
        return dict(zip(names, record.array, strict=True))
    return None


def may_name(query: Any, names: tuple[Any, ...] | None) -> bool:
    """Whether a query of a flat predictor could be a table or a row, and not just its values."""
    if is_data_array(query):
        query = query.to_pandas() if query.ndim == 1 else None
    if query is None or names is None:
        return False
    if dependencies.is_pandas_series(query):
        return isinstance(names[0], str) and query.name != names[0] and names[0] in query.index
    return True


def axes_of(array: Any) -> tuple[Axis, ...]:
    """The axes of an xarray."""
    indexes = [array.indexes.get(dimension) for dimension in array.dims]
    return tuple(
        map(Axis, array.dims, indexes[:1] + list(map(own_labels, indexes[1:])), strict=True)
    )


def aligned(array: Any, wanted: tuple[Axis, ...], what: str) -> Any:
    """An xarray whose last axes are those `wanted`, found by their names or their labels."""

    def holds(dimension: Hashable, axis: Axis) -> bool:
        index = array.indexes.get(dimension)
        return index is not None and axis.labels is not None and axis.labels[0] in index

    last = array.dims[array.ndim - len(wanted) :]
    chosen = [
        axis.dimension
        if axis.dimension in array.dims
        else next((d for d in (place, *array.dims) if holds(d, axis)), place)
        for axis, place in zip(wanted, last, strict=True)
    ]
    if len(set(chosen)) < len(chosen):
        names = [axis.dimension for axis in wanted]
        raise ValueError(f"{what} has the dimensions {array.dims}. Make it end in {names}.")
    for axis, dimension in zip(wanted, chosen, strict=True):
        labels = own_labels(array.indexes.get(dimension))
        if None not in (labels, axis.labels) and labels != axis.labels:
            require_names(labels or (), axis.labels, what)
            array = array.sel({dimension: list(axis.labels)})
    return array.transpose(..., *chosen)


def require_same_rows(arguments: Mapping[str, tuple[Axis, ...]]) -> None:
    """Refuse arguments whose labels say that their rows do not pair by position."""
    labelled = [(what, axes) for what, axes in arguments.items() if axes]
    for (one, (first, *_)), (other, (second, *later)) in combinations(labelled, 2):
        name = first.dimension or getattr(first.labels, "name", None)
        named = None not in (first.dimension, second.dimension)
        misplaced = name is not None and name in [axis.dimension for axis in later]
        if misplaced or (named and first.dimension != second.dimension):
            raise ValueError(
                f"{one} runs along {name!r}, but the first dimension of {other} is "
                f"{second.dimension!r}. Put {name!r} first, with .transpose({name!r}, ...), or "
                "rename it."
            )
        numbered = first.is_values and type(second.labels).__name__ == "RangeIndex"
        if not numbered and not second.is_values and _is_reordering(first.labels, second.labels):
            raise ValueError(
                f"{one} and {other} have the same index labels in another order, and rows pair by "
                f"position. Reorder one with .loc[{one}.index], or pass .to_numpy() to pair them "
                "as they stand."
            )


def _is_reordering(a: Any, b: Any) -> bool:
    if a is None or b is None or len(a) != len(b) or a.nlevels != b.nlevels or a.equals(b):
        return False
    if a.nlevels > 1 and a.names != b.names and set(a.names) == set(b.names):
        b = b.reorder_levels(a.names)
    # Equal labels of different types, such as instants in two zones, are not `equals`.
    return bool(a.isin(b).all() and b.isin(a).all() and (a.to_numpy() != b.to_numpy()).any())


class RowChecksums(NamedTuple):
    """The row labels of a fit's arguments, as arrays whose shape does not depend on the labels.

    Each argument has a row. Arguments without labels have zeros.
    """

    unordered: AnyArray  # (arguments, 2) uint32: equal for any order of the labels
    ordered: AnyArray  # (arguments, 2) uint32
    is_values: AnyArray  # (arguments,): see `Axis`


def _hash_labels(index: Any) -> np.ndarray:
    """(n,) uint64: equal for equal labels of any dtype, resolution or time zone."""
    hash_array = dependencies.get_pandas().util.hash_array
    if index.nlevels > 1:
        hashes = np.zeros(len(index), np.uint64)
        for level in sorted(range(index.nlevels), key=lambda level: str(index.names[level])):
            level_hashes = np.append(_hash_labels(index.levels[level]), np.uint64(0))
            hashes = hash_array(hashes) + level_hashes[index.codes[level]]
        return hashes
    if index.dtype.name == "category":
        return np.append(_hash_labels(index.categories), np.uint64(0))[index.codes]  # type: ignore[no-any-return]
    index = index.infer_objects()
    if getattr(index, "tz", None) is not None:
        index = index.tz_convert(None)
    values = np.asarray(index) if index.dtype.kind in "iufmM" else None
    if values is None or values.dtype == object:
        return hash_array(np.asarray(index.astype(str), object), categorize=False)  # type: ignore[no-any-return]
    exact = conversion.exactly(values, "An index")
    if exact.low is None:
        return hash_array(exact.high + np.float64(0))  # type: ignore[no-any-return]
    rounded = exact.high + exact.low
    rounding_error = exact.low - (rounded - exact.high)
    return hash_array(rounded) + rounding_error.view(np.uint64)  # type: ignore[no-any-return]


def compute_row_checksums(axes: Sequence[Axis]) -> RowChecksums:
    """Checksums of the labels along `axes`, the first axes of a fit's arguments."""
    unordered = np.zeros((_MAX_LABELLED_ARGUMENTS, 1), np.uint64)
    ordered = np.zeros_like(unordered)
    is_values = np.zeros(_MAX_LABELLED_ARGUMENTS, bool)
    previous_labels = None
    for row, axis in enumerate(axis for axis in axes if axis.labels is not None):
        if previous_labels is None or not axis.labels.identical(previous_labels):
            hashes = _hash_labels(axis.labels)
            previous_labels = axis.labels
        unordered[row] = hashes.sum()
        ordered[row] = hashes @ np.arange(1, 2 * len(hashes), 2, dtype=np.uint64)
        is_values[row] = axis.is_values
    return RowChecksums(unordered.view(np.uint32), ordered.view(np.uint32), is_values)


def check_row_order(fitted: RowChecksums, axis: Axis, what: str) -> AnyArray:
    """Raise ValueError if the labels of `axis` are a reordering of the `fitted` rows' labels.

    Traced checksums cannot raise, so the result is a scalar that is True for a reordering.
    """
    if axis.labels is None or axis.is_values or len(axis.labels) < 2:
        return np.False_
    actual = compute_row_checksums([axis])
    fitted = fitted if is_traced(fitted) else fetch(fitted)
    has_same_labels = (fitted.unordered == actual.unordered[:1]).all(axis=1)
    has_same_order = (fitted.ordered == actual.ordered[:1]).all(axis=1)
    is_positional = fitted.is_values & (type(axis.labels).__name__ == "RangeIndex")
    is_reordered = (has_same_labels & ~has_same_order & ~is_positional).any()
    if not is_traced(is_reordered) and is_reordered:
        raise ValueError(
            f"{what} has the same index labels as the fit's rows in another order, and rows pair "
            f"by position. Reorder it with .loc[x.index], or pass .to_numpy() to pair them as "
            "they stand."
        )
    return is_reordered
