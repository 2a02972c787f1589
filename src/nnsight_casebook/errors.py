"""The one error that the package raises on purpose."""

import difflib
from collections.abc import Iterable


class CasebookError(ValueError):
    """A refusal: the message names the cause and the way out.

    >>> from nnsight_casebook import Task
    >>> Task(clean=[], corrupt=[], answer=[])
    Traceback (most recent call last):
    nnsight_casebook.errors.CasebookError: The task has no prompts. Give at least one clean and corrupt pair.
    """


def unknown(what: str, given: object, valid: Iterable[str]) -> CasebookError:
    """The refusal of a name that is not among the valid ones."""
    valid = list(valid)
    close = difflib.get_close_matches(str(given), valid, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return CasebookError(f"Unknown {what} {given!r}.{hint} Valid: {', '.join(map(repr, valid))}.")
