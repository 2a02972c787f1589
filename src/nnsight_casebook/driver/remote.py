"""Send an engine call to NDIF as one request."""

from collections.abc import Callable
from typing import Any

import nnsight
import torch

from ..errors import CasebookError

# A server doesn't tell its dtype, so noise is probed at the coarsest one that it may use.
EPS = torch.finfo(torch.bfloat16).eps


def prepare(model: Any, distributed: bool) -> None:
    if distributed:
        raise CasebookError(
            "remote=True and distributed=True don't combine: the server does the work. Use one."
        )
    if not hasattr(model, "to_model_key"):
        raise CasebookError(
            "remote=True needs a model that NDIF hosts: nnsight.TransformersModel(repo, ...)."
        )
    nnsight.register("nnsight_casebook")


def call(model: Any, host: bool | str, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    with model.session(remote=host):
        reply = nnsight.save(_answer(function, args))
    result, refusal = reply
    if refusal:
        raise CasebookError(refusal)
    return result


def _answer(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, str]:
    try:
        with torch.no_grad():
            return function(*args), ""
    except CasebookError as error:
        return None, str(error)
