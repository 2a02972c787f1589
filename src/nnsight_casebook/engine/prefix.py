"""Reuse the keys and values of the positions that a patch can't have changed."""

from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

Memory = list[tuple[torch.Tensor, torch.Tensor]]
"""Each layer's keys and values, as [trial, head, position, feature]."""


class _Prefix(DynamicLayer):
    """Gives each row its prefix as the layer runs, so that only one layer's copy exists at a time."""

    def __init__(self, stored: tuple[torch.Tensor, ...], trials: torch.Tensor, cut: int, keep: bool) -> None:
        DynamicLayer.__init__(self)
        self.stored = stored
        self.keys, self.values = (tensor[..., :cut, :] for tensor in stored)
        self.is_initialized, self.trials, self.keep = True, trials, keep

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        whole = self._join(self.stored[0], keys), self._join(self.stored[1], values)
        if self.keep:
            self.keys, self.values = whole
        return whole

    def _join(self, stored: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        # Overwriting the end copies the prefix once, where joining the two would copy it twice.
        whole = stored.index_select(0, self.trials)
        whole[..., self.keys.shape[-2] :, :] = new
        return whole


def prefix_cache(memory: Memory | None, trials: torch.Tensor, cut: int, keep: bool = False) -> Any:
    """A cache of the first ``cut`` positions. With no config it keeps them all, in sliding layers too."""
    cache = DynamicCache()
    if memory and cut:
        # Copied before the pass, since a copy to a GPU in mid-pass would wait for the layers before it.
        on = {device: trials.to(device) for device in {keys.device for keys, _ in memory}}
        cache.layers = [_Prefix(stored, on[stored[0].device], cut, keep) for stored in memory]
    return cache


def memory_of(cache: Any) -> Memory:
    return [(layer.keys, layer.values) for layer in cache.layers]
