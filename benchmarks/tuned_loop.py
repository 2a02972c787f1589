"""The same sweep as an expert writes it: a layer's heads in one batch, blocks skipped, the prefix reused."""

import copy

import numpy as np
import torch

from . import usual_loop
from .usual_loop import HEADS, SIZE


class Tool(usual_loop.Tool):
    def heads(self) -> np.ndarray:
        inputs, model, states, scores = self.inputs, self.model, [], []
        cut = int((inputs.clean != inputs.corrupt).any(0).nonzero()[0])
        clean = self.clean_heads(logits_to_keep=1)
        with model.trace(inputs.corrupt, logits_to_keep=1):
            for block in self.blocks:
                states.append(block.input[:, cut:].repeat(HEADS, 1, 1))
        prefix = model.transformer(inputs.corrupt[:, :cut], use_cache=True)[1]
        prefix.reorder_cache(torch.arange(len(inputs.clean)).repeat(HEADS))
        suffix, mask = (
            inputs.corrupt[:, cut:].repeat(HEADS, 1),
            torch.ones_like(inputs.corrupt).repeat(HEADS, 1),
        )
        for layer, block in enumerate(self.blocks):
            with model.trace(
                suffix, attention_mask=mask, past_key_values=copy.deepcopy(prefix), logits_to_keep=1
            ):
                for lower in self.blocks[:layer]:
                    lower.skip(states[layer])
                by_head = block.attn.c_proj.input.unflatten(0, (HEADS, -1))
                for head in range(HEADS):
                    span = slice(head * SIZE, (head + 1) * SIZE)
                    by_head[head, ..., span] = clean[layer][:, cut:, span]
                scores += (
                    inputs.margins(model.output.logits[:, -1].unflatten(0, (HEADS, -1))).mean(1).tolist()
                )
        return np.array(scores)
