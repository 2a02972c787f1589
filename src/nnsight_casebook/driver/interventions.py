"""Read and write sites inside the user's own trace, on any architecture."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from .. import internals
from ..anatomy.points import replaced, unview, view
from ..engine.attention import tap_attention
from ..errors import CasebookError, unknown
from ..sites import Site, parse_sites
from .prompts import Scene
from .records import Record, record
from .subject import Subject


class _Visit:
    """A site's tensor, while the model waits there."""

    def __init__(self, subject: Subject, site: Site, call: str) -> None:
        self.scene = scene = Scene.current(subject, call)
        self.site, self.run, self.point = site, scene.run, subject.anatomy.check(site)
        if isinstance(site.position, str):
            raise CasebookError(
                f"{site}: only a task has named positions. In a trace, give an index such as @-1."
            )
        if self.point.layout == "heads" or subject.anatomy.fused:
            tap_attention(self.run, subject.anatomy)
        looping = internals.block_is_looping()
        try:
            self.value = internals.read(self.point.location)
        except internals.OutOfOrder:
            if looping:
                raise  # That is how nnsight ends a loop over steps.
            raise CasebookError(
                f"{call} came too late: the model had already run past {site}, or skipped it. Reads and "
                "writes go in the order in which the model runs: move it above those of later parts."
            ) from None
        self.whole = view(self.point, self.value, len(scene.inputs))
        self.rows, self.step = self.run.rows(), self.run.visits(self.point.location)
        self.stack = subject.anatomy.layers[site.layer].stack
        # In our own sweeps, rows are some of a task's prompts, and the answer's tokens follow them.
        self.prompt_numbers, following = self.run.shared.get("prompts", (None, 0))
        self.following = following if self.stack == subject.anatomy.layers[-1].stack else 0

    def counted(self) -> tuple[torch.Tensor, torch.Tensor]:
        """For this block's rows: each position's index among the real tokens, and how many the prompt has."""
        tokens = self.scene.tokens(self.stack, self.step)
        self.scene.check(self.whole, tokens, self.step)
        tokens = tokens.of(self.rows)
        return tokens.counted()[:, -self.whole.shape[1] :], tokens.real.sum(1) - self.following

    def index(self) -> tuple[Any, ...]:
        """The site within this block's rows."""
        position, head = self.site.position, self.site.head or 0
        if not isinstance(position, int):
            return slice(None), slice(None), head
        counted, lengths = self.counted()
        here = (counted == (lengths[:, None] + position if position < 0 else position)) & (counted >= 0)
        if not here.any(1).all():
            raise CasebookError(
                f"{self.site}: this pass doesn't compute that position of every prompt ({lengths.tolist()} "
                "tokens so far)."
            )
        at = here.int().argmax(1)
        return (slice(None), int(at[0]), head) if (at == at[0]).all() else (torch.arange(len(at)), at, head)

    def change(self, fill: Callable[[torch.Tensor], None]) -> None:
        whole = self.whole.clone()
        fill(whole[self.rows])
        internals.write(
            self.point.location, replaced(self.value, self.point.route, unview(self.point, whole))
        )

    def assign(self, value: Any) -> None:
        self.change(
            lambda mine: mine.__setitem__(
                self.index(), torch.as_tensor(value, dtype=mine.dtype, device=mine.device)
            )
        )


class SiteHandle:
    """A site of the model, from ``book[name]``."""

    def __init__(self, subject: Subject, site: Site) -> None:
        subject.anatomy.check(site)
        self._subject, self._site = subject, site

    def __repr__(self) -> str:
        return f"{self._site} ({self._subject.anatomy.check(self._site).location})"

    @property
    def output(self) -> torch.Tensor:
        """[row, position, feature], or [row, feature] at one position. Assign to it, or edit it in place."""
        visit = self._visit()
        mine, index = visit.whole[visit.rows], visit.index()
        tensor = mine[index]
        if isinstance(index[0], torch.Tensor):  # Padding makes this a copy, so edits have to be carried back.
            visit.run.before_moving_on(
                visit.point.location, visit.value, partial(mine.__setitem__, index, tensor)
            )
        return tensor

    @output.setter
    def output(self, value: Any) -> None:
        self._visit().assign(value)

    def _visit(self) -> _Visit:
        return _Visit(self._subject, self._site, f"book[{str(self._site)!r}].output")


def patch(subject: Subject, sites: Any, source: Any) -> None:
    Scene.current(subject, "book.patch")
    source = source if isinstance(source, Record) else record(subject, source, sites)
    for visit in _visits(subject, sites, "book.patch"):
        values, lengths = _recorded(visit, source)
        numbers = (
            range(len(visit.whole[visit.rows]))
            if visit.prompt_numbers is None
            else visit.prompt_numbers.tolist()
        )
        if source.prompts > 1 and (
            max(numbers) >= source.prompts
            or (visit.prompt_numbers is None and len(numbers) != source.prompts)
        ):
            raise CasebookError(
                f"The source has {source.prompts} prompts, and this run has others. Record one for each, or "
                "one for all."
            )
        chosen = [number % source.prompts for number in numbers]
        visit.change(
            partial(_fill, visit, [values[row] for row in chosen], [lengths[row] for row in chosen], True)
        )


