"""One forward pass that finds a model's parts."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from .. import internals
from ..errors import CasebookError
from .blocks import Block, find_stacks, origin
from .dataflow import Call, Dataflow, Slot, common_call, downstream
from .feeding import call_arguments, find_feed, library_model, probe_rows
from .parts import NAMING, Anatomy, Feed, Parts
from .points import Point, view
from .resting import resting, working_dtype
from .sublayers import LayerFinder, Locator

_DECODER_TOKENS = 5


def probe(model: Any, tokenizer: Any, example: Any, parts: Parts, weightless: bool = False) -> Anatomy:
    module = internals.module_of(model)
    if next(module.parameters(), None) is None:
        raise CasebookError(f"{type(module).__name__} has no parameters, so it has no parts to analyze.")
    feed = find_feed(module)
    rows = probe_rows(module, feed, tokenizer, example)
    flow, output = _record(module, feed, rows, weightless)
    stacks = find_stacks(flow, module, parts)
    if len(stacks) != (2 if feed.kind == "seq2seq" else 1):
        raise CasebookError(
            f"The blocks of {type(module).__name__} form {len(stacks)} separate runs: something between them "
            f"changes the residual stream or goes around it, so a layer has no single input. {NAMING}"
        )
    if not rows.is_floating_point() and _length(stacks[0][0], len(rows)) != rows.shape[1]:
        raise CasebookError(
            f"The model turns {rows.shape[1]} tokens into {_length(stacks[0][0], len(rows))} positions, so "
            "a position is not a token. Wrap the part that takes the embedded sequence, and give it as "
            "example=."
        )
    locator = Locator(flow, internals.envoy_paths(model))
    layers = tuple(
        LayerFinder(locator, block, parts).find(index)
        for index, stack in enumerate(stacks)
        for block in stack
    )
    for name in (parts.projection, parts.mlp):
        if name and not any(name in dict(b.call.module.named_modules()) for stack in stacks for b in stack):
            raise CasebookError(f"No block has a module {name!r}. Give its path within a block.")

    last, logits = stacks[-1][-1], _logits(flow.calls[0], output)
    final = view(replace(layers[-1].output, route=()), last.output.tensor, len(rows))
    if logits.tensor.shape[:-1] not in (final.shape[:1], final.shape[:2]):
        raise CasebookError(
            f"The model returns shape {tuple(logits.tensor.shape)} for {len(rows)} inputs. It must return "
            "logits as [batch, position, vocabulary] or [batch, class], with the batch first."
        )
    inner = library_model(module)
    causal = not weightless and _is_causal(module, final) and feed.kind != "seq2seq"
    if logits.tensor.ndim == 2:
        feed = replace(feed, kind="classifier")
    elif feed.kind != "seq2seq" and not (causal or (inner and inner.can_generate())):
        feed = replace(feed, kind="masked")
    config = getattr(inner, "config", None)
    context = (
        getattr(config, "max_position_embeddings", None) if config else min(flow.position_tables, default=0)
    )
    return Anatomy(
        root=model.path,
        feed=feed,
        layers=layers,
        width=final.shape[-1],
        logits=logits.route,
        outputs=logits.tensor.shape[-1],
        exit=_exit(locator, last) or layers[-1].output,
        unembedding=_unembedding(locator, last, logits),
        bare_logits=origin(logits.node).matrix,
        causal=causal,
        gelus=() if weightless else _gelus(locator),
        fused=any(isinstance(part, torch.nn.MultiheadAttention) for part in module.modules()),
        positions=_length(stacks[0][0], len(rows)) if rows.is_floating_point() else None,
        vocabulary=next((node.table for node in flow.nodes if node.table), None),
        context=context if context and context > 0 else None,
        example=rows[0],
    )


def _record(
    module: torch.nn.Module, feed: Feed, rows: torch.Tensor, weightless: bool
) -> tuple[Dataflow, Any]:
    first, flow = next(module.parameters()), Dataflow(len(rows))
    device = first.device if weightless or not first.is_meta else torch.device("cpu")
    with (
        resting(module),
        internals.HooksOff(module),
        internals.fake_tensors() if weightless else nullcontext(),
    ):
        fed = rows.to(device, first.dtype if rows.is_floating_point() else None, copy=True)
        decoder = torch.full((len(rows), _DECODER_TOKENS), feed.decoder_start or 0, device=device)
        args, kwargs = call_arguments(feed, fed, decoder)
        try:
            return flow, flow.record(module, (fed, decoder), lambda: module(*args, **kwargs))
        except Exception as error:
            raise CasebookError(
                f"The model failed on a batch of shape {tuple(rows.shape)} ({type(error).__name__}: "
                f"{error}). It must run on one tensor, with the batch first. Give an input that it takes as "
                "example=."
            ) from error


def _logits(root: Call, output: Any) -> Slot:
    slots = [slot for slot in root.outputs if slot.tensor.is_floating_point() and slot.tensor.ndim > 1]
    if not slots:
        raise CasebookError(f"The model returns a {type(output).__name__} that holds no tensor of logits.")
    return next((slot for slot in slots if slot.route == ("logits",)), slots[0])


def _is_causal(module: torch.nn.Module, final: torch.Tensor) -> bool:
    start = final[:, 0].float()
    if not start.isfinite().all():
        raise CasebookError(
            f"The model gives non-finite values in {working_dtype(module)}. Load it in float32."
        )
    return bool((start[0] - start[-1]).abs().max() <= 1e-6 * start.abs().max())


def _length(block: Block, rows: int) -> int:
    return block.input.tensor.shape[:2].numel() // rows


def _exit(locator: Locator, last: Block) -> Point | None:
    """The input of the one module that takes the last block's output, which is past any hook on the block."""
    source = origin(last.output.node)
    users = [
        node
        for node in locator.flow.nodes
        if node.time > last.call.end and origin(node) is not source and source in map(origin, node.parents)
    ]
    for call in locator.flow.calls:
        takes = call.start > last.call.end and call.inputs and origin(call.inputs[0].node) is source
        if takes and all(call.holds(node.time) for node in users):
            return locator.point(call, call.inputs[0], last.output.tensor.shape)
    return None


