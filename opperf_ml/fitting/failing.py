"""Learning where a kernel fails: a decision tree parts the shapes that failed from the others."""

import numpy as np

from opperf_ml.bundle.failing import coordinates
from opperf_ml.core.fields import LARGEST_SIZE, Size
from opperf_ml.ops import Family


def failing_boxes(family: Family, worked: np.ndarray, failed: np.ndarray) -> np.ndarray:
    """Return boxes that hold the `failed` rows of codes, and none of those that `worked`.

    Along a size, a box reaches half-way to the shapes that worked. Along any other field it keeps
    to the values that failed, so that one variant's fault is not laid on the others.
    """
    from sklearn.tree import DecisionTreeClassifier

    worked_shapes = set(map(bytes, worked))
    failed = failed[[bytes(shape) not in worked_shapes for shape in failed]]
    points = coordinates(family, np.vstack([worked, failed]))
    if not len(failed):
        return np.empty((0, 2, points.shape[1]))
    has_failed = np.arange(len(points)) >= len(worked)
    # Sizes are split in logarithms. Ranks keep neighbours apart in the tree's single precision.
    levels = [np.unique(column) for column in points.T]
    ranks = np.column_stack(list(map(np.searchsorted, levels, points.T)))
    tree = DecisionTreeClassifier(criterion="entropy", random_state=0).fit(ranks, has_failed)

    settings = [place for place, field in enumerate(family.fields) if not isinstance(field, Size)]
    leaves = tree.apply(ranks)
    boxes = []
    for leaf in np.unique(leaves[has_failed]):
        inside = points[leaves == leaf]
        box = np.array([[0.0], [LARGEST_SIZE]]).repeat(points.shape[1], axis=1)
        nodes = tree.decision_path(ranks[leaves == leaf][:1]).indices
        for node in nodes[nodes != leaf]:
            column = tree.tree_.feature[node]
            cut = _value_at(levels[column], tree.tree_.threshold[node])
            is_below = inside[0, column] < cut
            box[int(is_below), column] = cut  # A later cut on a path is always the tighter.
        box[:, settings] = [inside[:, settings].min(axis=0), inside[:, settings].max(axis=0)]
        boxes.append(box)
    return np.array(boxes)


def _value_at(levels: np.ndarray, rank: float) -> float:
    """Return a value between the level at or below a rank and the next, half-way in logarithms."""
    below = int(rank)
    return float(np.sqrt((levels[below] + 1) * (levels[below + 1] + 1)) - 1)
