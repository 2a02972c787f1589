"""A faster float32 matrix product on CPUs where there is one, within our own runs only."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from ..internals import onednn_deconvolved_linear, onednn_linear, onednn_pack

_SMALL_WEIGHT = 1 << 15
_ROWS_TO_SWAP, _ROWS_TO_REPACK = 256, 448
_FASTER: dict[tuple[Callable[..., Any], int], bool] = {}


def is_faster(product: Callable[..., Any]) -> bool:
    """Whether it beats torch's own product here, and agrees with it. Some CPUs gain nothing."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    key = (product, torch.get_num_threads())
    if key not in _FASTER:
        drawn = torch.randn(1024, 768, generator=torch.Generator(), dtype=torch.float32, device="cpu")
        inputs, weight = drawn[:256], drawn[256:].t()
        agrees = torch.allclose(product(inputs, weight, None), linear(inputs, weight), rtol=0, atol=1e-3)
        _FASTER[key] = agrees and 1.1 * _best_time(product, inputs, weight) < _best_time(
            linear, inputs, weight
        )
    return _FASTER[key]


def _best_time(product: Callable[..., Any], inputs: torch.Tensor, weight: torch.Tensor) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        product(inputs, weight, None)
        times.append(time.perf_counter() - start)
    return min(times)


def fast_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """``linear``, with gradients for the inputs alone."""
    if not _suits(inputs, weight, bias):
        return linear(inputs, weight, bias)
    if torch.is_grad_enabled() and inputs.requires_grad:
        return _Linear.apply(inputs, weight.detach(), None if bias is None else bias.detach())
    with torch.no_grad():
        return _product(inputs, weight, bias)


def linear_by_tiles(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, width: int
) -> Iterator[tuple[int, torch.Tensor]]:
    """``linear`` of [row, feature] inputs, ``width`` outputs at a time, each with its first one's index."""
    swapped = len(inputs) >= _ROWS_TO_SWAP and weight.is_contiguous() and _suits(inputs, weight, bias)
    # oneDNN rearranges its second operand in every call. The inputs stay the same, so let it be them.
    packed = onednn_pack(inputs, min(width, len(weight))) if swapped else None
    for start in range(0, len(weight), width):
        rows, offsets = weight[start : start + width], None if bias is None else bias[start : start + width]
        if packed is None:
            yield start, fast_linear(inputs, rows, offsets)
        else:
            tile = onednn_linear(rows, packed, None).t()
            yield start, tile if offsets is None else tile.add_(offsets)


def _product(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, gelu: bool = False
) -> torch.Tensor:
    # The product reads a transposed weight where it lies, which is slow. A convolution packs it first.
    repacks = not weight.is_contiguous() and inputs.shape[:-1].numel() >= _ROWS_TO_REPACK
    product = onednn_deconvolved_linear if repacks and is_faster(onednn_deconvolved_linear) else onednn_linear
    return product(inputs, weight, bias, gelu)


def _suits(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    return (
        type(weight) in (torch.Tensor, torch.nn.Parameter)
        and weight.is_cpu
        and weight.dtype == inputs.dtype == torch.float32
        and weight.ndim == 2
        and weight.numel() >= _SMALL_WEIGHT
        and (weight.is_contiguous() or weight.t().is_contiguous())
        and inputs.ndim > 1
        and inputs.numel() > 0
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
        and not torch.is_autocast_enabled("cpu")
        and is_faster(onednn_linear)
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        ctx.weight = weight
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return fast_linear(gradients[0], ctx.weight.t()), None, None


class FastProducts(TorchFunctionMode):
    gelu_owed = False
    """Set before a product that feeds only GELU, and cleared if the product applied that too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear and not kwargs:
            return self._linear(*args)
        if func is torch.addmm and not kwargs and args[0].ndim == 1:
            return self._linear(args[1], args[2].t(), args[0])
        return func(*args, **(kwargs or {}))

    def _linear(
        self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self.gelu_owed and not torch.is_grad_enabled() and _suits(inputs, weight, bias):
            self.gelu_owed = False
            return _product(inputs, weight, bias, gelu=True)
        return fast_linear(inputs, weight, bias)

    def owe_gelu(self, inputs: torch.Tensor) -> None:
        self.gelu_owed = True

    def settle_gelu(self, inputs: torch.Tensor) -> torch.Tensor:
        owed, self.gelu_owed = self.gelu_owed, False
        return gelu_tanh(inputs) if owed else inputs


def gelu_tanh(inputs: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.gelu(inputs, approximate="tanh")
