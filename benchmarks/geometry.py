"""Time `theory.geometry` beside a blocked Gram product, and measure its peak memory.

Run it as `python benchmarks/geometry.py`. It exits with an error if the summed overlaps take more than a
tenth of the Gram product's time, or the process grows beyond 1 GB.
"""

import argparse
import resource
import sys
import timeit

import numpy as np
import torch

from nnsight_casebook import theory


def gram_overlaps(directions: torch.Tensor, block: int = 1024) -> np.ndarray:
    """The summed squared overlaps the usual way, a block of the Gram matrix's rows at a time."""
    unit = torch.nn.functional.normalize(directions, dim=1)
    return torch.cat([(rows @ unit.T).square_().sum(dim=1) - 1 for rows in unit.split(block)]).numpy()


def peak_gigabytes() -> float:
    # macOS counts in bytes, and Linux in kibibytes.
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, default=24_576)
    parser.add_argument("--dims", type=int, default=768)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)
    directions = torch.randn(options.features, options.dims)
    rates = torch.rand(options.features) / 100
    print(f"{options.features} × {options.dims}, float32, {torch.get_num_threads()} threads")

    at_start = peak_gigabytes()
    found = theory.geometry(directions, rates)
    # Read before the baseline runs, since a peak never comes down.
    peak = peak_gigabytes()
    np.testing.assert_allclose(found.overlap, gram_overlaps(directions), rtol=1e-4, atol=1e-5)

    methods = {
        "blocked Gram product, overlaps only": lambda: gram_overlaps(directions),
        "geometry, no neighbours": lambda: theory.geometry(directions, 0.005, neighbours=False),
        "the same with a rate for each feature": lambda: theory.geometry(directions, rates, neighbours=False),
        "geometry, with neighbours": lambda: theory.geometry(directions, 0.005),
    }
    # The methods take turns, so that a busy spell on the machine falls on all of them.
    best = np.min(
        [[timeit.timeit(work, number=1) for work in methods.values()] for _ in range(options.repeats)], axis=0
    )
    for name, seconds in zip(methods, best, strict=True):
        print(f"{name:<40}{seconds:7.2f} s")
    gram, ours = best[:2]
    print(f"The summed overlaps agree, and are {gram / ours:.1f} times as fast.")
    print(f"Peak memory {peak:.2f} GB, of which {at_start:.2f} GB was Python, torch and the input.")
    if ours > gram / 10 or peak > 1:
        sys.exit("Missed a target: a tenth of the Gram product's time, and 1 GB.")


if __name__ == "__main__":
    main()
