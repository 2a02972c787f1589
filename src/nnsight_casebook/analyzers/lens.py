"""Case F: does the answer appear at once, or build up?"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
import xarray as xr

from .. import theory
from ..anatomy.points import follow
from ..driver.prompts import Tokens, batches, spell_prompts
from ..driver.subject import Subject, require_count
from ..driver.watching import Watch
from ..engine.lens import States, Translate, decode, lens, lens_points
from ..engine.program import rows_that_fit
from ..engine.proof import Ledger
from ..errors import CasebookError
from .targets import Targets, is_text, of_task


@dataclass(frozen=True)
class Request:
    target: Any
    foil: Any
    positions: Any
    top: int
    translators: Any
    thresholds: dict[str, float]


class _Lens:
    """Collects [prompt, position] summaries step by step."""

    def __init__(
        self, subject: Subject, request: Request, given: Any, inputs: list[torch.Tensor], lengths: list[int]
    ) -> None:
        require_count(request.top, "top")
        theory.trajectory_shape(
            [0.0, 1.0], **request.thresholds
        )  # Bad thresholds are refused before the work.
        self.subject, self.request, self.inputs = subject, request, inputs
        self.layers = list(lens_points(subject.anatomy))
        self.targets = Targets(subject.speller, given, request.target, request.foil)
        self.top = min(request.top, subject.anatomy.outputs)
        self.translate = _translator(subject, request.translators, len(self.layers) - 1)
        self.positions, self.reads = _positions(subject, request.positions, inputs, lengths)
        self.found: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
        self.fed: dict[tuple[int, int, int], int] = {}

    def index(self, rows: Iterable[int], lengths: Iterable[int]) -> torch.Tensor:
        """[prompt, position]: the index among each prompt's real tokens, or -1."""
        if self.reads:
            return torch.tensor([self.reads[row][:1] for row in rows])
        sizes, wanted = torch.tensor(list(lengths))[:, None], torch.tensor(self.positions)
        index = torch.where(wanted < 0, sizes + wanted, wanted)
        return torch.where((index >= 0) & (index < sizes), index, -1)

    def add(self, step: int, rows: Any, columns: Any, summary: dict[str, torch.Tensor]) -> None:
        for name, values in summary.items():
            shape = (len(self.inputs), len(self.positions), *values.shape[1:])
            if name not in self.found[step]:
                self.found[step][name] = np.full(shape, np.nan)
            self.found[step][name][rows, columns] = values.numpy()

    def dataset(self, stepped: bool) -> xr.Dataset:
        speller, steps = self.subject.speller, range(max(self.found) + 1)
        found = {
            name: np.stack([self.found[step].get(name, first * np.nan) for step in steps])
            for name, first in self.found[0].items()
        }
        if self.reads or -1 in self.positions:
            self.targets.check_spaces(
                found["logprob"][0, :, 0 if self.reads else self.positions.index(-1), -1]
            )
        logprob, rank = found["logprob"][..., 0], found["rank"]
        layered = {
            "prob": np.exp(logprob),
            "logprob": logprob,
            "target_rank": rank,
            "entropy": found["entropy"],
            "kl": found["kl"],
        }
        if self.targets.has_foil:
            layered["margin"] = logprob - found["logprob"][..., 1]
        layered = {
            **layered,
            "top_id": found["top_id"],
            "top_prob": found["top_prob"],
            "top_token": _labels(speller.output_labels, found["top_id"]),
        }
        stays_on_top = np.logical_and.accumulate(rank[..., ::-1] == 1, axis=-1).sum(-1)
        tokens = np.full(rank.shape[:3], np.nan)
        for at, token in self.fed.items():
            tokens[at] = token
        flat = {
            "settles": np.where(stays_on_top > 0, self.layers[-1] + 1.0 - stays_on_top, np.nan),
            "trajectory": np.asarray(theory.trajectory_shape(layered["prob"], **self.request.thresholds)),
            "target": _labels(speller.output_labels, found["target"]),
            "token": _labels(speller.labels, tokens),
        }
        dims = ("step", "prompt", "position", "layer", "top")
        data = xr.Dataset(
            {name: (dims[: values.ndim], values) for name, values in (layered | flat).items()},
            {
                "step": list(steps),
                "prompt": np.arange(len(self.inputs)),
                "layer": self.layers,
                "position": self.positions,
                "top": np.arange(1, self.top + 1),
            },
            {
                "analysis": "lens",
                "follows": "the model's own prediction"
                if self.request.target is None
                else "the given target",
                "translated": self.translate is not None,
                "thresholds": self.request.thresholds,
                "not_measured": {"positions": "a prompt or a step doesn't have them"}
                if np.isnan(rank).any()
                else {},
                "tokens": [speller.labels(prompt) for prompt in self.inputs],
                **self.subject.provenance(),
            },
        ).transpose("step", "prompt", "layer", "position", "top")
        return data if stepped or len(steps) > 1 else data.isel(step=0, drop=True)


