"""The result of an analysis."""

from pathlib import Path
from typing import Any

import xarray as xr

from ..errors import CasebookError
from ..files import PathLike
from . import storage


class Result:
    """One ``xarray.Dataset`` that prints as a finding. Its variables are attributes too."""

    def __init__(self, data: xr.Dataset | None = None) -> None:
        self._outcome: xr.Dataset | CasebookError | None = data

    def settle(self, outcome: xr.Dataset | CasebookError) -> None:
        """Give a result that was made inside a trace its data, or the reason why it has none."""
        self._outcome = outcome

    @property
    def data(self) -> xr.Dataset:
        """The numbers, with how they were made in ``data.attrs``."""
        if self._outcome is None:
            raise CasebookError(
                "This result is read too early: its trace is still open. Read it after the `with` block."
            )
        if isinstance(self._outcome, CasebookError):
            raise self._outcome
        return self._outcome

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self.data.variables:
            raise AttributeError(
                name
                if name.startswith("_")
                else f"No {name!r} here. This result has {list(self.data.variables)}."
            )
        return self.data[name]

    def to_netcdf(self, path: PathLike) -> Path:
        """Write the whole result to a file that ``load`` reads."""
        return storage.write(self.data, path)


def load(path: PathLike) -> Result:
    """A result from its file. It needs no model, and runs no code from the file."""
    return Result(storage.read(path))