def _unembedding(locator: Locator, last: Block, logits: Slot) -> Point | None:
    tail = [node for node in locator.flow.nodes if node.time > last.call.end]
    final = [
        node
        for node in tail
        if node.matrix and logits.node in downstream([node], tail, lambda later: later.matrix)
    ]
    call = common_call(final) if final else None
    if call is None or call.start < last.call.end or len(call.inputs) != 1:
        return None
    point = locator.point(call, call.inputs[0], last.output.tensor.shape)
    return point if point and point.layout == "rows" else None


def _gelus(locator: Locator) -> tuple[tuple[Point, Point | None], ...]:
    found = []
    for call in locator.flow.calls:
        module = call.module
        if any(True for _ in module.children()) or any(True for _ in module.parameters()):
            continue
        simple = locator.runs[module] == len(call.inputs) == len(call.outputs) == 1
        if simple and any(node.op == "tanh" for node in locator.flow.within(call)) and _is_gelu(module):
            gelu = Point(f"{locator.path(call)}.input", call.inputs[0].route, call.start)
            found.append((gelu, _sole_feeder(locator, call)))
    return tuple(found)


def _sole_feeder(locator: Locator, gelu: Call) -> Point | None:
    product = origin(gelu.inputs[0].node)
    call = product.call
    if product.op not in ("linear", "addmm") or call is None or call.parent is None or call.holds(gelu.start):
        return None
    nodes = locator.flow.within(call.parent)
    users = [node for node in nodes if origin(node) is not product and product in map(origin, node.parents)]
    alone = sum(node.matrix for node in locator.flow.within(call)) == 1 and call.parent is gelu.parent
    if not (alone and all(gelu.holds(node.time) for node in users)):
        return None
    return locator.point(call, call.inputs[0], call.inputs[0].tensor.shape)


def _is_gelu(module: torch.nn.Module) -> bool:
    grid = torch.linspace(-20, 20, 162, dtype=torch.float64).view(1, 1, -1)
    exact = torch.nn.functional.gelu(grid, approximate="tanh")
    try:
        return torch.allclose(module.forward(grid), exact, rtol=0, atol=1e-7)
    except (TypeError, RuntimeError):
        return False  # It takes other arguments or shapes, so it is something else.