def logit_lens(subject: Subject, prompts: Any, request: Request) -> xr.Dataset:
    target, foil = of_task(prompts, request.target, request.foil)
    request = Request(**{**vars(request), "target": target, "foil": foil})
    given, inputs = spell_prompts(subject, prompts)
    if is_text(target, len(given)):
        given, inputs = spell_prompts(subject, prompts, continued=True)
    rig, speller, kind = subject.rig(), subject.speller, subject.anatomy.feed.kind
    lengths = [1 if kind == "seq2seq" else speller.length(prompt) for prompt in inputs]
    reader, ledger = _Lens(subject, request, given, inputs, lengths), Ledger(rig, subject.shortcuts)

    def most(prompt: torch.Tensor) -> int:
        return 1 if rig.customized else rows_that_fit(rig, speller.length(prompt), speller.length(prompt))

    for rows, batch in batches(inputs, most):
        index = reader.index(rows, (lengths[row] for row in rows))
        columns = (index[0] >= 0).nonzero()[:, 0]
        if not len(columns):
            continue
        asked = reader.targets.ids[rows].repeat_interleave(len(columns), dim=0)
        summary = subject.call(
            lens, rig, batch, index[:, columns], asked, reader.top, reader.translate, ledger
        )
        reader.add(0, np.repeat(rows, len(columns)), np.tile(columns, len(rows)), summary)
        if kind in ("causal", "masked") and not batch.is_floating_point():
            for row, tokens in zip(rows, batch.gather(1, index[:, columns]).tolist(), strict=True):
                reader.fed.update(
                    {(0, row, column): token for column, token in zip(columns.tolist(), tokens, strict=True)}
                )
    return reader.dataset(stepped=False)


