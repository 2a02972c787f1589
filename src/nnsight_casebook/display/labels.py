"""Labels beside points, each put where it covers nothing else."""

from collections.abc import Iterable
from itertools import product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from . import canvas

_DIRECTIONS = ((1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, 1), (1, -1), (-1, -1))
_DISTANCES = (6, 14, 24, 36)


def label_points(ax: Axes, labelled: Iterable[tuple[str, float, float]], points: np.ndarray) -> None:
    """Label in order, clear of ``points`` and of other text. A label with no free place is left out."""
    canvas.settle(ax)
    pixels = ax.figure.dpi / 72
    taken = [text.get_window_extent() for text in ax.texts if text.get_text()]
    taken += [Bbox([centre, centre]).padded(3 * pixels) for centre in ax.transData.transform(points)]
    frame = ax.get_window_extent()
    for text, x, y in labelled:
        ruler = ax.text(x, y, text, size=canvas.SMALL)
        half = np.divide(ruler.get_window_extent().size, 2) + pixels
        ruler.remove()
        anchor = ax.transData.transform((x, y))
        for distance, direction in product(_DISTANCES, np.array(_DIRECTIONS)):
            offset = direction * (half + distance * pixels / np.hypot(*direction))
            box = Bbox([anchor + offset - half, anchor + offset + half])
            if frame.contains(*box.min) and frame.contains(*box.max) and not box.count_overlaps(taken):
                leader = {"arrowstyle": "-", "color": canvas.GREY, "linewidth": 0.5, "shrinkA": 0}
                ax.annotate(
                    text,
                    (x, y),
                    tuple(offset / pixels),
                    textcoords="offset points",
                    ha="center",
                    va="center",
                    size=canvas.SMALL,
                    arrowprops=leader if distance > _DISTANCES[0] else None,
                    bbox={"facecolor": "none", "edgecolor": "none", "pad": 1},
                    in_layout=False,
                )
                taken.append(box)
                break
