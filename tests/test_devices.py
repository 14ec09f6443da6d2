"""Meshes, several processes, and the programs that a GPU would run."""

import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from numpy.testing import assert_allclose

from jaxreg import (
    GradientDescent,
    fit_linear,
    fit_loess,
    fit_polynomial,
    fit_stl,
    losses,
    reference,
)
from jaxreg._numerics import tiles

slow = pytest.mark.slow
RNG = np.random.default_rng(0)
X = RNG.normal(size=(404, 3)).astype(np.float32)
Y = (X @ [1, 2, 3] + RNG.normal(size=404)).astype(np.float32)


@pytest.fixture(params=[AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def put(request):
    mesh = jax.make_mesh((4,), ("d",), (request.param,), devices=jax.devices("cpu"))
    return lambda values, *spec: jax.device_put(values, jax.NamedSharding(mesh, P(*spec)))


@pytest.mark.parametrize("solver", [None, pytest.param(GradientDescent(), marks=slow)])
def test_sharded_rows_are_reduced_where_they_lie(put, solver):
    x, y = put(X, "d"), put(Y, "d")
    compiled = jax.jit(lambda x, y: fit_linear(x, y, solver=solver).theta).lower(x, y).compile()
    assert_allclose(compiled(x, y), reference.fit_linear(X, Y), atol=1e-4)
    crossings = re.findall(
        r"= (.*) (?:all-\w+|collective-permute)(?:-start)?\(", compiled.as_text()
    )
    assert crossings
    assert max(int(size) for shapes in crossings for size in re.findall(r"[\[,](\d+)", shapes)) <= 5


@slow
def test_a_sharded_fit_has_all_its_methods(put):
    x, y = put(X, "d"), put(Y, "d")
    fit, plain = fit_linear(x, y, cov="HC1"), fit_linear(X, Y, cov="HC1")
    assert_allclose(fit.summary().stderr, plain.summary().stderr, rtol=1e-4)
    assert_allclose(fit.interval(x), plain.interval(X), atol=1e-4)
    assert fit.predict(x).sharding.spec[0] == "d"
    batches = fit_linear(x, y, solver=GradientDescent(batch_size=8))
    assert_allclose(batches.theta, plain.theta, atol=1e-4)
    cubic = fit_polynomial(put(X[:, 0], "d"), y, 3)
    assert_allclose(cubic.theta, fit_polynomial(X[:, 0], Y, 3).theta, atol=1e-4)
    gradient = jax.jit(jax.grad(lambda y: fit_linear(x, y).intercept))(y)
    assert_allclose(gradient, np.linalg.pinv(np.c_[np.ones(404), X])[0], atol=1e-6)


def test_sharded_queries_give_sharded_values(put):
    found = fit_loess(X[:, 0], Y, degree=1).predict(put(X[:40, 1], "d"))
    assert found.sharding.spec[0] == "d"
    assert_allclose(found, reference.loess(X[:, 0], Y, X[:40, 1], degree=1), atol=1e-4)


@slow
@pytest.mark.parametrize("spec", [(None, "d"), (None, None, "d")])
def test_sharded_series_give_sharded_values(put, spec):
    cube = RNG.normal(size=(404, 4, 4)).astype(np.float32)
    expected = fit_loess(X[:, 0], cube, degree=1, robust_iters=1).predict()

    def smooth(y):
        return fit_loess(X[:, 0], y, degree=1, robust_iters=1).predict()

    for found in (smooth(put(cube, *spec)), jax.jit(smooth)(put(cube, *spec))):
        assert found.addressable_shards[0].data.size == cube.size // 4
        assert_allclose(found, expected, atol=1e-4)


@slow
def test_loess_takes_sharded_rows_too(put):
    fit, plain = (
        fit_loess(put(X[:, 0], "d"), put(Y, "d"), degree=1),
        fit_loess(X[:, 0], Y, degree=1),
    )
    assert_allclose(fit.interval(), plain.interval(), atol=1e-4)


PROCESS = """
import sys
import jax, numpy as np
address, index = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(
    address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
import jaxreg
X = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
y = X @ np.float32([1, 2, 3]) + np.sin(np.arange(200, dtype=np.float32))
rows = jax.NamedSharding(jax.make_mesh((2,), ("d",)), jax.P("d"))
own = (jax.make_array_from_process_local_data(rows, np.split(a, 2)[index]) for a in (X, y))
theta = np.asarray(jaxreg.fit_linear(*own).theta)
print("error", np.abs(theta - jaxreg.reference.fit_linear(X, y)).max())
"""


def test_two_processes_fit_their_rows_together():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-c", PROCESS, address]
    workers = [
        subprocess.Popen([*command, str(k)], stdout=subprocess.PIPE, text=True) for k in (0, 1)
    ]
    try:
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert all(float(output.split("error")[1].split()[0]) < 1e-5 for output in outputs)


def linear_methods(x, y):
    fit = fit_linear(x, y, ridge=0.1, cov="HC3", solver=GradientDescent(batch_size=8, max_steps=9))
    return fit.interval(x), fit.summary(), fit_polynomial(x[:, 0], y, "auto").theta


def loess_methods(x, y):
    fit = fit_loess(x[:, 0], y, span="auto", robust_iters=1)
    return fit.interval(), fit.derivative(x[:, 1]), fit.local(0.0).theta


def other_losses(x, y):
    each = "logistic", "bisquare", losses.Quantile(0.9)
    return [
        fit(x[:, 0], y, loss=loss).interval(x[:9, 0])
        for loss in each
        for fit in (fit_linear, fit_loess)
    ]


ENTRY_POINTS = {
    "other losses": other_losses,
    "linear": lambda x, y: fit_linear(x, y).predict(x),
    "loess": lambda x, y: fit_loess(x[:, 0], y).predict(),
    "surface": lambda x, y: fit_loess(x, y, span=0.1).predict(),
    "map": lambda x, y: fit_loess(
        x[:, :2], y, covariates=x[:, 2], metric="great_circle", span=0.001
    ).coefficients(),
    "stl": lambda x, y: fit_stl(y, 24, robust=True),
    "linear methods": linear_methods,
    "loess methods": loess_methods,
    "gradient": jax.grad(
        lambda x, y: (
            fit_loess(x[:, 0], y, bandwidth=1.0).predict().sum() + fit_linear(x, y).intercept
        )
    ),
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_cuda_programs_pin_their_precision_and_stay_on_the_device(name, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert tiles.sizes().values > 2**20
    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((1_000_003, 3), (1_000_003,)))
    text = jax.jit(ENTRY_POINTS[name]).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert "callback" not in text


def test_large_results_stay_on_the_datas_device(rng):
    device = jax.devices("cpu")[2]
    x = jax.device_put(rng.uniform(size=9000).astype(np.float32), device)
    found = fit_loess(x, 2 * x, span=0.3).predict()
    assert found.devices() == {device}
    assert_allclose(found, 2 * x, atol=1e-5)
