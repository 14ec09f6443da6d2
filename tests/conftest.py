import jax
import numpy as np
import pytest
from hypothesis import settings

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

# Seeded, and with no deadline, since a first example compiles.
settings.register_profile("jaxreg", derandomize=True, deadline=None, database=None, max_examples=20)
settings.load_profile("jaxreg")


@pytest.fixture(scope="session", autouse=True)
def _shared_compilations(tmp_path_factory, worker_id):
    """Parallel workers reuse each other's programs, for this run only."""
    if worker_id != "master" and not jax.config.jax_compilation_cache_dir:
        folder = tmp_path_factory.getbasetemp().parent / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def compilations():
    """A list that gains an entry whenever a program is compiled or loaded."""
    events = []

    def listen(event, _, **details):
        events.extend([details] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
