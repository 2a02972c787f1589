"""Read residual states through the model's own tail."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from .. import internals
from ..anatomy.parts import Anatomy
from ..anatomy.points import Point
from ..errors import CasebookError
from .distributions import Tile, summarize
from .kernels import fast_linear
from .program import Program, Rig, at_positions, rows_that_fit, unembedding_weights
from .proof import Ledger, require_finite

Translate = Callable[[torch.Tensor, int], torch.Tensor]

_TILE_ROWS, _TILE_COLUMNS = 768, 2048


class States:
    """What each layer held at some places, and the run's real logits at some of those."""

    def __init__(
        self, states: torch.Tensor, logits: torch.Tensor, checked: torch.Tensor, inputs: Any = None
    ) -> None:
        self.states = states
        """[layer, place, position, feature]. One position a place, unless the tail reads a whole sequence."""
        self.logits, self.checked, self.inputs = logits, checked, inputs


def lens_points(anatomy: Anatomy) -> dict[int, Point]:
    """What each block of the last stack receives, and what the tail does."""
    last = anatomy.layers[-1].stack
    points = {at: layer.points["resid"] for at, layer in enumerate(anatomy.layers) if layer.stack == last}
    return {**points, len(anatomy.layers): anatomy.exit}


def capture(rig: Rig, inputs: torch.Tensor, index: torch.Tensor, ledger: Ledger) -> States:
    """Run equally long prompts, and keep the states at each one's [prompt, place] positions."""
    anatomy, whole = rig.anatomy, rig.anatomy.feed.kind == "classifier"
    checked = index if rig.customized else index[:, -1:]

    def attempt(allowed: set[str]) -> tuple[States, list[Any]]:
        program, states = Program(rig, len(inputs)), []
        for point in lens_points(anatomy).values():
            program.on(
                point, lambda state: states.append(state.clone() if whole else at_positions(state, index))
            )
        narrowed = "logits" in allowed and anatomy.unembedding
        if narrowed:
            program.on(narrowed, partial(at_positions, positions=checked), rank=1)
        if "kernels" in allowed:
            program.speed_up()
        logits = program.run(inputs)
        stacked = torch.stack([state.to(states[-1]) for state in states])[..., 0, :]
        if whole:
            return States(stacked, logits.flatten(1), torch.arange(len(inputs)), inputs), []
        places = torch.arange(index.numel()).view(index.shape)[:, -checked.shape[1] :].flatten()
        logits = logits if narrowed else at_positions(logits, checked)
        return States(stacked.flatten(1, 2)[:, :, None], logits.flatten(0, 1), places), []

    return ledger.prove("baseline", attempt)


