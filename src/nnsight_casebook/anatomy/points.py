"""Where a tensor is in a run, and how to see it as [row, position, head, feature]."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

Route = tuple[int | str, ...]


@dataclass(frozen=True)
class Point:
    """One tensor of a forward pass."""

    location: str
    """nnsight's name for the value that holds it."""
    route: Route
    """The way to it through that value's tuples and dicts."""
    order: float
    """When the pass reaches it."""
    layout: str = "rows"
    """"rows" or "positions" (which comes first), "flat" (the two merged), or "heads" (before positions)."""
    heads: int = 1


def view(point: Point, value: Any, rows: int) -> torch.Tensor:
    """The point's tensor as [row, position, head, feature], sharing its memory."""
    tensor = follow(value, point.route)
    if point.layout == "heads":
        return tensor.transpose(1, 2)
    if point.layout == "flat":
        tensor = tensor.unflatten(0, (rows, -1))
    elif point.layout == "positions":
        tensor = tensor.transpose(0, 1)
    return tensor.unflatten(-1, (point.heads, -1))


def unview(point: Point, tensor: torch.Tensor) -> torch.Tensor:
    if point.layout == "heads":
        return tensor.transpose(1, 2)
    tensor = tensor.flatten(2)
    if point.layout == "flat":
        return tensor.flatten(0, 1)
    return tensor.transpose(0, 1).contiguous() if point.layout == "positions" else tensor


def follow(value: Any, route: Route) -> Any:
    for step in route:
        value = value[step]
    return value


def replaced(value: Any, route: Route, tensor: torch.Tensor) -> Any:
    """A copy of ``value`` with the tensor at the end of ``route`` exchanged."""
    if not route:
        return tensor
    items: Any = dict(value) if isinstance(value, Mapping) else list(value)
    items[route[0]] = replaced(value[route[0]], route[1:], tensor)
    if isinstance(value, Mapping):
        return type(value)(**items)
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def tensors_in(value: Any, route: Route = ()) -> Iterator[tuple[Route, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield route, value
    elif isinstance(value, tuple | list | dict):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_in(item, (*route, step))
