import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import dates
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import plot, reference


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture
def data(rng):
    x = rng.uniform(0, 4, 60)
    return x, 1 + 2 * x + np.sin(3 * x) + rng.normal(0, 0.2, 60)


def line(ax, label):
    """(m, 2): the points of the line with that label."""
    (found,) = (each for each in ax.lines if each.get_label() == label)
    return found.get_xydata()


def render(ax):
    ax.figure.savefig(io.BytesIO(), format="raw", dpi=30)


@pytest.mark.parametrize("kind", ["confidence", "prediction"])
def test_curve_draws_the_data_the_fit_and_its_band(ax, data, kind):
    x, y = data
    fit = jaxreg.fit_linear(x, y)
    assert plot.curve(fit, x, y, level=0.9, kind=kind, ax=ax) is ax
    assert_allclose(ax.lines[0].get_xydata(), np.column_stack(data))
    grid, values = line(ax, "fit").T
    assert_allclose(grid[[0, -1]], [x.min(), x.max()])
    assert_allclose(values, fit.predict(grid))
    outline = ax.collections[0].get_paths()[0].vertices
    assert_allclose(np.unique(outline[:, 1]), np.unique(fit.interval(grid, 0.9, kind)))


def test_without_axes_a_figure_is_made(data):
    plt.switch_backend("agg")
    ax = plot.curve(jaxreg.fit_linear(*data), *data, level=None)
    assert ax.figure is plt.gcf()
    assert not ax.collections
    plt.close(ax.figure)


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        np.ndarray.tolist,
        lambda days: days[:, None],
        lambda days: pd.Series(days).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        lambda days: pl.DataFrame({"day": days}),
    ],
    ids=["array", "list", "column", "time zone", "polars"],
)
def test_dates_with_a_gap_go_on_the_axis(ax, data, form):
    days = np.datetime64("2024-01-01") + np.arange(60, dtype="m8[D]")
    days[5] = np.datetime64("NaT", "D")
    x, y = form(days), data[1]
    plot.curve(jaxreg.fit_linear(x, y, missing="drop"), x, y, level=None, ax=ax)
    render(ax)
    grid, values = line(ax, "fit").T
    known = ~np.isnat(days)
    theta = reference.fit_linear(dates.date2num(days[known]), y[known])
    assert_allclose(grid, np.linspace(*dates.date2num(days[[0, -1]]), len(grid)), rtol=1e-12)
    assert_allclose(values, theta[0] + theta[1] * grid)
    assert "Feb" in [label.get_text() for label in ax.get_xticklabels()]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("draw", [plot.curve, plot.residuals, plot.path])
def test_column_names_label_the_axes_as_plain_text(ax, data, frame, draw):
    names = r"from $\no$ to $2", r"price $\none$"
    table = frame(dict(zip(names, data, strict=True)))
    x, y = table[[names[0]]], table[names[1]]
    solver = jaxreg.GradientDescent() if draw is plot.path else None
    draw(jaxreg.fit_linear(x, y, solver=solver), x, y, ax=ax)
    render(ax)  # as mathtext, these names would raise
    assert any(name in ax.get_xlabel() + ax.get_ylabel() for name in names)


@pytest.mark.parametrize(
    "with_gap",
    [
        lambda y: np.ma.masked_equal(y, y[0]),
        lambda y: pd.Series([pd.NA, *y[1:]], dtype="Float64"),
        lambda y: [None, *y[1:]],
    ],
    ids=["masked", "nullable", "list"],
)
def test_residuals_leave_out_missing_rows(ax, data, with_gap):
    x, y = data
    fit = jaxreg.fit_linear(x, y)
    plot.residuals(fit, x, with_gap(y), ax=ax)
    fitted = fit.predict(x)
    assert_allclose(ax.lines[0].get_xydata(), np.column_stack([fitted, y - fitted])[1:])


def test_a_million_points_are_shaded_and_an_outlier_keeps_its_dot(ax, data, rng):
    x, y = rng.normal(size=(2, 1_000_000))
    x[0], y[0] = 1, 12
    plot.curve(jaxreg.fit_linear(*data), x, y, level=None, ax=ax)
    dots = ax.lines[0].get_xydata()
    assert [1, 12] in dots.tolist()
    assert len(dots) < 10_000
    assert len(dots) + ax.collections[0].get_array().sum() == len(x)