class Tail:
    """The model from its last block on."""

    def __init__(self, rig: Rig, with_edits: bool) -> None:
        self.rig = rig if with_edits else rig.unedited()
        self.with_edits = with_edits
        self.weights = unembedding_weights(rig) if rig.anatomy.bare_logits else None

    def run(self, states: torch.Tensor, inputs: torch.Tensor | None) -> torch.Tensor:
        """The logits for [row, position, feature] states; or, with weights at hand, what they apply to."""
        if self.with_edits or not self.rig.customized:
            return self._run(states, inputs)
        with internals.HooksOff(internals.module_of(self.rig.model)):
            return self._run(states, inputs)

    def _run(self, states: torch.Tensor, inputs: torch.Tensor | None) -> torch.Tensor:
        anatomy, program, found = self.rig.anatomy, Program(self.rig, len(states)), dict[str, torch.Tensor]()
        program.use_fast_products()
        if not internals.edits_of(self.rig.model):  # An edit inside a skipped block would wait for ever.
            for layer in anatomy.layers:
                program.skip(layer)
        program.on(anatomy.exit, lambda current: states[:, :, None].to(current, copy=True), rank=-3)
        if inputs is None:
            inputs = anatomy.example[:1].repeat_interleave(len(states), dim=0)[:, None]
        if self.weights and anatomy.unembedding:
            program.keep(anatomy.unembedding, found, "features")
            program.run(inputs, until=anatomy.unembedding.order)
            return found["features"].flatten(1).to(self.weights[0].device)
        return program.run(inputs).flatten(1)

    def logits(self, output: torch.Tensor) -> torch.Tensor:
        return fast_linear(output, *self.weights) if self.weights else output

    def tiles(self, output: torch.Tensor) -> Iterator[Tile]:
        """[place, layer, ·] outputs as logits, in pieces small enough to stay in the processor's cache."""
        if not self.weights:
            yield 0, output
            return
        weight, bias = self.weights
        width = (
            len(weight)
            if self.rig.accelerated
            else _TILE_COLUMNS * max(1, _TILE_ROWS // output.shape[:2].numel())
        )
        for start in range(0, len(weight), width):
            span = slice(start, start + width)
            yield start, fast_linear(output, weight[span], None if bias is None else bias[span])

    def picked(self, output: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """[place, layer, token]: the logits of each place's own tokens."""
        if not self.weights:
            return output.gather(-1, tokens[:, None].expand(-1, output.shape[1], -1))
        weight, bias = self.weights
        rows = weight[tokens].mT
        return output @ rows if bias is None else torch.baddbmm(bias[tokens][:, None], output, rows)

    def places_that_fit(self, layers: int, length: int) -> int:
        if self.weights and not self.rig.accelerated:
            return max(1, _TILE_ROWS // layers)
        return max(1, rows_that_fit(self.rig, length, length) // layers)

    def reproduces(self, seen: States) -> bool:
        """Whether the last layer gives the run's real logits."""
        step = 8 * self.places_that_fit(8, seen.states.shape[2])
        for places, real in zip(seen.checked.split(step), seen.logits.split(step), strict=True):
            inputs = None if seen.inputs is None else seen.inputs[places]
            logits = self.logits(self.run(seen.states[-1, places], inputs)).to(real)
            if (logits - real).abs().max() > max(
                2e-5, 4 * self.rig.eps, 4 * torch.finfo(real.dtype).eps
            ) * real.abs().max():
                return False
        return True


def decode(
    rig: Rig, seen: States, asked: torch.Tensor, top: int, translate: Translate | None
) -> dict[str, torch.Tensor]:
    """[place, layer, ...] summaries. ``asked`` is [place, token]: the target first, -1 for the top one."""
    require_finite(seen.logits)
    require_finite(seen.states)
    tail, (layers, places, length, _) = _checked_tail(rig, seen), seen.states.shape
    parts: list[dict[str, torch.Tensor]] = []
    for these in torch.arange(places).split(tail.places_that_fit(layers, length)):
        states = seen.states[:, these]
        for layer in range(layers - 1) if translate else ():
            states[layer] = translate(states[layer], layer)  # type: ignore[misc]
        inputs = None if seen.inputs is None else seen.inputs[these].repeat_interleave(layers, dim=0)
        output = tail.run(states.transpose(0, 1).flatten(0, 1), inputs).unflatten(0, (len(these), layers))
        require_finite(output)
        final, earlier = tail.logits(output[:, -1:]).float(), output[:, :-1].contiguous()
        tokens = asked[these].to(final.device)
        tokens = torch.where(tokens < 0, final.argmax(-1), tokens)
        reference = final.log_softmax(-1)
        last = summarize([(0, final.clone())], final.gather(-1, tokens[:, None]), tokens, reference, top)
        last["kl"].zero_()
        below = summarize(tail.tiles(earlier), tail.picked(earlier, tokens), tokens, reference, top)
        parts.append(
            {
                "target": tokens[:, 0].cpu(),
                **{name: torch.cat([below[name], last[name]], 1).cpu() for name in last},
            }
        )
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def lens(
    rig: Rig,
    inputs: torch.Tensor,
    index: torch.Tensor,
    asked: torch.Tensor,
    top: int,
    translate: Translate | None,
    ledger: Ledger,
) -> dict[str, torch.Tensor]:
    return decode(rig, capture(rig, inputs, index, ledger), asked, top, translate)


def _checked_tail(rig: Rig, seen: States) -> Tail:
    if (tail := Tail(rig, with_edits=False)).reproduces(seen):
        return tail
    cause = None
    try:
        if rig.customized and (tail := Tail(rig, with_edits=True)).reproduces(seen):
            return tail
    except (IndexError, RuntimeError, CasebookError) as error:
        cause = error  # The edits need the whole prompt.
    raise CasebookError(
        "The lens's last layer doesn't give this run's real logits, so its other layers can't be trusted. "
        "Something after the last block was changed for this run only, depends on the position, or is random "
        "(train mode). Move the change before the final norm, or make it for all positions with model.edit()."
    ) from cause
