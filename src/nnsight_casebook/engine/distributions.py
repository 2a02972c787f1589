"""Statistics of many next-token distributions, from logits that come a tile at a time."""

from collections.abc import Iterable

import torch

Tile = tuple[int, torch.Tensor]
"""The first token's id, and [place, layer, token] logits, which are overwritten."""

_BLOCK = 64


def summarize(
    tiles: Iterable[Tile], picked: torch.Tensor, tokens: torch.Tensor, reference: torch.Tensor, top: int
) -> dict[str, torch.Tensor]:
    """Log-probabilities of the picked logits, the first one's rank, entropy, KL and the top tokens.

    ``reference`` is the [place, 1, vocabulary] log-probabilities that KL is measured from.
    """
    picked, weights = picked.float(), reference.exp()
    target, sums, leaders, scratch = picked[..., :1], [], [], torch.empty(0)
    for start, tile in tiles:
        tile, width = tile.float(), tile.shape[-1]
        scratch = scratch if scratch.shape == tile.shape else torch.empty_like(tile)
        # The target's own entry may round above the separately computed one, and must not outrank it.
        column = (tokens[:, :1, None] - start).expand_as(target)
        itself = (tile.gather(-1, column.clamp(0, width - 1)) > target) & (column >= 0) & (column < width)
        above = torch.gt(tile, target, out=scratch).sum(-1) - itself[..., 0].float()
        values, ids = _largest(tile, top)
        leaders.append((values, ids + start))
        peak, here = values[..., :1], weights[..., start : start + width]
        tile.sub_(peak)
        cross = (tile @ here.mT)[..., 0]
        mass = torch.exp(tile, out=scratch).sum(-1)
        moment = scratch.mul_(tile).sum(-1)
        sums.append(torch.stack([peak[..., 0], mass, moment, cross, here.sum(-1).expand_as(mass), above]))
    peak, mass, moment, cross, weight, above = torch.stack(sums, -1).cpu().double()
    normalizer = (peak + mass.log()).logsumexp(-1, keepdim=True)
    shift = peak - normalizer
    own_entropy = -(weights * reference).sum(-1).cpu().double()
    values, order = torch.cat([values for values, _ in leaders], -1).topk(top)
    return {
        "logprob": (picked.cpu() - normalizer).clamp(max=0),
        "rank": above.sum(-1) + 1,
        "entropy": (-(shift.exp() * (moment + shift * mass)).sum(-1)).clamp(min=0),
        "kl": (-own_entropy - (cross + weight * shift).sum(-1)).clamp(min=0),
        "top_id": torch.cat([ids for _, ids in leaders], -1).gather(-1, order).cpu(),
        "top_prob": (values.cpu() - normalizer).exp(),
    }


def _largest(tile: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """``topk``, which is slow, on only those blocks of the tile whose maxima make the cut."""
    whole = tile.shape[-1] // _BLOCK * _BLOCK
    if whole <= 2 * count * _BLOCK:
        return tile.topk(min(count, tile.shape[-1]))
    blocks = tile[..., :whole].unflatten(-1, (-1, _BLOCK))
    best = blocks.amax(-1).topk(count, sorted=False).indices
    candidates = blocks.gather(-2, best[..., None].expand(*best.shape, _BLOCK)).flatten(-2)
    values, at = torch.cat([candidates, tile[..., whole:]], -1).topk(count)
    inside = best.gather(-1, (at // _BLOCK).clamp(max=count - 1)) * _BLOCK + at % _BLOCK
    return values, torch.where(at < count * _BLOCK, inside, at - count * _BLOCK + whole)
