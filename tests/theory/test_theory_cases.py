"""Every figure of the nine worked cases."""

import numpy as np
import pytest
from scipy import stats

from nnsight_casebook import theory


def test_a_one_head_restores_the_behaviour():
    recovery = theory.recovery_fraction(0.80, 0.10, 0.74)
    assert recovery == pytest.approx(0.64 / 0.70)
    assert round(recovery, 3) == 0.914
    assert theory.recovery_verdict(recovery) == "mediates"
    assert theory.recovery_fraction(0.80, 0.10, 0.80) == 1


def test_b_nothing_moves():
    recovery = theory.recovery_fraction(0.80, 0.10, 0.10)
    assert recovery == 0
    assert theory.recovery_verdict(recovery) == "null"


def test_c_needed_without_carrying():
    found = theory.ablation_diagnosis(clean=0.80, corrupt=0.10, patched=0.15, ablated=0.30)
    assert found.effect == pytest.approx(0.50)
    assert round(found.recovery, 3) == 0.071
    assert found.verdict == "needed"
    assert "generic work" in str(found)


def test_d_a_thousand_features_fit():
    fit = theory.packing(features=1000, dims=100, p_active=0.05)
    assert (fit.mean, fit.headroom, fit.variance) == (50, 50, 47.5)
    assert (round(fit.std, 2), round(fit.z, 2), fit.verdict) == (6.89, 7.25, "comfortable")
    assert f"{fit.overflow_probability:.1e} {stats.norm.sf(fit.z):.1e}" == "3.9e-11 2.0e-13"
    assert round(fit.overflow_probability / stats.norm.sf(fit.z), -1) == 190
    assert theory.dims_needed(1000, 0.05, risk=1e-6) == 86
    assert theory.packing(1000, 100, 1).verdict == "infeasible"


@pytest.mark.parametrize(("degrees", "leak"), [(60, 0.5), (90, 0.0), (0, 1.0)])
def test_e_two_features_interfere(degrees, leak):
    found = theory.interference_at_angle(degrees)
    assert found.signal.tolist() == [1, 1]
    assert found.interference == pytest.approx([leak, leak], rel=1e-12, abs=0)
    assert found.readout == pytest.approx([1 + leak, 1 + leak])


def test_f_the_answer_builds_up():
    found = theory.lens_trajectory([-1, 0, 2, 4], layers=[0, 2, 4, 6])
    assert found.probabilities.round(4).tolist() == [0.2689, 0.5, 0.8808, 0.9820]
    assert found.shape == "gradual"


def test_g_previous_token_head_that_the_input_cannot_tell_from_induction():
    found = theory.classify_pattern(np.eye(4)[[0, 0, 1, 2]], list("ABAB"))
    assert (found.label, found.inseparable) == ("previous_token", ("induction",))
    assert found.scores["previous_token"] == found.scores["induction"] == 1
    assert "can't separate it from induction" in str(found)


@pytest.mark.parametrize("second_row", [[1, 0, 0, 0], [0, 1, 0, 0], [0.5, 0.5, 0, 0]])
def test_g_duplicate_token_head_whatever_its_other_queries_do(second_row):
    found = theory.classify_pattern([[1, 0, 0, 0], second_row, [1, 0, 0, 0], [0, 1, 0, 0]], list("ABAB"))
    assert (found.label, found.inseparable) == ("duplicate_token", ())


def test_h_two_heads_are_mildly_redundant():
    found = theory.joint_recovery(clean=0.90, corrupt=0.20, alone=[0.76, 0.34], together=0.88)
    assert found.alone == pytest.approx([0.80, 0.20])
    assert (round(found.together, 3), round(found.interaction, 3)) == (0.971, -0.029)
    assert found.verdict == "redundant"


def test_i_without_the_scale_the_gradient_vanishes():
    found = theory.softmax_scaling(32, d_k=64)
    assert (found.scaled.score, round(found.scaled.weight, 4), found.ratio) == (4, 0.9820, 8)
    assert f"{found.unscaled.rival_weight:.2e} {found.unscaled.gradient:.2e}" == "1.27e-14 1.27e-14"
    assert "weight 1 − 1.27e-14" in str(found)
    assert theory.scale_slip(found.ratio, 64, 768) == "no scale"
