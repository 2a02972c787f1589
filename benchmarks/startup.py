"""What importing this package and opening a book add to nnsight's own import and load."""

import time

start = time.perf_counter()
import nnsight  # noqa: E402

imported = time.perf_counter()
from nnsight_casebook import Casebook, Task, tasks  # noqa: E402, F401

added = time.perf_counter()
model = nnsight.TransformersModel("openai-community/gpt2", task="text-generation", dispatch=True)
loaded = time.perf_counter()
Casebook(model)
opened = time.perf_counter()

for step, ours, theirs in (
    ("import", added - imported, imported - start),
    ("load", opened - loaded, loaded - added),
):
    print(f"nnsight's {step}: {theirs:.2f} s. This package adds {ours:.2f} s, or {ours / theirs:.0%}.")
