"""The ways that models write attention's two matrix products, brought to one form."""

from collections.abc import Callable
from typing import Any

import torch

FUSED = "scaled_dot_product_attention"
PRODUCTS = frozenset({"matmul", "__matmul__", "bmm", "baddbmm", "einsum", FUSED})
SOFTMAXES = frozenset({"softmax", "_softmax"})
# Written in Python, but a function mode sees it as one call unless it asks to look inside.
COMPOSITE = "multi_head_attention_forward"

_FUSED_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_OPERANDS = {"baddbmm": ((1, "batch1"), (2, "batch2")), "bmm": ((0, "input"), (1, "mat2"))}


def name_of(function: Any) -> str:
    return getattr(function, "__name__", "")


def fused_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(_FUSED_ARGUMENTS, args, strict=False)), **kwargs}


class Product:
    """A call as ``left @ right``, which can be made again with other operands."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.axes: list[int] | None = None
        if name_of(function) == "einsum":
            self.operands: tuple[torch.Tensor, ...] = tuple(args[1] if len(args) == 2 else args[1:])
            self._read_equation(args[0], *self.operands)
        else:
            self.slots = _OPERANDS.get(name_of(function), ((0, "input"), (1, "other")))
            self.operands = tuple(args[at] if at < len(args) else kwargs[name] for at, name in self.slots)
            self.left, self.right = self.operands

    def _read_equation(self, equation: str, left: torch.Tensor, right: torch.Tensor) -> None:
        operands, _, result = equation.replace(" ", "").partition("->")
        hidden = "αβγδ"[: left.ndim - len(operands.split(",")[0].replace("...", ""))]
        first, second, result = (term.replace("...", hidden) for term in (*operands.split(","), result))
        batch = [axis for axis in first if axis in second and axis in result]
        (summed,) = (axis for axis in first if axis not in result)
        (down,) = (axis for axis in first if axis not in second)
        (across,) = (axis for axis in second if axis not in first)
        if result.index(across) < result.index(down):  # Queries come before keys, and before features.
            left, right, first, second, down, across = right, left, second, first, across, down
            self.operands = left, right
        self.left = left.permute([first.index(axis) for axis in (*batch, down, summed)])
        self.right = right.permute([second.index(axis) for axis in (*batch, summed, across)])
        self.axes = [[*batch, down, across].index(axis) for axis in result]

    def by_head(self, heads: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Both operands as [row, head, ·, ·], with shared keys or values repeated for each head."""
        left = self.left.reshape(-1, heads, *self.left.shape[-2:])
        return left, each_head(self.right.reshape(len(left), -1, *self.right.shape[-2:]), heads)

    def __call__(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """The call's result for operands shaped as ``by_head`` gives them."""
        left = left.reshape(self.left.shape)
        right = right.reshape(*left.shape[:-2], *right.shape[-2:])
        if self.axes is not None:
            return (left @ right).permute(self.axes)
        args, kwargs = list(self.args), dict(self.kwargs)
        for (at, name), operand in zip(self.slots, (left, right), strict=True):
            if at < len(args):
                args[at] = operand
            else:
                kwargs[name] = operand
        return self.function(*args, **kwargs)

    def result_by_head(self, result: torch.Tensor, heads: int) -> torch.Tensor:
        """The result as [row, head, position, feature], sharing its memory."""
        if self.axes is not None:
            result = result.permute([self.axes.index(axis) for axis in range(result.ndim)])
        return result.view(-1, heads, *result.shape[-2:])


def each_head(shared: torch.Tensor, heads: int) -> torch.Tensor:
    return shared if shared.shape[1] == heads else shared.repeat_interleave(heads // shared.shape[1], dim=1)
