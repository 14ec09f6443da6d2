import gc
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxreg import fit_linear, fit_linear_stream


@pytest.fixture
def data(rng):
    X = rng.normal(size=(200, 3))
    return X, 1 + X @ [2, -3, 0.5] + rng.normal(size=200), rng.uniform(0.5, 2, 200)


def chunks(arrays, cuts=(0, 1, 3, 3, 90, 200)):
    return zip(*(np.split(a, cuts) for a in arrays), strict=True)


def assert_same(fit, whole, rtol=1e-10):
    for member in ("theta", "stderr", "df_resid", "r2", "log_likelihood"):
        assert_allclose(*(getattr(f.summary(), member) for f in (fit, whole)), rtol, err_msg=member)


@pytest.mark.parametrize("cuts", [(), (0, 1, 3, 3, 90, 200), range(1, 200)])
@pytest.mark.parametrize("options", [{}, {"intercept": False, "ridge": 7.0}])
def test_any_chunks_give_the_whole_fit(data, cuts, options):
    whole = fit_linear(*data[:2], weights=data[2], **options)
    assert_same(fit_linear_stream(chunks(data, cuts), **options), whole)


def test_ill_conditioned_data_far_from_zero(data):
    X = data[0] @ [[1, 1, 1], [0, 1e-5, 0], [0, 0, 1e-3]] + 1e6
    # A QR loses the digits of the condition number, 1e5; products would lose twice as many.
    assert_same(fit_linear_stream(chunks((X, data[1]))), fit_linear(X, data[1]), 1e-9)


def test_chunks_without_usable_rows(data):
    X, y, w = data
    w[:3], X[:1], y[3:90, ...] = 0, 1e300, np.nan
    fit = fit_linear_stream([([], []), *chunks(data), ([], [])], missing="drop")
    assert_same(fit, fit_linear(X[90:], y[90:], weights=w[90:]))


@pytest.mark.slow
def test_series_with_their_own_gaps(data):
    X, y, w = data
    Y = np.c_[y, y * w]
    Y[10:40, 1] = np.nan
    assert_same(fit_linear_stream(chunks((X, Y)), missing="drop"), fit_linear(X, Y, missing="drop"))


def test_frames_with_dates_are_matched_by_name(data):
    X, y, _ = data
    frame = pd.DataFrame({"day": pd.date_range("2020", periods=200), "a": X[:, 0], "b": X[:, 1]})
    fit = fit_linear_stream([(frame[90:], y[90:]), (frame[["b", "day", "a"]][:90], y[:90])])
    assert_same(fit, fit_linear(frame, y))
    assert_allclose(fit.predict(frame), fit_linear(frame, y).predict(frame))


def test_a_generator_may_reuse_its_buffer(rng):
    X = rng.normal(size=(40, 256, 3)) @ [[1, 1, 1], [0, 1e-2, 0], [0, 0, 1]]
    y = X.sum(axis=2) + rng.normal(size=(40, 256))
    # The device shares aligned memory, and so could see it change.
    memory = np.empty(1024 + 8)
    memory = memory[-memory.ctypes.data % 64 // 8 :]

    def refilled():
        chunk = memory[:768].reshape(256, 3), memory[768:1024]
        for chunk[0][:], chunk[1][:] in zip(X, y, strict=True):
            yield chunk

    assert_same(fit_linear_stream(refilled()), fit_linear_stream(zip(X, y, strict=True)))


def test_memory_does_not_grow(data):
    held = []

    def fresh():
        for index in range(2048):
            if index in (127, 2047):
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
            yield data[0].copy(), data[1].copy()

    fit_linear_stream([data[:2]] * 2)
    tracemalloc.start()
    fit_linear_stream(fresh())
    tracemalloc.stop()
    # Bytes for each chunk of 6,400. JAX itself holds on to a bounded 100 kB or so.
    assert (held[1] - held[0]) / (2047 - 127) < 200


@pytest.mark.parametrize(
    ("chunk", "cause"),
    [
        (([[1, 2, np.nan]], [1]), "missing"),
        (([[1, 2, 3]], [np.inf]), "infinite"),
        (([[1, 2, 3]], [1], [-1]), "negative"),
        (([[1, 2]], [1]), "same columns"),
        (([[1, 2, 3]], [1, 2]), "1 rows"),
        (np.ones(3), "tuple"),
    ],
)
def test_a_bad_chunk_is_named(data, chunk, cause):
    with pytest.raises((TypeError, ValueError), match=f"chunk 2.*{cause}"):
        fit_linear_stream([data, data, chunk])


def test_no_rows():
    with pytest.raises(ValueError, match="no rows"):
        fit_linear_stream([([], [])])


@pytest.mark.parametrize("progress", [None, False, True])
def test_progress_off_a_terminal(data, capsys, progress):
    fit_linear_stream([data, data], progress=progress)
    assert ("chunks" in capsys.readouterr().err) == bool(progress)