@pytest.mark.parametrize("stderr", [False, True])
def test_surface_contours_follow_a_frame_in_any_column_order(ax, rng, stderr):
    table = pd.DataFrame(rng.uniform(0, [1, 10], (60, 2)), columns=["a", "b"])
    fit = jaxreg.fit_linear(table, 3 * table.a - table.b + rng.normal(size=60))
    plot.surface(fit, table[["b", "a"]], stderr=stderr, ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("b", "a")
    contours = ax.collections[1]
    points = contours.get_paths()[5].vertices[:, ::-1]
    terms = np.column_stack([np.ones(len(points)), points])
    errors = np.sqrt(np.sum(terms @ fit.summary().covariance * terms, axis=1))
    assert len(points) > 10
    # Contours are interpolated within the grid's cells.
    assert_allclose(errors if stderr else terms @ fit.theta, contours.levels[5], atol=1e-3)


def test_history_and_path_draw_every_step(data):
    left, right = Figure().subplots(2)
    fit = jaxreg.fit_linear(*data, solver=jaxreg.GradientDescent())
    plot.history(fit, ax=left)
    plot.path(fit, *data, ax=right)
    assert_allclose(left.lines[0].get_ydata(), fit.history)
    assert_allclose(line(right, "descent"), fit.path)
    assert_allclose(line(right, "minimum"), [fit.theta])
    ring = right.collections[0].get_paths()[6].vertices
    on_ring = [reference.squared_error(theta, *data) for theta in ring]
    assert_allclose(on_ring, on_ring[0], rtol=1e-3)


def test_path_of_a_diverging_descent_stays_near_the_bowl(ax, data):
    solver = jaxreg.GradientDescent(learning_rate=0.5, standardize=False)
    with pytest.warns(jaxreg.FitWarning):
        fit = jaxreg.fit_linear(*data, solver=solver)
    plot.path(fit, *data, ax=ax)
    drawn = line(ax, "descent")
    assert 2 <= len(drawn) < len(fit.path)
    assert_allclose(drawn, fit.path[: len(drawn)])


def test_selection_sorts_the_candidates_and_marks_the_best(ax, data):
    x, y = data
    fit = jaxreg.fit_polynomial(x, x**2 + 0.1 * np.cos(100 * y), jaxreg.Select([3, 1, 2]))
    plot.selection(fit, ax=ax)
    scores = fit.selection.scores
    assert_allclose(line(ax, "score"), np.column_stack([[1, 2, 3], scores[[1, 2, 0]]]))
    assert_allclose(line(ax, "best"), [[fit.selection.best, scores.min()]])
    assert ax.get_xlabel() == "degree"


def test_selection_marks_the_best_bandwidth_on_dates(ax, data):
    days = np.datetime64("1900") + (data[0] * 40_000).astype("m8[D]")
    fit = jaxreg.fit_loess(days, data[1], bandwidth="auto")
    plot.selection(fit, ax=ax)
    assert_allclose(line(ax, "best")[:, 1], [fit.selection.scores.min()])


def test_loess_selection_marks_a_span_that_cannot_be_fitted(data):
    left, right = Figure().subplots(2)
    fit = jaxreg.fit_loess(*data, span=jaxreg.Select([0.02, 0.12, 0.35, 1.0]))
    plot.selection(fit, ax=left)
    assert left.lines[-1].get_xdata().tolist() == [0.02]
    plot.curve(fit, *data, ax=right)
    grid, values = line(right, "fit").T
    assert_allclose(values, reference.loess(*data, grid, span=float(fit.span)))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda fit, x, y: plot.history(fit), "no descent"),
        (lambda fit, x, y: plot.path(fit, x, y), "no descent"),
        (lambda fit, x, y: plot.selection(fit), "Nothing was selected"),
        (lambda fit, x, y: plot.surface(fit, x), "takes 2 column"),
        (lambda fit, x, y: plot.curve(fit, x, np.column_stack([y, y])), "takes 1 column"),
        (lambda fit, x, y: plot.curve(fit, x * np.nan, y), "nothing to draw"),
        (lambda fit, x, y: plot.residuals(fit, x, y[1:]), "60 rows"),
    ],
)
def test_what_cannot_be_drawn_is_explained(data, draw, message):
    with pytest.raises(ValueError, match=message):
        draw(jaxreg.fit_linear(*data), *data)


@pytest.mark.parametrize("fit", [jaxreg.fit_linear, jaxreg.fit_loess])
def test_a_fit_with_an_offset_is_drawn_with_it(fit):
    x, offset = np.arange(30.0), np.tile([0.0, 50.0], 15)
    fitted = fit(x, 2 * x + offset, offset=offset)
    for draw, expected in [(plot.curve, 2 * x), (plot.residuals, 0 * x)]:
        with pytest.raises(ValueError, match="Pass offset="):
            draw(fitted, x, 2 * x + offset)
        ax = draw(fitted, x, 2 * x + offset, offset=offset)
        (dots,) = (line for line in ax.lines if len(line.get_ydata()) == 30)
        assert_allclose(dots.get_ydata(), expected, atol=1e-9)


