"""Interference, and the geometry of a dictionary."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.overrides import TorchFunctionMode

from nnsight_casebook import theory

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
quick = settings(derandomize=True, max_examples=25, deadline=None, database=None)


def cosines_with_others(directions):
    unit = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    return unit @ unit.T - np.eye(len(unit))


def test_interference_matches_the_gram_matrix_in_batches():
    rng = np.random.default_rng(0)
    directions, activations = rng.normal(size=(2, 5, 3)), rng.normal(size=(4, 1, 5))
    found = theory.interference(directions, activations)
    for batch, dictionary in itertools.product(range(4), range(2)):
        expected = cosines_with_others(directions[dictionary]) @ activations[batch, 0]
        np.testing.assert_allclose(found.interference[batch, dictionary], expected)
        np.testing.assert_allclose(found.readout[batch, dictionary], activations[batch, 0] + expected)


@quick
@given(st.floats(-720, 720), st.floats(-5, 5), st.floats(-5, 5))
def test_each_of_two_features_leaks_by_the_cosine(degrees, first, second):
    expected = np.cos(np.radians(degrees)) * np.array([second, first])
    found = theory.interference_at_angle(degrees, [first, second])
    assert found.interference == pytest.approx(expected, abs=1e-9)


@quick
@given(st.integers(2, 12), st.integers(2, 6), st.integers(0, 99))
def test_rotating_and_stretching_change_nothing_and_the_bounds_hold(features, dims, seed):
    rng = np.random.default_rng(seed)
    directions = rng.normal(size=(features, dims))
    moved = directions @ stats.ortho_group.rvs(dims, random_state=rng) * rng.uniform(0.1, 9, (features, 1))
    before, after = theory.geometry(directions, 0.2), theory.geometry(moved, 0.2)
    np.testing.assert_allclose(after.interference, before.interference)
    np.testing.assert_allclose(
        theory.interference(moved, 1).readout, theory.interference(directions, 1).readout
    )
    assert before.welch_bound <= before.coherence == pytest.approx(after.coherence)
    assert before.dimension_share.sum() <= dims + 1e-9


@pytest.mark.parametrize("shared", [True, False])
def test_geometry_matches_the_gram_matrix_across_tiles(shared):
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(2200, 12)) + 0.3
    rates = np.full(2200, 0.1) if shared else rng.random(2200)
    found = theory.geometry(directions, 0.1 if shared else rates)
    cosines = cosines_with_others(directions)
    np.testing.assert_allclose(found.bias, cosines @ rates)
    np.testing.assert_allclose(1 / found.snr, cosines**2 @ (rates * (1 - rates)) + (cosines @ rates) ** 2)
    np.testing.assert_allclose(1 / found.dimension_share, 1 + np.sum(cosines**2, axis=1))
    np.testing.assert_array_equal(found.nearest, abs(cosines).argmax(axis=1))
    np.testing.assert_allclose(found.nearest_cosine, cosines[np.arange(2200), found.nearest])
    assert found.coherence == pytest.approx(abs(cosines).max())


def test_expected_interference_agrees_with_simulation():
    rng = np.random.default_rng(0)
    directions, rates = rng.normal(size=(20, 6)), rng.uniform(0.1, 0.6, 20)
    leaks = theory.interference(directions, rng.random((60_000, 20)) < rates).interference
    found = theory.geometry(directions, rates)
    np.testing.assert_allclose(found.interference, np.sqrt(np.mean(leaks**2, axis=0)), rtol=0.02)
    np.testing.assert_allclose(found.bias, leaks.mean(axis=0), atol=0.02)


def test_random_coherence_is_the_simulated_median():
    draws = np.random.default_rng(0).normal(size=(400, 60, 24))
    median = np.median([abs(cosines_with_others(draw)).max() for draw in draws])
    assert theory.geometry(draws[0], 0.1).random_coherence == pytest.approx(median, rel=0.01)


def test_a_simplex_meets_the_welch_bound():
    found = theory.geometry([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]], 0.1)
    assert (found.coherence, found.welch_bound) == pytest.approx((1 / 3, 1 / 3))
    assert found.dimension_share == pytest.approx([3 / 4] * 4)


def test_orthogonal_features_are_undisturbed_and_not_their_own_neighbours():
    found = theory.geometry(np.eye(3), 0.5)
    assert (found.coherence, found.welch_bound, found.snr.tolist()) == (0, 0, [np.inf] * 3)
    assert np.all(found.nearest != np.arange(3))


def test_a_single_feature():
    assert theory.interference([[0, 2]], [3]).readout.tolist() == [3]
    found = theory.geometry([[0, 2]], 1)
    assert (found.nearest, found.interference.tolist(), found.dimension_share.tolist()) == (None, [0], [1])
    assert "Coherence not measured" in str(found)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_weights_are_measured_in_float32_and_left_alone(dtype):
    weight = torch.nn.Parameter(torch.randn(16, 50, generator=torch.Generator().manual_seed(0)).to(dtype))
    before = weight.detach().clone()
    expected = np.sum(cosines_with_others(before.T.double().numpy()) ** 2, axis=1)
    np.testing.assert_allclose(theory.geometry(weight.T, 0.1).overlap, expected, rtol=1e-5)
    assert torch.equal(weight, before)


def test_no_tensor_comes_near_features_by_features():
    sizes = []

    class RecordSizes(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    directions = np.random.default_rng(0).normal(size=(5000, 4))
    with RecordSizes():
        theory.geometry(directions, 0.1, neighbours=False)
    assert max(sizes) == directions.size
    with RecordSizes():
        theory.geometry(directions, 0.1)
    assert max(sizes) < 5000**2 / 20
