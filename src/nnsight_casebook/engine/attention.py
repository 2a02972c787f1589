"""Make queries, keys, values and patterns into nnsight locations, however attention is computed."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, redispatch_function

from ..anatomy.parts import Anatomy, Core
from ..anatomy.products import (
    COMPOSITE,
    FUSED,
    PRODUCTS,
    SOFTMAXES,
    Product,
    each_head,
    fused_arguments,
    name_of,
)
from ..internals import OpenRun, remove_mode
from .scaling import Factor, Factors

_LOCATIONS = ("q", "k", "v", "pattern", "seen", "mixed")


class Seen:
    """One attention computation, for observers. Tensors are [row, head, position, ·]."""

    def __init__(self) -> None:
        self.queries: Any = None
        self.keys: Any = None
        self.values: Any = None
        self.logits: Any = None
        """What went into the softmax, masks and biases included."""
        self.pattern: Any = None
        self.early = Factor()
        """The factor that queries and keys already carry."""
        self.scale: Any = None
        """The whole factor on the scores."""


def fused_pattern(seen: Seen, mask: torch.Tensor | None, causal: bool, scale: float | None) -> None:
    """Fill in the weights that fused attention uses and doesn't return."""
    dtype = torch.promote_types(seen.queries.dtype, torch.float32)
    scale = 1 / math.sqrt(seen.queries.shape[-1]) if scale is None else scale
    keys = each_head(seen.keys, seen.queries.shape[1])
    with torch.autocast("cuda" if keys.is_cuda else "cpu", enabled=False):
        logits = (seen.queries.to(dtype) * scale) @ keys.to(dtype).mT
    if causal:
        mask = torch.ones(logits.shape[-2:], dtype=torch.bool, device=logits.device).tril()
    if mask is not None:
        if mask.dtype != torch.bool:
            # A half-precision mask is too small a number to hide the largest scores.
            logits, mask = logits + mask, mask > torch.finfo(mask.dtype).min / 2
        logits = logits.masked_fill_(~mask, torch.finfo(dtype).min)
    seen.logits, seen.pattern, seen.scale = logits, logits.softmax(-1), seen.early.scale * scale


def tap_attention(run: OpenRun, anatomy: Anatomy, scales: bool = False) -> None:
    """Serve attention's insides for the rest of the run."""
    if AttentionTap not in run.shared:
        tap = run.shared[AttentionTap] = AttentionTap(run, anatomy)
        tap.__enter__()
        run.cleaners.append(partial(remove_mode, tap))
    if scales and run.shared[AttentionTap].factors is None:
        run.shared[AttentionTap].factors = Factors()