def test_decomposition_has_a_panel_for_each_part(rng):
    time, y = np.arange("2020-01", "2025-01", dtype="datetime64[M]"), rng.normal(size=60)
    y[30] = 50
    fit = jaxreg.fit_stl(y, [12, 5], outer_iters=2)
    top, _, second, bottom = plot.decomposition(fit, time, ax=Figure().subplots(4))
    assert_allclose(line(top, "data"), np.c_[dates.date2num(time), y])
    assert_allclose(line(top, "trend")[:, 1], fit.trend)
    assert line(top, "rejected")[:, 1].max() == pytest.approx(50)
    assert_allclose(second.lines[0].get_ydata(), fit.seasonal[:, 1])
    assert_allclose(bottom.lines[0].get_ydata(), fit.remainder)
    render(top)
    with pytest.raises(ValueError, match="one series"):
        plot.decomposition(jaxreg.fit_stl(np.c_[y, y], 12))


def test_a_fit_with_covariates_is_drawn_at_given_ones(ax, data):
    x, y = data
    fit = jaxreg.fit_loess(x, y, covariates=np.cos(9 * x), degree=1)
    grid, values = line(plot.curve(fit, x, y, covariates=0, ax=ax), "fit").T
    assert_allclose(values, fit.coefficients(grid)[:, 0])
    drawn = plot.residuals(fit, x, y, covariates=np.cos(9 * x), ax=Figure().subplots())
    assert_allclose(drawn.lines[0].get_ydata(), y - fit.predict())


def test_curves_follow_the_colour_cycle_and_take_labels(ax, data):
    x, y = data
    fit = jaxreg.fit_linear(x, y)
    ax.set_prop_cycle(color=["red", "green", "blue"])
    for label, color in ("a", None), ("$b^$", "black"), ("c", None):
        plot.curve(fit, x, y, label=label, color=color, ax=ax)
    handles, labels = ax.get_legend_handles_labels()
    assert [each.get_color() for each in handles] == ["red", "black", "green"]
    assert labels[::2] == ["a", "c"]
    ax.legend()
    render(ax)


def test_curve_draws_a_slope_with_its_band(ax, data):
    fit = jaxreg.fit_loess(*data, span=0.4)
    grid, values = line(plot.curve(fit, *data, order=1, ax=ax), "fit").T
    assert_allclose(values, fit.derivative(grid))
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx(fit.interval(grid, order=1)[1].max())


def test_quantiles_are_a_fan(ax, data):
    fit = jaxreg.fit_linear(*data, loss=jaxreg.losses.Quantile([0.9, 0.5, 0.1, 0.25, 0.75]))
    grid, values = line(plot.curve(fit, *data, ax=ax), "quantiles 0.1, 0.25, 0.5, 0.75, 0.9").T
    assert_allclose(values, fit.predict(grid)[:, 1])
    outer, inner = (each.get_paths()[0].vertices[:, 1].max() for each in ax.collections)
    assert_allclose([outer, inner], fit.predict(grid[-1])[[0, 4]])


def test_a_surface_is_blank_away_from_its_data(ax, rng):
    along = rng.uniform(0, 1, 200)
    x = np.c_[along, along + rng.normal(0, 0.02, 200)]
    y = 100 * (x[:, 1] - x[:, 0])
    plot.surface(jaxreg.fit_linear(x, y), x, ax=ax)
    assert_allclose(line(ax, "data"), x)
    assert np.abs(ax.collections[0].levels).max() < 25


def test_window_shows_the_weights_and_the_local_line(ax, data):
    x, y = data
    plot.window(jaxreg.fit_loess(x, y, bandwidth=1, kernel="triangular", degree=1), x, y, 2, ax=ax)
    weights = np.maximum(1 - np.abs(x - 2), 0)
    sizes = ax.collections[0].get_sizes()
    assert_allclose(sizes / sizes.max(), weights[weights > 0.001] / weights.max())
    grid, values = line(ax, "local polynomial").T
    assert_allclose(values, np.polyval(np.polyfit(x, y, 1, w=weights**0.5), grid))


def test_a_formulas_diagnostics_and_curve(ax, data):
    frame = pd.DataFrame({"x": data[0], "y": data[1] + 9 * (np.arange(60) == 17)})
    fit = jaxreg.fit_formula("y ~ np.sin(x)", frame)
    panels, found = plot.diagnostics(fit, frame, ax=Figure().subplots(2, 2)), fit.influence(frame)
    assert_allclose(panels[0].lines[0].get_xydata(), np.c_[fit.predict(frame), found.residuals])
    assert_allclose(panels[3].lines[0].get_xydata(), np.c_[found.leverage, found.standardized])
    assert all(panel.texts[-1].get_text() == "17" for panel in panels)
    render(panels[0])
    grid, values = line(plot.curve(fit, frame.x, frame.y, ax=ax), "fit").T
    assert_allclose(values, fit.predict({"x": grid}))
    logs = jaxreg.fit_formula("np.log(y + 9) ~ x", frame)
    for given in (frame.x, frame.y), (frame,):
        drawn = plot.curve(logs, *given, ax=Figure().subplots())
        assert_allclose(drawn.lines[0].get_ydata(), np.log(frame.y + 9))
