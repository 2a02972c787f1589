import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from nnsight_casebook import theory

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
NAN, INF = np.nan, np.inf


def paired(trials, n, seed=0):
    """Correlated normal pairs whose ratio of means is 0.4."""
    rng = np.random.default_rng(seed)
    gap = rng.normal(3, 0.8, (trials, n))
    return 1.2 + 0.7 * (gap - 3) + rng.normal(0, 0.5, (trials, n)), gap


@pytest.mark.parametrize("confidence", [0.8, 0.95])
def test_fieller_bounds_are_where_a_t_test_starts_to_reject(confidence):
    (top,), (bottom,) = paired(1, 6)

    def margin(ratio):
        return stats.ttest_1samp(top - ratio * bottom, 0).pvalue - (1 - confidence)

    value = top.mean() / bottom.mean()
    expected = value, optimize.brentq(margin, -50, value), optimize.brentq(margin, value, 50)
    assert theory.ratio_interval(top, bottom, confidence) == pytest.approx(expected)


@pytest.mark.parametrize("n", [3, 8, 30])
def test_fieller_covers_the_true_ratio(n):
    _, low, high = theory.ratio_interval(*paired(20_000, n))
    # Reporting the whole line where Fieller's set has a hole adds a little coverage at small n.
    assert 0.945 < np.mean((low <= 0.4) & (high >= 0.4)) < (0.965 if n == 3 else 0.955)


def test_the_interval_is_unbounded_just_where_the_gap_is_in_doubt():
    top, bottom = paired(500, 3)
    _, low, high = theory.ratio_interval(top, bottom)
    in_doubt = stats.ttest_1samp(bottom, 0, axis=-1).pvalue > 0.05
    assert 0 < in_doubt.sum() < 500
    np.testing.assert_array_equal((low == -INF) & (high == INF), in_doubt)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.floats(-1e3, 1e3), st.lists(st.floats(2, 2.2), min_size=2, max_size=9), st.integers(-30, 30))
def test_proportional_samples_collapse_the_interval(k, gaps, exponent):
    gaps = np.array(gaps) * 10.0**exponent
    assert theory.ratio_interval(k * gaps, gaps) == pytest.approx((k, k, k), rel=1e-9, abs=1e-12)


@pytest.mark.parametrize(
    ("top", "bottom", "expected"),
    [
        ([1], [2], (0.5, NAN, NAN)),
        ([0], [2], (0, NAN, NAN)),
        ([0, 0, 5], [0.1, 9, NAN], (0, 0, 0)),
        ([], [], (NAN,) * 3),
        ([1, NAN], [NAN, 2], (NAN,) * 3),
        ([1, 2], [-1, -1.1], (NAN,) * 3),
        ([0, 0], [1, -1], (NAN,) * 3),
    ],
)
def test_ratio_edges(top, bottom, expected):
    np.testing.assert_array_equal(theory.ratio_interval(top, bottom), expected)


def test_missing_pairs_leave_both_sides_row_by_row():
    top, (bottom, *_) = paired(3, 8)
    top[1, 2] = bottom[5] = NAN
    found = np.array(theory.ratio_interval(top, bottom))
    for row, gone in enumerate([[5], [2, 5], [5]]):
        assert found[:, row] == pytest.approx(
            theory.ratio_interval(np.delete(top[row], gone), np.delete(bottom, gone))
        )


def test_mean_interval_matches_scipy_and_skips_missing_samples():
    samples = np.array([[1, 4, 2, 8], [3, NAN, 5, 6], [NAN, 7, NAN, NAN], [NAN] * 4])
    found = np.transpose(theory.mean_interval(samples, confidence=0.9))
    for row, kept in enumerate([[1, 4, 2, 8], [3, 5, 6]]):
        assert found[row] == pytest.approx(
            [np.mean(kept), *stats.ttest_1samp(kept, 0).confidence_interval(0.9)]
        )
    np.testing.assert_array_equal(found[2:], [[7, NAN, NAN], [NAN] * 3])
