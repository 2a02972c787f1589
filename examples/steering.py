"""Steer GPT-2 from "terrible" to "great", watch it through the lens, and measure how well it works."""

import matplotlib.pyplot as plt
import torch
from nnsight import TransformersModel

from nnsight_casebook import Casebook, Task

model = TransformersModel("openai-community/gpt2", task="text-generation", dispatch=True, dtype=torch.float32)
book = Casebook(model)
LAYER = 8
LIKED, DISLIKED = "I loved the {}. It was really", "I hated the {}. It was really"


def mean_state(template: str) -> torch.Tensor:
    with model.trace([template.format(thing) for thing in ("film", "meal", "song", "trip")]):
        state = model.transformer.h[LAYER].input[:, -1].mean(0).save()
    return state.detach()


direction = mean_state(LIKED) - mean_state(DISLIKED)


def steer() -> None:
    model.transformer.h[LAYER].input[:, -1] += direction


# The lens is one more line in the trace, and sees the steering.
prompt = DISLIKED.format("book")
with model.trace(prompt) as tracer:
    steered = book.logit_lens(tracer, target=" great", foil=" terrible")
    steer()
print(book.logit_lens(prompt, target=" great", foil=" terrible"), steered, sep="\n\n", end="\n\n")
steered.plot()
plt.savefig("steering-lens.png", dpi=150)

# On things that the direction never saw: how much of the way from "hated" to "loved" does it go?
things = ("book", "show", "game", "hotel", "class", "party", "car", "play")
task = Task(
    [LIKED.format(one) for one in things], [DISLIKED.format(one) for one in things], " great", " terrible"
)
print(book.evaluate(task, steer))
