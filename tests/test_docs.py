"""The manual's examples print what it says that they do."""

import doctest
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if ">>>" in page.read_text("utf-8")], ids=lambda page: page.name
)
def test_a_pages_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # for the pictures
    plt.switch_backend("agg")
    settings = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    before = {name: getattr(jax.config, name) for name in settings}
    # A reader has JAX's default promotion, which Optax needs.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        results = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    for name, value in before.items():  # which a recipe changes
        jax.config.update(name, value)
    plt.close("all")
    assert results.attempted
    assert not results.failed
