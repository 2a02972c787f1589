"""What goes in and comes out: refusals, tensors, Python scalars and light imports."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from nnsight_casebook import CasebookError, theory

NAN = np.nan
EYE = np.eye(2)


@pytest.mark.parametrize(
    ("function", "arguments", "options", "named"),
    [
        ("recovery_fraction", (0.1, 0.1, 0.5), {}, "clean - corrupt"),
        ("recovery_fraction", ([0.8, 0.0], 0.1, 0.5), {}, "clean - corrupt"),
        ("recovery_fraction", (0.8, 0.1, NAN), {}, "patched"),
        ("recovery_fraction", ("0.8", 0.1, 0.5), {}, "clean"),
        ("recovery_fraction", (0.8, None, 0.5), {}, "corrupt"),
        ("recovery_fraction", ([1, 1], 0, [1, 1, 1]), {}, "patched"),
        ("ratio_interval", ([1, 2], [1, 2, 3]), {}, "denominator"),
        ("ratio_interval", ([1, 2], [1, 2], 95), {}, "confidence"),
        ("mean_interval", ([[1, 2], [3]],), {}, "samples"),
        ("recovery_verdict", ((0.1, 0.2),), {}, "recovery"),
        ("recovery_verdict", ((0.1, 0.2, 0.0),), {}, "recovery"),
        ("recovery_verdict", (0.1,), {"noise": -1}, "noise"),
        ("recovery_verdict", (0.1,), {"noise": NAN}, "noise"),
        ("recovery_verdict", (0.1,), {"null": 0}, "null"),
        ("recovery_verdict", (0.1,), {"mediates": 0.01}, "mediates"),
        ("ablation_verdict", (0.1, 0.1), {"matters": -0.1}, "matters"),
        ("ablation_verdict", ([0, 0], [0, 0, 0]), {}, "share"),
        ("interaction_verdict", (0.1,), {"additive": NAN}, "additive"),
        ("shapley_values", ([0, 1, 2],), {}, "values"),
        ("shapley_values", ([],), {}, "values"),
        ("ablation_diagnosis", (1, 0, 0.5, NAN), {}, "ablated"),
        ("joint_recovery", (1, 0, [0.5], 0.5), {}, "alone"),
        ("joint_recovery", (1, 0, [0.5, 0.2], NAN), {}, "together"),
        ("trajectory_shape", ([0.1, 1.5],), {}, "probabilities"),
        ("trajectory_shape", ([],), {}, "probabilities"),
        ("trajectory_shape", ([0.1],), {"sudden": 2}, "sudden"),
        ("trajectory_shape", ([0.1],), {"dip": -1}, "dip"),
        ("lens_trajectory", ([0, NAN],), {}, "logits"),
        ("lens_trajectory", ([0, 1], [0, 1, 2]), {}, "layers"),
        ("lens_trajectory", ([0, 1], [2, 0]), {}, "layers"),
        ("pattern_targets", ("A B A B",), {}, "tokens"),
        ("pattern_targets", ([0.5, 1.5],), {}, "tokens"),
        ("pattern_targets", ([[1, 2], [3]],), {}, "tokens"),
        ("head_label", ([0.5, 0.5], 0, ["self"]), {}, "scores"),
        ("head_label", ([0.5], 0, ["self"]), {"threshold": 0}, "threshold"),
        ("classify_pattern", (EYE / 2, [1, 2]), {}, "pattern"),
        ("classify_pattern", ([[1, 0], [2, -1]], [1, 2]), {}, "pattern"),
        ("classify_pattern", (EYE, [1, 2, 3]), {}, "tokens"),
        ("scale_slip", (1, 0, 768), {}, "d_k"),
        ("softmax_scaling", (np.inf, 64), {}, "score"),
        ("packing", (10, 5, 1.1), {}, "p_active"),
        ("packing", (10, 5, NAN), {}, "p_active"),
        ("packing", (10, 5, [0.1] * 9), {}, "p_active"),
        ("packing", (10.5, 5, 0.1), {}, "features"),
        ("packing", (10, 0, 0.1), {}, "dims"),
        ("packing", (10, 5, 0.1), {"comfortable": 1}, "comfortable"),
        ("dims_needed", (10, 0.1, 0), {}, "risk"),
        ("features_that_fit", (10, -0.1), {}, "p_active"),
        ("interference", ([[1, 0], [0, 0]], [1, 1]), {}, "directions"),
        ("interference", ([1, 0], [1, 1]), {}, "directions"),
        ("interference", (EYE, [1, 1, 1]), {}, "activations"),
        ("interference_at_angle", (NAN,), {}, "degrees"),
        ("geometry", ([[1, 0], [0, 0]], 0.1), {}, "directions"),
        ("geometry", ([[1, 0], [0, NAN]], 0.1), {}, "directions"),
        ("geometry", (torch.ones(3), 0.1), {}, "directions"),
        ("geometry", (torch.ones(3, 2, device="meta"), 0.1), {}, "directions"),
        ("geometry", (EYE, [0.1] * 3), {}, "p_active"),
    ],
)
def test_a_refusal_names_the_argument(function, arguments, options, named):
    with pytest.raises(CasebookError, match=f"`{named}`"):
        getattr(theory, function)(*arguments, **options)


def test_tensors_that_numpy_cannot_read_are_accepted():
    patched = torch.tensor([0.25, 0.5], dtype=torch.bfloat16, requires_grad=True)
    assert theory.recovery_fraction(torch.tensor(2), 0, patched).tolist() == [0.125, 0.25]


def test_scalars_in_give_python_scalars_out():
    fit = theory.packing(10, 5, 0.1)
    floats = [theory.recovery_fraction(1, 0, 1), *theory.ratio_interval([1, 2], [3, 3]), fit.z, fit.mean]
    words = [fit.verdict, theory.scale_slip(8, 64, 768), theory.head_label([1], 0, ["self"])]
    assert {type(value) for value in floats} == {float}
    assert {type(value) for value in words} == {str}
    assert type(theory.dims_needed(10, 0.1)) is type(theory.features_that_fit(5, 0.1)) is int


def test_closed_forms_load_no_slow_library():
    script = (
        "import sys; from nnsight_casebook import theory; theory.packing(9, 3, 0.1);"
        "print([name for name in ('matplotlib', 'scipy.stats', 'torch') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
