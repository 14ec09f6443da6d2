"""Imports point one way, and each kind of knowledge stays in its layer."""

import ast
import graphlib
import re
from pathlib import Path

import jaxreg

ROOT = Path(jaxreg.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")
}
# A module may import from its own layer and those before it. The rest are the public modules.
LAYERS = ["_jax", "_numerics", "_optim", "_linear", "_local", "_frontend"]


def imports(module):
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("jaxreg"):
            package = node.module.removeprefix("jaxreg").lstrip(".")
            for alias in node.names:
                full = f"{package}.{alias.name}".lstrip(".")
                options = full, f"{full}.__init__", package, "__init__"
                yield next(name for name in options if name in FILES)


def layer(module):
    top = module.split(".")[0]
    return LAYERS.index(top) if top in LAYERS else len(LAYERS)


def test_imports_point_down():
    upward = [(a, b) for a in FILES for b in imports(a) if layer(b) > layer(a)]
    assert not upward


def test_there_are_no_cycles():
    order = graphlib.TopologicalSorter({module: set(imports(module)) for module in FILES})
    assert set(order.static_order()) == set(FILES)


def users_of(pattern):
    return {module for module, path in FILES.items() if re.search(pattern, path.read_text("utf-8"))}


def test_one_file_reaches_jaxs_internals():
    assert users_of(r"jax\.(core|extend|interpreters|_src)\b") == {"_jax"}


def test_the_engines_do_not_ask_what_is_traced():
    asking = users_of(r"\bTracer\b|is_traced|is_tracing")
    assert {module for module in asking if layer(module) < LAYERS.index("_frontend")} == {
        "_jax",
        "_numerics.captured",
        "_numerics.loops",
        "_numerics.programs",
        "_optim.interrupts",
    }
