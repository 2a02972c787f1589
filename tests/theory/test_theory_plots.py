import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from nnsight_casebook import CasebookError, theory

RESULTS = {
    "packing": lambda: theory.packing(1000, 100, 0.05),
    "certain overflow": lambda: theory.packing(1000, 100, 1),
    "two features": lambda: theory.interference_at_angle(60),
    "parallel features": lambda: theory.interference_at_angle(0),
    "silent features": lambda: theory.interference_at_angle(60, [0, 0]),
    "three features": lambda: theory.interference(np.tri(3), [1, 0, 2]),
    "geometry": lambda: theory.geometry(np.tri(5), 0.1),
    "pattern": lambda: theory.classify_pattern(np.eye(3), ["$\\oops{$", "\n", "a very long token indeed"]),
}


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("name", RESULTS)
def test_nothing_is_clipped(name):
    figure = RESULTS[name]().plot().figure
    figure.draw_without_rendering()
    drawn, page = figure.get_tightbbox(), figure.bbox_inches
    plt.close(figure)
    assert page.contains(*drawn.min)
    assert page.contains(*drawn.max)


@pytest.mark.parametrize("p_active", [0.05, np.full(1000, 0.05)], ids=["shared", "each"])
def test_the_load_is_split_at_the_budget(ax, p_active):
    assert theory.packing(1000, 60, p_active).plot(ax) is ax
    areas = {patch.get_label(): patch.get_data().values.sum() for patch in ax.patches}
    tail = stats.binom.sf(60, 1000, 0.05)
    assert areas == pytest.approx({"fits": 1 - tail, "overflows": tail}, rel=1e-4)


def test_the_projection_of_the_sum_overshoots_the_first_feature(ax):
    theory.interference([[0, 0, 2], [0, 3**0.5, 1]], [1, 1]).plot(ax)
    tips = sorted(arrow.xy for arrow in ax.texts)
    np.testing.assert_allclose(tips, [(0.5, 3**0.5 / 2), (1, 0), (1.5, 3**0.5 / 2)])
    (readout,) = (line for line in ax.lines if line.get_label() == "read-out 1.5")
    np.testing.assert_allclose(readout.get_xydata(), [[1.5, 0]])


def test_the_grid_has_queries_down_and_keys_across(ax):
    pattern = np.eye(4)[[0, 0, 1, 2]]
    theory.classify_pattern(pattern, list("ABAB")).plot(ax)
    np.testing.assert_array_equal(ax.images[0].get_array(), pattern)
    assert ax.yaxis_inverted()
    assert [label.get_text() for label in ax.get_xticklabels()] == list("ABAB")
    assert "induction" in ax.get_title()


@pytest.mark.parametrize(
    "result",
    [
        lambda: theory.packing(10, [2, 3], 0.1),
        lambda: theory.interference_at_angle([30, 60]),
        lambda: theory.geometry(np.eye(3), 0.1, neighbours=False),
    ],
)
def test_what_cannot_be_drawn_is_refused(result):
    with pytest.raises(CasebookError, match="plot shows"):
        result().plot()
