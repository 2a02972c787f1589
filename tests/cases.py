"""A zoo model under nnsight, with a task that it has a positive gap on."""

import warnings
from dataclasses import dataclass

import nnsight
import numpy as np
import torch
import zoo
from numpy.testing import assert_allclose
from plain import Plain

from nnsight_casebook import Casebook, Task


def same(found, expected):
    found = found.detach().cpu() if isinstance(found, torch.Tensor) else found
    assert_allclose(found, expected, atol=2e-4, rtol=1e-4)


def wrap(name, module):
    """As its users would: text models in their own wrapper, the rest bare."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Module .* has a submodule named")
        task = {"causal": "text-generation", "masked": "fill-mask"}.get(zoo.KIND[name])
        if task is None or callable(zoo.FAMILIES[name].source):
            return nnsight.NNsight(module)
        device = next(module.parameters()).device
        return nnsight.TransformersModel(module, task=task, tokenizer=zoo.tokenizer(), device=device)


def open_book(name, device="cpu", module=None, **options):
    model = wrap(name, (zoo.build(name) if module is None else module).to(device))
    args, _ = zoo.inputs(name)
    return Casebook(model, **{"example": args[0] if args else None, "progress": False, **options})


def make_pairs(plain, shapes=((9, 4, 1, 1), (9, 6, 1, 1), (7, 3, 3, 2)), seed=0):
    """One pair for each (length, where its prompts differ, tokens in the answer, tokens in the foil)."""
    random, pairs = np.random.default_rng(seed), []
    for length, differs, answer, foil in shapes:
        words = random.permutation(np.arange(4, zoo.VOCAB)).tolist()
        clean = words[:length]
        corrupt = [*clean[:differs], words[-1], *clean[differs + 1 :]]
        if plain.kind == "masked":
            clean[-2] = corrupt[-2] = zoo.MASK
        if plain.kind in ("image", "features"):
            shape = (3, 12, 12) if plain.kind == "image" else (length, zoo.WIDTH)
            clean, corrupt = torch.from_numpy(random.normal(size=(2, *shape))).float()
            words = random.permutation(5).tolist() * 20
        if plain.kind not in ("causal", "seq2seq"):
            answer = foil = 1
        pair = {"clean": clean, "corrupt": corrupt, "answer": words[40:][:answer], "foil": words[51:][:foil]}
        if plain.score(pair, "clean") < plain.score(pair, "corrupt"):
            pair["answer"], pair["foil"] = pair["foil"], pair["answer"]
        pairs.append(pair)
    return pairs


def as_task(pairs, **options):
    return Task(
        *([pair[column] for pair in pairs] for column in ("clean", "corrupt", "answer", "foil")), **options
    )


def text(ids):
    return " ".join(f"w{token}" for token in ids)


@dataclass
class Case:
    name: str
    book: Casebook
    plain: Plain
    pairs: list
    task: Task

    @property
    def model(self):
        return self.book.model


def open_case(name, device="cpu", **options):
    plain = Plain(name)
    pairs = make_pairs(plain)
    return Case(name, open_book(name, device, **options), plain, pairs, as_task(pairs))
