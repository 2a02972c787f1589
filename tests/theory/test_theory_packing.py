import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnsight_casebook import theory

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
quick = settings(derandomize=True, max_examples=40, deadline=None, database=None)
rates = st.floats(0.001, 1)
risks = st.floats(-12, -0.5).map(lambda exponent: 10**exponent)


def overflow(features, dims, p_active):
    return theory.packing(features, dims, p_active).overflow_probability


@pytest.mark.parametrize("dims", [10, 100, 400])
@pytest.mark.parametrize("p_active", [0.05, np.full(1000, 0.05)], ids=["shared", "each"])
def test_far_tails_match_integer_arithmetic(dims, p_active):
    ways = sum(math.comb(1000, load) * 19 ** (1000 - load) for load in range(dims + 1, 1001))
    assert overflow(1000, dims, p_active) == pytest.approx(float(Fraction(ways, 20**1000)), rel=1e-9, abs=0)


@quick
@given(st.lists(st.sampled_from([0.0, 1.0]) | rates, min_size=1, max_size=7), st.integers(1, 8))
def test_unequal_rates_match_a_count_of_every_outcome(p_active, dims):
    expected = sum(
        math.prod(p if on else 1 - p for p, on in zip(p_active, outcome, strict=True))
        for outcome in itertools.product([0, 1], repeat=len(p_active))
        if sum(outcome) > dims
    )
    assert overflow(len(p_active), dims, p_active) == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize("p_active", [0.2, np.linspace(0, 0.4, 60)], ids=["shared", "each"])
def test_simulation_agrees(p_active):
    loads = (np.random.default_rng(0).random((50_000, 60)) < p_active).sum(axis=1)
    fit = theory.packing(60, 15, p_active)
    assert (fit.mean, fit.std) == pytest.approx((loads.mean(), loads.std()), rel=0.01)
    assert fit.overflow_probability == pytest.approx(np.mean(loads > 15), abs=0.005)


@quick
@given(st.integers(1, 5000), rates, risks)
def test_dims_needed_is_the_least(features, p_active, risk):
    dims = theory.dims_needed(features, p_active, risk)
    assert overflow(features, dims, p_active) <= risk
    assert dims == 1 or overflow(features, dims - 1, p_active) > risk


@quick
@given(st.integers(1, 5000), rates, risks)
def test_features_that_fit_is_the_most(dims, p_active, risk):
    features = theory.features_that_fit(dims, p_active, risk)
    assert overflow(features, dims, p_active) <= risk < overflow(features + 1, dims, p_active)


def test_inverses_with_a_rate_for_each_feature():
    p_active = np.linspace(0.5, 0.01, 80)
    dims = theory.dims_needed(80, p_active, 1e-3)
    assert overflow(80, dims, p_active) <= 1e-3 < overflow(80, dims - 1, p_active)
    some, every = theory.features_that_fit([20, dims], p_active, 1e-3)
    assert overflow(some, 20, p_active[:some]) <= 1e-3 < overflow(some + 1, 20, p_active[: some + 1])
    assert every == 80


@pytest.mark.parametrize(
    ("arguments", "risk", "z", "verdict"),
    [
        ((1000, 100, 0), 0, np.inf, "comfortable"),
        ((1000, 100, 1), 1, -np.inf, "infeasible"),
        ((100, 100, 1), 0, np.inf, "comfortable"),
        ((1, 1, 0.5), 0, 1, "comfortable"),
    ],
)
def test_certain_outcomes(arguments, risk, z, verdict):
    fit = theory.packing(*arguments)
    assert (fit.overflow_probability, fit.z, fit.verdict) == (risk, z, verdict)


def test_inverses_at_the_endpoints():
    assert theory.dims_needed(1000, [[0], [1]]).tolist() == [1, 1000]
    assert theory.features_that_fit(100, [[0], [1]]).tolist() == [np.inf, 100]


def test_verdicts_follow_the_headroom_and_the_thresholds():
    verdicts = theory.packing(1000, [49, 50, 63, 67, 75], 0.05).verdict
    assert verdicts.tolist() == ["infeasible", "fragile", "fragile", "marginal", "comfortable"]
    assert theory.packing(1000, 75, 0.05, comfortable=5).verdict == "marginal"
    assert theory.packing(1000, 67, 0.05, fragile=2.9).verdict == "fragile"


@pytest.mark.parametrize("columns", [1, 9])
def test_a_grid_equals_its_cells(columns):
    p_active = np.random.default_rng(0).random((3, columns))
    expected = [[overflow(9, dims, row) for row in p_active] for dims in (2, 5)]
    np.testing.assert_allclose(overflow(9, [[2], [5]], p_active), expected)
