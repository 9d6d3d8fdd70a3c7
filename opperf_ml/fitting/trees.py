"""Boosted trees on a log residual, and their conversion from XGBoost's form to flat arrays.

A kernel's time jumps where its tiling changes, which a smooth trend cannot follow and trees can.
The Huber loss keeps a wild row from getting a leaf of its own.
"""

import json
from collections.abc import Mapping
from typing import TypedDict

import numpy as np
import xgboost

from opperf_ml.bundle.trees import Trees
from opperf_ml.compiled.vectors import DEPTH, SPLITS
from opperf_ml.core.constants import assumed, fitted

TREES = fitted(
    256,
    "The number of boosted trees unless fewer do as well, chosen while the method was developed on "
    "the public tables.",
)
DEFAULTS = fitted(
    {
        "eta": 0.04,
        "subsample": 0.7,
        "colsample_bynode": 0.3,
        "min_child_weight": 1.0,
        "reg_lambda": 3.0,
        "huber_slope": 0.05,
    },
    "XGBoost's settings unless tuning finds clearly better ones, chosen while the method was "
    "developed on the public tables.",
)
_LARGEST_LEAF_STEP = assumed(
    0.5, "The Huber loss is nearly flat far out, where an unbounded Newton step would overshoot."
)
_UNTUNED = {
    "objective": "reg:pseudohubererror",
    "tree_method": "hist",
    "max_depth": DEPTH,
    "max_bin": 128,
    "base_score": 0.0,
    "max_delta_step": _LARGEST_LEAF_STEP,
    "nthread": 1,  # This gives the same trees on any machine. Folds run side by side instead.
}
_NO_CHILD = -1


class _DumpedTree(TypedDict):
    """One tree of XGBoost's JSON. Each list has a value for each node."""

    left_children: list[int]
    right_children: list[int]
    split_indices: list[int]
    split_conditions: list[float]  # A threshold, or at a leaf its output.


def boost(
    inputs: np.ndarray, residuals: np.ndarray, settings: Mapping[str, float], seed: int
) -> xgboost.Booster:
    """Fit trees to the residuals. Of the `settings`, it reads "trees" and those of `DEFAULTS`."""
    tuned = {name: settings[name] for name in DEFAULTS}
    parameters = {**_UNTUNED, **tuned, "seed": seed}
    count = int(settings.get("trees", TREES))
    return xgboost.train(parameters, xgboost.DMatrix(inputs, residuals, nthread=1), count)


def with_count(settings: Mapping[str, float], count: int) -> dict[str, float]:
    """Settings for `count` trees in place of TREES, whose larger steps go as far in all."""
    return {**settings, "trees": count, "eta": settings["eta"] * (TREES / count)}


def flatten(booster: xgboost.Booster) -> Trees:
    """The booster's trees as complete binary trees, which compiled code walks without branches."""
    model = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]
    flat = Trees.blank(len(model["trees"]))
    for number, tree in enumerate(model["trees"]):
        _copy_tree(tree, flat, number)
    return flat


def _copy_tree(tree: _DumpedTree, flat: Trees, number: int) -> None:
    pending = [(0, 0)]  # XGBoost's node, and its place in the complete tree.
    while pending:
        node, place = pending.pop()
        if place >= SPLITS:
            flat.leaves[number, place - SPLITS] = tree["split_conditions"][node]
            continue
        if tree["left_children"][node] == _NO_CHILD:
            left = right = node  # A shallow leaf fills the whole subtree below it.
        else:
            left = tree["left_children"][node]
            right = tree["right_children"][node]
            flat.columns[number, place] = tree["split_indices"][node]
            flat.thresholds[number, place] = tree["split_conditions"][node]
        pending.append((left, 2 * place + 1))
        pending.append((right, 2 * place + 2))
