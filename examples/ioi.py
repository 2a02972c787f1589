"""Find the heads with which GPT-2 names the indirect object, and what feeds the name movers."""

import matplotlib.pyplot as plt
import torch
from nnsight import TransformersModel

from nnsight_casebook import Casebook, tasks

model = TransformersModel("openai-community/gpt2", task="text-generation", dispatch=True, dtype=torch.float32)
book = Casebook(model)
task = tasks.ioi(model.tokenizer, n=8)
print(task, end="\n\n")

heads = book.recovery(task)
print(heads, end="\n\n")
heads.plot()
plt.savefig("ioi-heads.png", dpi=150)
heads.to_netcdf("ioi-heads.nc")  # nnsight_casebook.load reads it back, with no model.

# The S-inhibition heads tell the name movers where not to look.
queries = [f"{head}.q" for head in tasks.IOI_HEADS["name mover"]]
print(book.paths(task, to=queries))
