"""Pairs of prompts that differ in what a model should answer."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Number
from typing import Any

import numpy as np
import torch

from .errors import CasebookError

Prompt = str | tuple[int, ...] | torch.Tensor
Answer = str | tuple[int, ...]


class Task:
    """Clean and corrupt prompts, with the answer that the clean ones lead to.

    Args:
        clean: One prompt or a list. A prompt is text or token ids. Images and other real-valued
            inputs go in as one tensor, with the pairs along its first axis.
        corrupt: The same, changed so that the answer no longer follows, and as long in tokens.
        answer: Text, a token id, a list of ids, or a class; one for each pair, or one for all.
        foil: The rival answer, usually the one that the corrupt prompt leads to.
        positions: Names for positions, to use in sites (``"L3.mlp@subject"``) and in ``by_position``.
            Each is a token index or a piece of the clean prompt, for each pair or for all. A piece of
            text stands for the last token of its last occurrence.

    >>> from nnsight_casebook import Task
    >>> task = Task(clean="The capital of France is", corrupt="The capital of Italy is",
    ...             answer=" Paris", foil=" Rome", positions={"country": "France"})
    >>> len(task), task.answer
    (1, (' Paris',))
    """

    def __init__(
        self,
        clean: Any,
        corrupt: Any,
        answer: Any,
        foil: Any = None,
        positions: Mapping[str, Any] | None = None,
    ) -> None:
        self.clean = as_prompts(clean, "clean")
        self.corrupt = as_prompts(corrupt, "corrupt")
        count = len(self.clean)
        if not count:
            raise CasebookError("The task has no prompts. Give at least one clean and corrupt pair.")
        _check_count(self.corrupt, count, "corrupt")
        self.answer = as_answers(answer, count, "answer")
        self.foil = None if foil is None else as_answers(foil, count, "foil")
        self.positions = {name: _positions(name, spec, count) for name, spec in (positions or {}).items()}

    @classmethod
    def from_records(
        cls,
        records: Any,
        *,
        clean: str = "clean",
        corrupt: str = "corrupt",
        answer: str = "answer",
        foil: str | None = "foil",
        positions: Iterable[str] = (),
    ) -> "Task":
        """A task from dicts, a DataFrame or a dataset. The arguments name its columns.

        >>> from nnsight_casebook import Task
        >>> Task.from_records([{"clean": "A B A", "corrupt": "A C A", "answer": "B", "foil": "C"}]).foil
        ('C',)
        """
        import pandas as pd  # Slow to import, and only this method needs it.

        if isinstance(records, str) or not isinstance(records, Iterable | Sequence):
            raise CasebookError(
                "from_records takes dicts, a DataFrame or a dataset. To use a file, read it first: "
                "Task.from_records(pandas.read_csv(path, dtype=str, keep_default_na=False))."
            )
        if isinstance(records, Mapping) and isinstance(records.get(clean), str):
            records = [records]
        frame = pd.DataFrame(records if isinstance(records, pd.DataFrame | Mapping) else list(records))
        if frame.empty:
            return cls([], [], [])

        def matches(name: str) -> list[Any]:
            return [label for label in frame if str(label).strip().casefold() == name.casefold()]

        def column(name: str) -> list[Any]:
            if len(found := matches(name)) != 1:
                raise CasebookError(
                    f"The records need one column called {name!r}, and have {list(frame)}. "
                    "Name yours, as in from_records(records, clean='prompt')."
                )
            return list(frame[found[0]])

        def answers(name: str) -> list[Any]:
            for row, (prompt, value) in enumerate(zip(column(clean), column(name), strict=True)):
                if isinstance(prompt, str) and isinstance(value, Number) and not pd.isna(value):
                    raise CasebookError(
                        f"Row {row}: {name} is the number {value}, which could be text or a token id. Read "
                        "the column as text (dtype=str), or give an id or a class as a list, such as [7]."
                    )
            return column(name)

        foils = answers(foil) if foil and (foil != "foil" or matches(foil)) else None
        named = {name: column(name) for name in positions}
        return cls(column(clean), column(corrupt), answers(answer), foils, named)

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, rows: int | slice | Iterable[int]) -> "Task":
        """The task of some of the pairs."""
        picked = np.atleast_1d(np.arange(len(self))[rows])  # type: ignore[index]

        def pick(column: Sequence[Any]) -> list[Any]:
            return [column[row] for row in picked]

        foil = None if self.foil is None else pick(self.foil)
        positions = {name: pick(column) for name, column in self.positions.items()}
        return Task(pick(self.clean), pick(self.corrupt), pick(self.answer), foil, positions)

    def __repr__(self) -> str:
        def shown(prompt: Prompt) -> str:
            return f"tensor {tuple(prompt.shape)}" if isinstance(prompt, torch.Tensor) else repr(prompt)

        foil = f"\n  foil:    {self.foil[0]!r}" if self.foil else ""
        return (
            f"Task of {len(self)} pair{'s' * (len(self) > 1)}. The first:\n  clean:   {shown(self.clean[0])}"
            f"\n  corrupt: {shown(self.corrupt[0])}\n  answer:  {self.answer[0]!r}{foil}"
        )


def as_prompts(value: Any, name: str) -> tuple[Prompt, ...]:
    """One prompt or many, however they are held, as a tuple of prompts."""
    if isinstance(value, Mapping) or hasattr(value, "input_ids"):
        raise CasebookError(f"{name} is a mapping. Give the text, the unpadded token ids, or the one tensor.")
    rows = list(value) if _is_real_array(value) else _listed(value)
    if not isinstance(rows, list) or (rows and all(map(_is_id, rows))):
        rows = [rows]
    return tuple(
        torch.as_tensor(row).detach() if _is_real_array(row) else _text_or_ids(row, f"Row {index}: {name}")
        for index, row in enumerate(rows)
    )


def as_answers(value: Any, count: int, name: str) -> tuple[Answer, ...]:
    """One answer for each of ``count`` prompts."""
    rows = _listed(value)
    if not isinstance(rows, list) or (count == 1 and rows and all(map(_is_id, rows))):
        rows = [rows] * count
    _check_count(rows, count, name)
    return tuple(
        _text_or_ids([row] if _is_id(row) else row, f"Row {index}: {name}") for index, row in enumerate(rows)
    )


def _is_real_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind == "f"
    return isinstance(value, torch.Tensor) and value.ndim > 0 and value.is_floating_point()


def _is_id(value: Any) -> bool:
    value = _listed(value) if getattr(value, "ndim", None) == 0 else value
    return isinstance(value, Integral) and not isinstance(value, bool)


def _listed(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    ordered = isinstance(value, Iterable) and not isinstance(value, str | bytes | set | Mapping)
    return list(value) if ordered else value


def _text_or_ids(value: Any, where: str) -> Answer:
    value = _listed(value)
    if isinstance(value, list) and len(value) == 1 and isinstance(_listed(value[0]), list):
        value = _listed(value[0])  # A tokenizer's batch of one.
    if isinstance(value, str | list) and not value:
        raise CasebookError(f"{where} is empty. Fill it in or drop the row.")
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(map(_is_id, value)):
        return tuple(map(int, value))
    raise CasebookError(f"{where} is {value!r}, not text or token ids. Fill it in or drop the row.")


def _check_count(rows: Sequence[Any], count: int, name: str) -> None:
    if len(rows) != count:
        raise CasebookError(
            f"There are {count} prompts but {len(rows)} entries in {name}, so row {min(count, len(rows))} "
            "is incomplete. Give equally long lists."
        )


def _positions(name: str, spec: Any, count: int) -> tuple[int | str, ...]:
    if not isinstance(name, str) or not name.isidentifier():
        raise CasebookError(f"The position name {name!r} must be one word, such as 'subject'.")
    rows = _listed(spec)
    rows = rows if isinstance(rows, list) else [rows] * count
    _check_count(rows, count, f"position {name!r}")
    for index, row in enumerate(rows):
        if not (_is_id(row) or (isinstance(row, str) and row.strip())):
            raise CasebookError(f"Row {index}: position {name!r} is {row!r}, not a token index or text.")
    return tuple(row if isinstance(row, str) else int(row) for row in rows)
