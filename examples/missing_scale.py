"""Catch a missing 1/√d_k in a hand-written model, before any training. It needs no download."""

import matplotlib.pyplot as plt
import torch
from nnsight import NNsight
from torch import Tensor, nn

from nnsight_casebook import Casebook

VOCABULARY, WIDTH, HEADS = 100, 256, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 512), nn.GELU(), nn.Linear(512, WIDTH))

    def forward(self, stream: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(stream)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-2, -1)  # The slip: this should be divided by √d_k.
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        mixed = scores.masked_fill(future, -torch.inf).softmax(-1) @ v
        stream = stream + self.out(mixed.transpose(1, 2).flatten(2))
        return stream + self.mlp(stream)


torch.manual_seed(0)
module = nn.Sequential(
    nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), Block(), nn.Linear(WIDTH, VOCABULARY)
)

# With no tokenizer, one example shows the probe how to call the model.
book = Casebook(NNsight(module), example=torch.randint(VOCABULARY, (1, 12)))
check = book.scale_check()
print(check)
check.plot(kind="entropy")
plt.savefig("missing-scale.png", dpi=150)