def watch_lens(watch: Watch, request: Request) -> Callable[[], xr.Dataset]:
    subject, scene, anatomy = watch.subject, watch.scene, watch.subject.anatomy
    stack, whole, prompt = (
        anatomy.layers[-1].stack,
        anatomy.feed.kind == "classifier",
        scene.prompts[0].of(watch.rows),
    )
    fed = scene.inputs[watch.rows].cpu()
    inputs = (
        list(fed)
        if prompt.ids is None
        else [row[real] for row, real in zip(prompt.ids, prompt.real, strict=True)]
    )
    lengths = scene.prompts[stack].of(watch.rows).real.sum(1).tolist()
    reader = _Lens(subject, request, [None] * len(inputs), inputs, lengths)
    states: dict[int, list[torch.Tensor]] = defaultdict(list)
    places: dict[int, tuple[torch.Tensor, ...]] = {}
    real: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def hear_state(step: int, state: torch.Tensor, tokens: Tokens) -> None:
        if step not in places:
            index = reader.index(range(len(inputs)), tokens.real.sum(1).tolist())
            counted = tokens.counted()[:, -state.shape[1] :]
            rows, columns, at = ((counted[:, None] == index[..., None]) & (index[..., None] >= 0)).nonzero().T
            places[step] = rows, columns, at - state.shape[1]
            if tokens.ids is not None and not whole:
                ids = tokens.ids[rows, places[step][2]].tolist()
                reader.fed.update(
                    {
                        (step, row, column): token
                        for row, column, token in zip(rows.tolist(), columns.tolist(), ids, strict=True)
                    }
                )
        rows, _, at = places[step]
        states[step].append(state[:, :, 0].clone() if whole else state[rows, at])

    def hear_logits(step: int, output: Any) -> None:
        logits, (rows, _, at) = follow(output, anatomy.logits)[watch.rows].detach(), places[step]
        checked = torch.arange(len(rows)) if whole else (at >= -logits.shape[1]).nonzero()[:, 0]
        real[step] = logits.clone() if whole else logits[rows[checked], at[checked]], checked

    def finish() -> xr.Dataset:
        for step, (rows, columns, _) in places.items():
            if len(rows):
                layers = states.pop(step)
                stacked = torch.stack([state.to(layers[-1]) for state in layers])
                seen = States(stacked, *real.pop(step), fed if whole else None)
                reader.add(
                    step,
                    rows.numpy(),
                    columns.numpy(),
                    decode(watch.rig, seen, reader.targets.ids[rows], reader.top, reader.translate),
                )
            reader.found.setdefault(step, {})
        return reader.dataset(watch.generating)

    for point in lens_points(anatomy).values():
        watch.on(point, stack, hear_state)
    watch.listen(f"{anatomy.root}.output", stack, hear_logits)
    return finish


def _positions(
    subject: Subject, positions: Any, inputs: list[torch.Tensor], lengths: list[int]
) -> tuple[list[Any], list[list[int]]]:
    """The positions' labels; and each prompt's own, if they are where the model answers and not a fixed index."""
    kind = subject.anatomy.feed.kind
    if kind == "classifier":
        if positions not in (None, -1):
            raise CasebookError("A classifier gives one output for the whole input. Leave out positions.")
        return [-1], [[length - 1] for length in lengths]
    if positions is None:
        if kind != "masked":
            return [-1], []
        return ["answer"], [subject.speller.reads(prompt, f"Row {row}") for row, prompt in enumerate(inputs)]
    longest = max(lengths)
    if isinstance(positions, str) and positions == "all":
        return list(range(-longest, 0)), []
    listed = np.atleast_1d(np.asarray(positions, dtype=object)).tolist()
    if not listed or not all(isinstance(one, Integral) and -longest <= int(one) < longest for one in listed):
        raise CasebookError(
            f"positions is {positions!r}. Give 'all', or indices from {-longest} to {longest - 1}."
        )
    return list(dict.fromkeys(map(int, listed))), []


def _translator(subject: Subject, translators: Any, layers: int) -> Translate | None:
    if translators is None:
        return None
    subject.refuse_remote("A translator")
    if hasattr(translators, "transform_hidden"):
        return translators.transform_hidden
    if not hasattr(translators, "__len__"):
        return partial(_translated, translators)
    by_layer = dict(translators if isinstance(translators, Mapping) else enumerate(translators))
    if not set(by_layer) <= set(range(layers)) or (
        not isinstance(translators, Mapping) and len(by_layer) != layers
    ):
        raise CasebookError(
            f"Give one translator for each of layers 0 to {layers - 1}, or a dict of some. The last layer needs none."
        )
    return partial(_translated, lambda state, layer: by_layer[layer](state) if layer in by_layer else state)


def _translated(translate: Translate, state: torch.Tensor, layer: int) -> torch.Tensor:
    result = translate(state, layer)
    if getattr(result, "shape", None) != state.shape:
        raise CasebookError(
            f"Layer {layer}'s translator must return a residual state of shape {tuple(state.shape)}, not logits."
        )
    return result


def _labels(label: Callable[[list[int]], list[str]], ids: np.ndarray) -> np.ndarray:
    distinct, which = np.unique(np.nan_to_num(ids, nan=-1).astype(int), return_inverse=True)
    return np.array([label([token])[0] if token >= 0 else "" for token in distinct.tolist()])[which].reshape(
        ids.shape
    )
