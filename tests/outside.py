"""Values computed by R: the project's own cases, and those in a folder beside the repository."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"
needs_reference = pytest.mark.skipif(
    not REFERENCE.is_dir(), reason="the outside reference values are not beside the repository"
)

_OWN = Path(__file__).parent / "data" / "r_values.json"


def _own(section):
    return json.loads(_OWN.read_text())[section]


def r_cases(prefix):
    """The names of the cases that start with `prefix`, for `pytest.mark.parametrize`."""
    own = [pytest.param(name) for name in _own("cases") if name.startswith(prefix)]
    if not REFERENCE.is_dir():
        # One skipped stand-in keeps the missing cases visible in the test report.
        return [*own, pytest.param(f"{prefix}outside", marks=needs_reference)]
    paths = sorted((REFERENCE / "r").glob(f"{prefix}*.json"))
    return own + [pytest.param(path.stem) for path in paths]


def load_table(name):
    """The outside table `data/<name>.csv`."""
    return pd.read_csv(REFERENCE / "data" / f"{name}.csv")


def load_case(name):
    """A case's JSON, plus float64 arrays under "X", "Y", "W" (weights) and "Q" (queries).

    X is (n,) for one predictor and (n, p) for more, and Q mirrors it. W and Q may be None.
    """
    case = _own("cases").get(name)
    if case is not None:
        table = pd.DataFrame(_own("tables")[case["data"]])
    else:
        case = json.loads((REFERENCE / "r" / f"{name}.json").read_text())
        table = load_table(Path(case["data"]).stem)
    if case["rows"] is not None:
        table = table.iloc[case["rows"]]

    def points(values):
        values = np.array(values, dtype=float, order="C")
        return values[:, 0] if len(case["x"]) == 1 else values

    weights = case["params"].get("weights")
    return case | {
        "X": points(table[case["x"]]),
        "Y": np.array(table[case["y"]], dtype=float),
        "W": None if weights is None else np.array(weights, dtype=float),
        "Q": None if case["query"] is None else points(case["query"]),
    }


def loess_options(case):
    """The keyword arguments of `fit_loess` that match a loess or lowess case."""
    params = case["params"]
    if "f" in params:
        return {"span": params["f"], "degree": 1, "robust_iters": params["iter"]}
    return {
        "span": params["span"],
        "degree": params["degree"],
        "weights": case["W"],
        "robust_iters": params["iterations"] - 1 if params["family"] == "symmetric" else 0,
        "normalize": params["normalize"],
    }


_OWN_MODELS = _OWN.with_name("r_models.json")


def model_cases(prefix):
    """Like `r_cases`, for the losses other than squared error."""
    own = [name for name in json.loads(_OWN_MODELS.read_text()) if name.startswith(prefix)]
    if not REFERENCE.is_dir():
        return [*own, pytest.param(f"{prefix}-outside", marks=needs_reference)]
    paths = sorted((REFERENCE / "models").glob(f"{prefix}-*.json"))
    return own + [pytest.param(path.stem, marks=pytest.mark.slow) for path in paths]


def load_model(name):
    own = json.loads(_OWN_MODELS.read_text())
    return own.get(name) or json.loads((REFERENCE / "models" / f"{name}.json").read_text())
