"""GPT-2's head sweep as it is usually written in nnsight: one trace for each head."""

import nnsight
import numpy as np
import torch

from .jobs import Inputs

HEADS, SIZE = 12, 64


class Tool:
    def __init__(self, repo: str, device: str) -> None:
        self.model = nnsight.TransformersModel(repo, task="text-generation", dispatch=True, device=device)
        self.blocks = list(self.model.transformer.h)
        torch.set_grad_enabled(False)

    def use(self, inputs: Inputs, sample: int | None) -> None:
        self.inputs, self.scaled = inputs, 1.0

    def clean_heads(self, **options: int) -> list[torch.Tensor]:
        found = []
        with self.model.trace(self.inputs.clean, **options):
            for block in self.blocks:
                found.append(block.attn.c_proj.input)
        return found

    def heads(self) -> np.ndarray:
        scores = []
        for block, clean in zip(self.blocks, self.clean_heads(), strict=True):
            for head in range(HEADS):
                span = slice(head * SIZE, (head + 1) * SIZE)
                with self.model.trace(self.inputs.corrupt):
                    block.attn.c_proj.input[..., span] = clean[..., span]
                    scores.append(self.inputs.margins(self.model.output.logits[:, -1]).mean().item())
        return np.array(scores)
