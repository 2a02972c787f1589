"""Pack the runs of a sweep into batches that waste little work."""

from collections.abc import Callable, Iterator

import numpy as np


class Batch:
    """Rows that start together: at layer ``start``, and after the first ``cut`` positions."""

    def __init__(self, variants: np.ndarray, trials: np.ndarray, start: int, cut: int) -> None:
        self.variants, self.trials, self.start, self.cut = variants, trials, start, cut


def pack(
    starts: np.ndarray,
    cuts: np.ndarray,
    layers: int,
    length: int,
    overhead: int,
    capacity: Callable[[int], int],
) -> Iterator[Batch]:
    """Batches for every [variant, trial] whose cut is not negative.

    A batch starts at the lowest layer and the earliest position of its rows, so unlike rows join only
    where that wastes less than a pass of their own costs: ``overhead`` tokens' work in each block.
    """
    variants, trials = np.nonzero(cuts >= 0)
    order = np.lexsort((cuts[variants, trials], starts[variants]))
    variants, trials = variants[order], trials[order]
    kinds, counts = np.unique(starts[variants] * (length + 1) + cuts[variants, trials], return_counts=True)

    def cost(start: int, cut: int, rows: int) -> float:
        passes = -(-rows // capacity(cut))
        return (layers - start) * rows * (length - cut) + passes * overhead * (layers - start + 2)

    groups: list[tuple[int, int, int]] = []
    for kind, rows in zip(kinds.tolist(), counts.tolist(), strict=True):
        start, cut = divmod(kind, length + 1)
        if groups:
            joined = (groups[-1][0], min(groups[-1][1], cut), groups[-1][2] + rows)
            if cost(*joined) <= cost(*groups[-1]) + cost(start, cut, rows):
                groups[-1] = joined
                continue
        groups.append((start, cut, rows))

    done = 0
    for _, cut, rows in groups:
        for part in np.array_split(np.arange(done, done + rows), -(-rows // capacity(cut))):
            these, those = variants[part], trials[part]
            yield Batch(these, those, int(starts[these].min()), int(cuts[these, those].min()))
        done += rows
