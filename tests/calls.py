"""One small call of each analyzer, for tests that hold for them all."""

import pytest
import torch
from numpy.testing import assert_allclose

SITES = ["L0.mlp", "L1H1"]

# Each takes a book and a task, and gives numbers with the prompt as their last axis, if they have one.
SWEEPS = {
    "recovery": lambda book, task, **options: book.recovery(task, SITES, **options).patched,
    "diagnose": lambda book, task, **options: (
        book.diagnose(task, SITES, ("zero", "resample"), **options).ablated
    ),
    "compose": lambda book, task, **options: book.compose(task, SITES, **options).patched_together,
    "paths": lambda book, task, **options: book.paths(task, to="L1H1.q", **options).patched,
    "screen": lambda book, task, **options: (
        book.recovery(task, SITES, method="attribution", **options).patched
    ),
    "evaluate": lambda book, task, **options: (
        book.evaluate(task, lambda: book.ablate("L1H1@-1"), **options).patched
    ),
}
OBSERVERS = {
    "lens": lambda book, prompts: book.logit_lens(prompts).entropy.transpose(..., "prompt"),
    "direct": lambda book, prompts: book.logit_attribution(prompts).heads.transpose(..., "prompt"),
    "fingerprint": lambda book, prompts: book.fingerprint(prompts).score,
    "scale": lambda book, prompts: book.scale_check(prompts).score_std,
    "record": lambda book, prompts: torch.stack([rows[-1] for rows in book.record(prompts)["L1H1"]], -1),
}
ANALYZERS = SWEEPS | {
    name: lambda book, task, call=call: call(book, task.clean) for name, call in OBSERVERS.items()
}

each_sweep = pytest.mark.parametrize("sweep", SWEEPS.values(), ids=SWEEPS)
each_observer = pytest.mark.parametrize("observer", OBSERVERS.values(), ids=OBSERVERS)
each_analyzer = pytest.mark.parametrize("analyzer", ANALYZERS.values(), ids=ANALYZERS)


def same(found, expected):
    assert_allclose(found, expected, atol=3e-4, rtol=1e-4)
