"""A task in one model's tokens, and the trials that score it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ..engine.trials import SIDES, Trials
from ..errors import CasebookError, unknown
from ..sites import Position
from ..task import Task
from .spelling import Speller, Spelt, Tokens


@dataclass(frozen=True)
class _Trial:
    pair: int
    following: Tokens
    """The answer's tokens that are fed after the prompt."""
    reads: list[int]
    terms: list[tuple[int, int, float]]
    """Slot, token and sign."""
    primary: bool


class Pairs:
    def __init__(self, task: Task, speller: Speller) -> None:
        if not isinstance(task, Task):
            raise CasebookError(
                f"Expected a Task, not a {type(task).__name__}. Make one with Task(clean, corrupt, answer)."
            )
        self.speller, self.kind = speller, speller.anatomy.feed.kind
        self.prompts: dict[str, list[torch.Tensor]] = {side: [] for side in SIDES}
        self.answers: list[Spelt] = []
        self.foils: list[Spelt] = []
        self.reads: list[list[int]] = []
        speller.check_unpadded(task.clean, "clean")
        for row in range(len(task)):
            self._add(task, row)
        self.stack_lengths = np.array([speller.length(prompt) for prompt in self.prompts["clean"]])
        # An encoder-decoder's last prompt position is the decoder's first, where the answer is read.
        self.lengths = self.stack_lengths + (self.kind == "seq2seq")
        self.named = {name: self._named(task, name) for name in task.positions}

    def __len__(self) -> int:
        return len(self.answers)

    def _add(self, task: Task, row: int) -> None:
        speller, texts = self.speller, {"clean": task.clean[row], "corrupt": task.corrupt[row]}
        continued = isinstance(task.answer[row], str)
        clean, corrupt = (
            speller.prompt(text, f"Row {row}: {side}", continued) for side, text in texts.items()
        )
        if clean.shape != corrupt.shape:
            raise CasebookError(
                f"Pair {row} is misaligned: clean has {len(clean)} tokens, {speller.labels(clean)}, and "
                f"corrupt has {len(corrupt)}, {speller.labels(corrupt)}. Patching needs equal counts: "
                "reword one of them."
            )
        reads = speller.reads(clean, f"Row {row}")
        if reads != speller.reads(corrupt, f"Row {row}"):
            raise CasebookError(
                f"Pair {row} is misaligned: its masks are at different positions. Reword one prompt."
            )
        for name, column, spelts in (("answer", task.answer, self.answers), ("foil", task.foil, self.foils)):
            if column is not None:
                where = f"Row {row}: {name}"
                # With an id for the answer, the prompt keeps its last space, and so the foil mustn't take it.
                context = texts["clean"] if continued or self.kind == "masked" else None
                spelts.append(spelt := speller.answer(column[row], context, where))
                if self.kind == "causal":
                    speller.check_length(
                        speller.length(clean) + len(spelt.tokens) - 1, f"{where}, with its prompt,"
                    )
                if (self.kind in ("masked", "classifier") or clean.is_floating_point()) and len(
                    spelt.tokens
                ) != len(reads):
                    raise CasebookError(
                        f"{where} has {len(spelt.tokens)} tokens, {speller.output_labels(spelt.tokens)}, "
                        f"but the model answers at {len(reads)} place(s). Give one token or class for each "
                        "mask or input."
                    )
        self.prompts["clean"].append(clean)
        self.prompts["corrupt"].append(corrupt)
        self.reads.append(reads)

    def _named(self, task: Task, name: str) -> np.ndarray:
        found = []
        for row, (spec, length) in enumerate(zip(task.positions[name], self.lengths, strict=True)):
            where = f"Row {row}: position {name!r}"
            if isinstance(spec, str):
                spec = self.speller.locate(spec, task.clean[row], self.prompts["clean"][row], where)
            if not -length <= spec < length:
                raise CasebookError(f"{where} is {spec}, but the prompt has {length} tokens.")
            found.append(spec % length)
        return np.array(found)

    def index(self, position: Position) -> np.ndarray:
        """A position's index in each prompt, or -1 where the prompt is too short."""
        if isinstance(position, str):
            if position not in self.named:
                raise unknown("position", position, [*self.named, "a token index"])
            return self.named[position]
        index = self.lengths + position if position < 0 else np.full(len(self), position)
        return np.where((index >= 0) & (index < self.lengths), index, -1)

    def place(self, position: Position, stack: int) -> np.ndarray:
        """The same within one stack."""
        index = self.index(position)
        in_decoder = index >= self.stack_lengths
        return np.where(in_decoder == bool(stack), index - stack * self.stack_lengths, -1).clip(-1)

    def tokens(self, side: str) -> list[list[str]]:
        start = self.speller.anatomy.feed.decoder_start
        return [
            self.speller.labels(prompt) + ["<decoder>"] * (start is not None) for prompt in self.prompts[side]
        ]

    def describe(self) -> dict[str, Any]:
        answers = {"answer": self.answers, "foil": self.foils}
        labelled = {
            name: [self.speller.output_labels(one.tokens) for one in column]
            for name, column in answers.items()
        }
        return {**{side: self.tokens(side) for side in reversed(SIDES)}, **labelled}

    def trials(
        self, metric: str, places: Iterable[tuple[Position, int]], most: Callable[[int], int]
    ) -> list[Trials]:
        """Groups of one length, longest first, of at most ``most(length)`` trials."""
        groups = defaultdict(list)
        for row in range(len(self)):
            for trial in self._trials(row, metric):
                groups[int(self.stack_lengths[row]), len(trial.following), len(trial.reads)].append(trial)
        located = {place: self.place(*place) for place in places}
        shared = [self._shared(row) for row in range(len(self))]
        chunks = []
        for (length, following, _), group in sorted(groups.items(), key=lambda item: -sum(item[0][:2])):
            group.sort(key=lambda trial: -shared[trial.pair])
            for part in np.array_split(np.arange(len(group)), -(-len(group) // most(length + following))):
                chunks.append(self._stack([group[at] for at in part], shared, located))
        return chunks

    def _shared(self, row: int) -> int:
        differs = self.prompts["clean"][row] != self.prompts["corrupt"][row]
        if not self.speller.anatomy.causal or differs.ndim > 1:
            return 0
        return min([*differs.nonzero()[:1, 0].tolist(), *self.reads[row]])

    def _trials(self, row: int, metric: str) -> list[_Trial]:
        reads, scored = self.reads[row], [(self.answers[row].tokens, 1.0)]
        if metric in ("kl", "custom"):
            return [_Trial(row, (), reads[:1], [(0, 0, 0.0)], True)]
        if metric == "logit_diff":
            scored.append((self.foils[row].tokens, -1.0))
        trials: list[_Trial] = []
        for tokens, sign in sorted(scored, key=lambda one: -len(one[0])):
            following = tokens[:-1] if self.kind in ("causal", "seq2seq") else ()
            if not (trials and trials[0].following[: len(following)] == following):
                trials.append(
                    _Trial(
                        row,
                        following,
                        reads + [reads[0] + 1 + at for at in range(len(following))],
                        [],
                        not trials,
                    )
                )
            trials[-1].terms.extend((slot, token, sign) for slot, token in enumerate(tokens))
        return trials

    def _stack(
        self, trials: list[_Trial], shared: list[int], located: dict[tuple[Position, int], np.ndarray]
    ) -> Trials:
        rows = [trial.pair for trial in trials]
        inputs = {side: torch.stack([self.prompts[side][row] for row in rows]) for side in SIDES}
        following = torch.tensor([trial.following for trial in trials], dtype=torch.long)
        length, extra, decoder = int(self.stack_lengths[rows[0]]), following.shape[1], None
        if (start := self.speller.anatomy.feed.decoder_start) is not None:
            decoder = torch.nn.functional.pad(following, (1, 0), value=start)
        elif extra:
            inputs = {side: torch.cat([prompts, following], dim=1) for side, prompts in inputs.items()}
        terms = pad_sequence(
            [torch.tensor(trial.terms, dtype=torch.float64) for trial in trials], batch_first=True
        )
        return Trials(
            inputs=inputs,
            decoder=decoder,
            pairs=torch.tensor(rows),
            lengths=(length + extra,) if decoder is None else (length, 1 + extra),
            leads=(length,) if decoder is None else (length, 1),
            reads=torch.tensor([trial.reads for trial in trials]),
            slots=terms[..., 0].long(),
            tokens=terms[..., 1].long(),
            signs=terms[..., 2].float(),
            primary=torch.tensor([trial.primary for trial in trials]),
            shared=np.array([shared[row] for row in rows]),
            places={place: index[rows] for place, index in located.items()},
        )
