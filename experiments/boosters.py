"""Our stored trees as an XGBoost model again, so that both can be timed on the same trees.

Ours are complete binary trees, in which node i has the children 2i + 1 and 2i + 2. A shallow leaf
is repeated down to the last level. XGBoost gets the trees with those repeats pruned.
"""

import json
from typing import Any

import numpy as np
import xgboost

from opperf_ml.bundle.trees import Trees
from opperf_ml.compiled.vectors import SPLITS

# XGBoost's marks, in its JSON format.
_NO_PARENT = 2**31 - 1
_NO_CHILD = -1


def as_booster(trees: Trees, input_count: int) -> xgboost.Booster:
    """Train a placeholder with as many trees, and put our nodes in place of its own."""
    no_data = xgboost.DMatrix(np.zeros((2, input_count)), [0, 0])
    placeholder = xgboost.train({"base_score": 0}, no_data, num_boost_round=len(trees.leaves))
    model = json.loads(placeholder.save_raw("json"))
    for number, tree in enumerate(model["learner"]["gradient_booster"]["model"]["trees"]):
        tree.update(_pruned_nodes(trees, number))
        node_count = len(tree["parents"])
        tree["tree_param"]["num_nodes"] = str(node_count)
        for unused in ("default_left", "split_type"):
            tree[unused] = [0] * node_count
        for unused in ("base_weights", "loss_changes", "sum_hessian"):
            tree[unused] = [0.0] * node_count
    return xgboost.Booster(model_file=bytearray(json.dumps(model).encode()))


def _pruned_nodes(trees: Trees, number: int) -> dict[str, list[Any]]:
    """Walk one tree breadth first, and return XGBoost's arrays for the nodes that matter."""
    our_nodes = [0]  # It grows as it is walked. A node's place in it is its number for XGBoost.
    parents = [_NO_PARENT]
    left_children = []
    conditions = []  # A split's threshold, or a leaf's value.
    columns = []
    for place, node in enumerate(our_nodes):
        leaves = _leaves_below(trees.leaves[number], node)
        if leaves.min() == leaves.max():
            left_children.append(_NO_CHILD)
            conditions.append(float(leaves[0]))
            columns.append(0)
        else:
            left_children.append(len(our_nodes))
            conditions.append(float(trees.thresholds[number, node]))
            columns.append(int(trees.columns[number, node]))
            our_nodes += [2 * node + 1, 2 * node + 2]
            parents += [place, place]
    return {
        "parents": parents,
        "left_children": left_children,
        "right_children": [_NO_CHILD if left == _NO_CHILD else left + 1 for left in left_children],
        "split_conditions": conditions,
        "split_indices": columns,
    }


def _leaves_below(leaves: np.ndarray, node: int) -> np.ndarray:
    leftmost = rightmost = node
    while leftmost < SPLITS:
        leftmost = 2 * leftmost + 1
        rightmost = 2 * rightmost + 2
    return leaves[leftmost - SPLITS : rightmost - SPLITS + 1]
