"""What a sweep is asked to measure, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ..sites import Key, Position, Site

SIDES = ("corrupt", "clean")


@dataclass(frozen=True)
class Variant:
    """One run of every prompt, with some sites replaced."""

    base: str
    """The side that runs: "clean" or "corrupt"."""
    source: str
    """Where the replacements come from: a side, "zero" or "mean"."""
    sites: tuple[Site, ...]
    receivers: tuple[Site, ...] | None = None
    """For a path: all other heads are held still, and only these sites (none: the logits) see the change."""
    jitter: int = 0
    """If not 0, the seed of a last-digit change to the embedding, which shows the rounding noise."""
    action: Callable[[], None] | None = None
    """The user's own intervention, in place of sites."""


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[..., torch.Tensor] | None = None
    """Takes [row, vocabulary] logits and each row's pair number."""


@dataclass(frozen=True)
class Trials:
    """Sequences of one length, so that none needs padding. A pair has two if its foil needs its own."""

    inputs: dict[str, torch.Tensor]
    """By side: the prompt, then all but the last token of the answer."""
    decoder: torch.Tensor | None
    pairs: torch.Tensor
    lengths: tuple[int, ...]
    """The positions in each stack."""
    leads: tuple[int, ...]
    """How many of those are the prompt's."""
    reads: torch.Tensor
    """[trial, slot]: the positions whose logits are needed."""
    slots: torch.Tensor
    tokens: torch.Tensor
    signs: torch.Tensor
    """[trial, term], all three: the score is the signed sum of these tokens' log-probabilities."""
    primary: torch.Tensor
    """Whether it is its pair's first trial."""
    shared: np.ndarray
    """How many leading positions are the same on both sides and are not read."""
    places: dict[tuple[Position, int], np.ndarray]
    """For a position and a stack, its index in each trial, or -1."""


@dataclass(frozen=True)
class Needs:
    """What the unpatched runs must record."""

    keys: tuple[Key, ...]
    bases: tuple[str, ...]
    sums: bool
    """Whether the mean of each key over the task is wanted."""
