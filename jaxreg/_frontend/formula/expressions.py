"""Bind the names in a factor's Python expression, and evaluate it with formulaic."""

import ast
import builtins
import copy
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS, C
from formulaic.utils.stateful_transforms import stateful_eval

from jaxreg._frontend.formula.parsing import encode_name

_LAG_METHODS = {"shift", "diff", "pct_change"}
_WINDOW_METHODS = {"rolling", "ewm"}
# A call that names one of these, or whose function's own code does, handles missing values itself.
_MISSING_VALUE_NAMES = {
    *("isna", "isnull", "isnan", "isnat", "notna", "notnull", "isfinite", "fmax", "fmin"),
    *("fillna", "ffill", "bfill", "interpolate", "combine_first", "nan_to_num"),
    *("fill_value", "na", "min_periods"),
}
_DATA_TYPES = np.ndarray | pd.Series | pd.DataFrame


@dataclass(frozen=True)
class _SkipMissing:
    """One of formulaic's stateful transforms, with its state learned from the finite values."""

    name: str
    __is_stateful_transform__ = True

    def __call__(self, data: Any, *args: Any, _state: dict[str, Any], **options: Any) -> Any:
        data = np.asarray(data, float)
        if not _state:
            is_finite = np.isfinite(data).reshape(len(data), -1).all(axis=1)
            TRANSFORMS[self.name](data[is_finite], *args, _state=_state, **options)
        return TRANSFORMS[self.name](data, *args, _state=_state, **options)


def _categorize(data: Any, contrasts: Any = None, *, levels: Any = None, **options: Any) -> Any:
    """formulaic's `C`, except that a value outside `levels` is an error and not the baseline."""
    data = pd.Series(data)
    if levels is not None:
        if unknown := set(data.dropna()) - set(levels):
            raise ValueError(f"levels lacks the values {sorted(map(str, unknown))[:20]}")
        data = data.astype(object).astype(pd.CategoricalDtype(levels))
    return C(data, contrasts, **options)


# Replacements for faulty transforms of formulaic's.
_CORRECTIONS = {
    TRANSFORMS["C"]: _categorize,
    TRANSFORMS["exp10"]: lambda x: np.power(10.0, x),
    **{TRANSFORMS[a]: _SkipMissing(a) for a in ("scale", "center", "standardize", "cr", "cc")},
}


@dataclass(frozen=True, eq=False)
class Expression:
    """Python code with everything that it needs except the columns."""

    code: str
    variables: tuple[str, ...]  # the columns that it reads
    constants: dict[str, Any]  # the other objects that it names
    operands: tuple[str, ...]  # subexpressions whose missing values make the result missing
    code_without_lags: str  # with each lag replaced by its argument
    state: dict[str, Any] = field(default_factory=dict)  # filled by the first evaluation

    def evaluate(self, code: str, columns: Mapping[str, pd.Series]) -> Any:
        """Evaluate `self.code`, or one of `self.operands`."""
        # Shallow copies keep a function that modifies its argument from changing other terms.
        environment = {name: copy.copy(columns[name]) for name in self.variables}
        if code in environment:
            return environment[code]
        return stateful_eval(code, self.constants | environment, None, self.state, None)


def _is_namespace_of(attribute: str, value: Any) -> bool:
    return isinstance(value, ModuleType | type) and hasattr(value, attribute)


class Namespace(NamedTuple):
    """The objects that a formula may name."""

    columns: Container[str]
    scope: Mapping[str, Any]  # the caller's variables
    row_count: int

    def is_variable(self, name: str) -> bool:
        """Return True for a column, and for a caller's variable with a value for each row."""
        value = self.scope.get(name)
        shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", None)
        return name in self.columns or (isinstance(shape, tuple) and shape[:1] == (self.row_count,))


@dataclass
class _StatisticFolder(ast.NodeTransformer):
    """Replaces a statistic of the caller's data, such as `df.x.mean()`, by its value."""

    namespace: Namespace
    constants: dict[str, Any]

    def visit(self, node: ast.AST) -> Any:
        columns, scope, row_count = self.namespace
        names = _find_free_names(node) if isinstance(node, ast.Call | ast.Subscript) else []
        reads_data = any(isinstance(scope.get(name), _DATA_TYPES) for name in names)
        if reads_data and not any(name in columns for name in names):
            with suppress(Exception):  # the evaluation of the whole term reports it
                value = stateful_eval(ast.unparse(node), {**TRANSFORMS, **scope}, None, {}, None)
                if (np.isscalar(value) or hasattr(value, "shape")) and np.size(value) < row_count:
                    name = f"_{len(self.constants)}_statistic"
                    self.constants[name] = copy.deepcopy(value)
                    return ast.Name(name)
        return self.generic_visit(node)


def _list_code_names(function: Any, scope: Mapping[str, Any]) -> set[str]:
    """Return the names in a function's code, and in the caller's functions that it names."""
    names: set[str] = set()
    pending = [function]
    while pending:
        code = getattr(pending.pop(), "__code__", None)
        new_names = {*code.co_names, *code.co_freevars} - names if code else set()
        names |= new_names
        pending += [scope[name] for name in new_names if isinstance(scope.get(name), FunctionType)]
    return names