def ablate(subject: Subject, sites: Any, to: str, source: Any) -> None:
    if to not in ("zero", "mean"):
        raise unknown("ablation (to resample, use book.patch)", to, ("zero", "mean"))
    if (to == "mean") != (source is not None):
        raise CasebookError(
            "A mean needs prompts, and zero needs none: book.ablate(sites, to='mean', source=prompts)."
        )
    Scene.current(subject, "book.ablate")
    source = source if source is None or isinstance(source, Record) else record(subject, source, sites)
    for visit in _visits(subject, sites, "book.ablate"):
        if source is None:
            visit.assign(0)
            continue
        mean, rows = _mean(*_recorded(visit, source), visit.site), len(visit.whole[visit.rows])
        visit.change(partial(_fill, visit, [mean] * rows, [len(mean)] * rows, False))


def _visits(subject: Subject, names: Any, call: str) -> Iterable[_Visit]:
    sites = sorted(parse_sites(names), key=lambda site: subject.anatomy.check(site).order)
    return (_Visit(subject, site, call) for site in sites)


def _recorded(visit: _Visit, source: Record) -> tuple[list[torch.Tensor], list[int]]:
    key, filling = visit.site.key, source.filling
    if filling and filling.run is visit.run and key in source.values:
        # Another invoke of this trace: its listener comes after us, but its rows are in this very tensor.
        tokens = visit.scene.tokens(visit.stack, visit.step).of(filling.rows)
        source.store(
            key, visit.stack, range(source.prompts), visit.step, visit.whole[filling.rows].detach(), tokens
        )
    values = source.of(key)
    if values[0].shape[1] != visit.whole.shape[2] or (
        key[1] != "pattern" and values[0].shape[2] != visit.whole.shape[3]
    ):
        raise CasebookError(
            f"The source's {visit.site} has another shape than this model's. Record it with this book."
        )
    return values, source.lengths[visit.stack]


def _mean(values: list[torch.Tensor], lengths: list[int], site: Site) -> torch.Tensor:
    """Over prompts, lined up at their last token."""
    if len(set(lengths)) > 1 and (
        site.part == "pattern" or (isinstance(site.position, int) and site.position >= 0)
    ):
        raise CasebookError(
            f"{site} has no mean over prompts of different lengths. Use prompts of one length."
        )
    total, count = torch.zeros(max(lengths), *values[0].shape[1:]), torch.zeros(max(lengths), 1, 1)
    for value, length in zip(values, lengths, strict=True):
        total[-length:] += value[:length]
        count[-length:] += 1
    return total / count


def _fill(
    visit: _Visit, values: list[torch.Tensor], lengths: list[int], aligned: bool, mine: torch.Tensor
) -> None:
    """Write each row's source over its real tokens, lined up at the last prompt token."""
    site, head, (counted, totals) = visit.site, visit.site.head or 0, visit.counted()
    if visit.following and site.position is None:
        raise CasebookError(
            f"{site} takes in the positions of this task's answers, which have several tokens, and a record "
            f"has only the prompts'. Use book.recovery or book.diagnose, or one position: '{site.at(-1)}'."
        )
    index = visit.index()
    keys = visit.scene.tokens(visit.stack, visit.step).real[visit.rows]
    for row, (value, length) in enumerate(zip(values, lengths, strict=True)):
        own = int(totals[row]) - visit.step
        if isinstance(site.position, int):
            at = torch.tensor([index[1] if isinstance(index[1], int) else index[1][row]])
            generated = visit.step if len(value) >= length + visit.step else 0
            taken = torch.tensor([site.position + (length + generated if site.position < 0 else 0)])
        else:
            at = (counted[row] >= 0).nonzero()[:, 0]
            taken = counted[row, at] + length - own
        misfit = site.part == "pattern" and value.shape[-1] != int(keys[row].sum())
        if (
            misfit
            or taken.min() < 0
            or taken.max() >= len(value)
            or (aligned and site.position is None and own != length)
        ):
            raise CasebookError(
                f"{site} doesn't line up: the source has {len(value)} tokens, and row {row} has "
                f"{int(totals[row])} so far. Use prompts of one length, or one position: '{site.at(-1)}'."
            )
        new = value[taken, head].to(mine)
        if site.part == "pattern":
            new = new.new_zeros(len(at), mine.shape[-1]).masked_scatter_(keys[row].to(new.device), new)
        mine[row, at, head] = new
