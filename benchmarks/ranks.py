"""GPT-2's head sweep on however many ranks torchrun starts, with one thread each."""

import time

import torch
import torch.distributed as dist

from .casebook import Tool
from .jobs import GPT2, Job, make_inputs

torch.set_num_threads(1)
tool = Tool(GPT2, "cpu", distributed=True)
for pairs in (2, 32):  # The first is a warm-up.
    tool.use(make_inputs(Job("", "heads", pairs=pairs), seed=7), None)
    start = time.perf_counter()
    scores = tool.heads()
if dist.get_rank() == 0:
    print(
        f"{dist.get_world_size()} rank(s): {time.perf_counter() - start:.1f} s; mean score "
        f"{scores.mean():.5f}"
    )
dist.destroy_process_group()