def bind_expression(code: str, namespace: Namespace) -> Expression:
    """Resolve each name in `code`: a column, or else a variable of the caller's or formulaic's.

    As in R, a name that is called resolves to a function, whatever else has that name.
    """
    scope = namespace.scope
    constants: dict[str, Any] = {}
    tree = _StatisticFolder(namespace, constants).visit(ast.parse(code, mode="eval"))
    called_names: dict[ast.Call, set[str]] = {}

    def bind_alias(node: ast.Name, is_match: Callable[[Any], bool]) -> Any:
        """formulaic keys state by a call's text, so each occurrence gets an alias of its own."""
        is_shadowed = node.id in namespace.columns or node.id in scope
        layers = scope, TRANSFORMS, vars(builtins) if is_shadowed else {}
        value = next(filter(is_match, (layer.get(node.id) for layer in layers)), None)
        if value is not None:
            node.id = f"_{len(constants)}_{node.id}"
            constants[node.id] = next((b for a, b in _CORRECTIONS.items() if a is value), value)
        return value

    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
                node.func = ast.Name("I")
                node.args = [ast.Name(encode_name(name))]
            case ast.Call(func=ast.Name(id=name) as target):
                function = bind_alias(target, callable)
                is_callers = function is scope.get(name)
                called_names[node] = {
                    name,
                    *(_list_code_names(function, scope) if is_callers else ()),
                }
            case ast.Call(func=ast.Attribute(attr=name), keywords=keywords):
                called_names[node] = {name, *(str(keyword.arg) for keyword in keywords)}
            case ast.Attribute(value=ast.Name() as target, attr=name):
                bind_alias(target, partial(_is_namespace_of, name))

    names = [name for name in _find_free_names(tree) if name not in constants]
    variables = tuple(name for name in names if namespace.is_variable(name))
    for name in set(names) - set(variables):
        if name in scope or name in TRANSFORMS:
            value = scope[name] if name in scope else TRANSFORMS[name]
            is_mutable = isinstance(value, list | dict | set | np.ndarray | pd.Series)
            constants[name] = copy.deepcopy(value) if is_mutable else value
    operands = _find_operands(tree.body, called_names, variables)
    code = ast.unparse(tree)
    code_without_lags = ast.unparse(_LagRemover(called_names).visit(tree))
    return Expression(code, variables, constants, operands, code_without_lags)


@dataclass
class _LagRemover(ast.NodeTransformer):
    """Replaces `lag(x)`, `x.groupby(g).shift()`, `x.rolling(3).mean()` and the like by `x`."""

    called_names: Mapping[ast.Call, set[str]]

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node.func:
            case ast.Name() if node.args and self.called_names.get(node, set()) & {
                "lag",
                *_LAG_METHODS,
                *_WINDOW_METHODS,
            }:
                data = node.args[0]
            case ast.Attribute(value=data, attr=name) if name in _LAG_METHODS:
                pass
            case ast.Attribute(value=ast.Call(func=ast.Attribute(value=data, attr=name))) if (
                name in _WINDOW_METHODS
            ):
                pass
            case _:
                return self.generic_visit(node)
        match data:
            case ast.Call(func=ast.Attribute(value=ungrouped, attr="groupby")):
                data = ungrouped
        return self.visit(data)  # type: ignore[no-any-return]


def _handles_missing_values(call: ast.Call, names: set[str]) -> bool:
    replaces_nan = "replace" in names and any("nan" in ast.unparse(a) for a in call.args[:1])
    reduces_rows = "axis" in names and any(name.startswith("nan") for name in names)
    return replaces_nan or reduces_rows or bool(names & _MISSING_VALUE_NAMES)


def _find_free_names(tree: ast.AST) -> list[str]:
    nodes = list(ast.walk(tree))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return list(dict.fromkeys(node.id for node in names if node.id not in bound))


def _find_operands(
    root: ast.expr, called_names: Mapping[ast.Call, set[str]], variables: tuple[str, ...]
) -> tuple[str, ...]:
    """Return the subexpressions whose missing values the expression must not hide.

    In Python `nan > 3` is False, so a comparison would turn a missing value into a number. For
    `(lag(x) > z) * w.fillna(0)`, they are `lag(x)`, `z` and `w.fillna(0)`, and neither `x` nor `w`.
    """
    handlers = [
        call for call, names in called_names.items() if _handles_missing_values(call, names)
    ]
    unhandled = set(variables).difference(*map(_find_free_names, handlers))
    free_names = set(_find_free_names(root))

    def visit_node(node: ast.AST) -> Iterator[ast.expr]:
        match node:
            case ast.Name() if node.id in unhandled:
                yield node
            case ast.Call(args=[data, *others]) if "lag" in called_names.get(node, ()):
                yield node
                yield from (
                    ast.Call(node.func, [a, *others], node.keywords) for a in visit_node(data)
                )
            case ast.Call() if node in handlers or "shift" in called_names.get(node, ()):
                yield node
            case ast.Compare(left=left, comparators=others):
                for operand in left, *others:
                    names = set(_find_free_names(operand))
                    yield from [operand] if names & unhandled and names <= free_names else []
                    yield from visit_node(operand)
            case _:
                for child in ast.iter_child_nodes(node):
                    yield from visit_node(child)

    return tuple(dict.fromkeys(ast.unparse(a) for a in visit_node(root) if a is not root))