class AttentionTap(TorchFunctionMode):
    def __init__(self, run: OpenRun, anatomy: Anatomy) -> None:
        TorchFunctionMode.__init__(self)
        self.run = run
        self.factors: Factors | None = None
        self.inside: list[Core] = []
        self.products = 0
        self.seen = Seen()
        by_module: dict[str, list[Core]] = {}
        for core in (core for layer in anatomy.layers for core in layer.cores):
            by_module.setdefault(core.path, []).append(core)
            for name in _LOCATIONS:
                run.add_location(core.point(name).location, run.visits(f"{core.path}.output"))
        listeners: dict[str, Callable[[Any], None]] = {}
        for path, cores in by_module.items():
            listeners[f"{path}.input"] = partial(self._move, cores)
            listeners[f"{path}.output"] = partial(self._move, [])
        run.listen(listeners)

    def _move(self, cores: list[Core], value: Any) -> None:
        self.inside, self.products, self.seen = cores, 0, Seen()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, name_of(func)
        if op == COMPOSITE:
            with self:
                return redispatch_function(func, types, args, kwargs)
        if not ((self.factors or op in PRODUCTS) and self.run.is_running_model()):
            return func(*args, **kwargs)
        if op in PRODUCTS:
            index, self.products = self.products, self.products + 1
            for core in self.inside:
                if index == core.mix_call and op == FUSED:
                    return self._fused(core, func, fused_arguments(args, kwargs))
                if index == core.mix_call:
                    return self._mix(core, Product(func, args, kwargs))
                if index == core.scores_call:
                    return self._scores(core, Product(func, args, kwargs))
        if self.factors and op in SOFTMAXES and self.seen.queries is not None and self.seen.logits is None:
            self.seen.logits, self.seen.scale = args[0], self.factors.of(args[0]).scale
        result = func(*args, **kwargs)
        if self.factors:
            self.factors.follow(op, args, kwargs, result)
        return result

    def _offer(self, core: Core, name: str, tensor: Any) -> Any:
        location = core.point(name).location
        if name in ("k", "v") and self.run.is_wanted(location):
            # A copy for each query head, so that a write reaches that head alone and never the cache.
            tensor = each_head(tensor, core.heads).clone()
        return self.run.serve(location, tensor)

    def _scores(self, core: Core, product: Product) -> torch.Tensor:
        seen = self.seen
        if self.factors:
            seen.early = self.factors.product(*product.operands)
        queries, keys = product.by_head(core.heads)
        seen.queries, seen.keys = self._offer(core, "q", queries), self._offer(core, "k", keys.mT)
        scores = product(seen.queries, seen.keys.mT)
        if self.factors:
            self.factors.put(scores, Factor(seen.early.scale * product.kwargs.get("alpha", 1)))
        return scores

    def _mix(self, core: Core, product: Product) -> torch.Tensor:
        seen = self.seen
        pattern, values = product.by_head(core.heads)
        seen.values = self._offer(core, "v", values)
        seen.pattern = self._offer(core, "pattern", pattern)
        result = product(seen.pattern, seen.values)
        return self._finish(core, result, partial(product.result_by_head, heads=core.heads))

    def _fused(self, core: Core, fused: Any, given: dict[str, Any]) -> torch.Tensor:
        seen, queries, mask = self.seen, given["query"], given.get("attn_mask")
        if self.factors:
            seen.early = self.factors.product(queries, given["key"])
        # A lone query's heads may come packed along the position axis.
        unpacked = (len(queries), core.heads, -1)
        if mask is not None and queries.shape[1] != core.heads and mask.shape[1] > 1:
            mask = mask.reshape(*unpacked, mask.shape[-1])
        seen.queries = self._offer(core, "q", queries.reshape(*unpacked, queries.shape[-1]))
        seen.keys, seen.values = self._offer(core, "k", given["key"]), self._offer(core, "v", given["value"])
        # The pattern is used if a block may write it, or if an observer's own run has it at full precision.
        awaited = {name for name in ("pattern", "seen") if self.run.is_awaited(core.point(name).location)}
        explicit = "pattern" in awaited or (awaited and seen.values.dtype == torch.float32)
        if any(self.run.is_wanted(core.point(name).location) for name in ("pattern", "seen")):
            fused_pattern(seen, mask, given.get("is_causal", False), given.get("scale"))
        seen.pattern = self._offer(core, "pattern", seen.pattern)
        if explicit:
            mixed = seen.pattern.to(seen.values.dtype) @ each_head(seen.values, core.heads)
        else:
            if seen.keys.shape[1] != seen.values.shape[1] or not given.get("enable_gqa"):
                seen.keys, seen.values = each_head(seen.keys, core.heads), each_head(seen.values, core.heads)
            given.update(query=seen.queries, key=seen.keys, value=seen.values, attn_mask=mask)
            mixed = fused(**given)
        return self._finish(core, mixed, lambda result: result).reshape(*queries.shape[:-1], -1)

    def _finish(self, core: Core, result: torch.Tensor, by_head: Callable[..., torch.Tensor]) -> torch.Tensor:
        seen, self.seen = self.seen, Seen()
        self._offer(core, "seen", seen)
        mixed = by_head(result)
        if (written := self._offer(core, "mixed", mixed)) is not mixed:
            result = torch.empty_like(result)
            by_head(result).copy_(written)
        return result
