"""XGBoost on a log residual, and its conversion to flat arrays."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xgboost

from opperf_ml.bundle.trees import Trees
from opperf_ml.compiled.vectors import DEPTH, SPLITS

TREES = 256
DEFAULTS = {
    "eta": 0.04,
    "subsample": 0.7,
    "colsample_bynode": 0.3,
    "min_child_weight": 1.0,
    "reg_lambda": 3.0,
    "huber_slope": 0.05,
}
_FIXED = {
    "objective": "reg:pseudohubererror",
    "tree_method": "hist",
    "max_depth": DEPTH,
    "max_bin": 128,
    "base_score": 0.0,
    "max_delta_step": 0.5,  # The Huber loss is nearly flat far out, where a Newton step would overshoot.
    "nthread": 1,  # The same trees on any machine; folds run side by side instead.
}


def boost(
    inputs: np.ndarray, residuals: np.ndarray, settings: Mapping[str, Any], seed: int
) -> xgboost.Booster:
    parameters = {**_FIXED, **{name: settings[name] for name in DEFAULTS}, "seed": seed}
    return xgboost.train(parameters, xgboost.DMatrix(inputs, residuals, nthread=1), TREES)


def flatten(booster: xgboost.Booster) -> Trees:
    dumped = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    trees = Trees.blank(len(dumped))
    for index, tree in enumerate(dumped):
        pending = [(0, 0)]  # (XGBoost's node, ours)
        while pending:
            theirs, ours = pending.pop()
            value = tree["split_conditions"][theirs]  # A threshold, or at a leaf its output.
            if ours >= SPLITS:
                trees.leaves[index, ours - SPLITS] = value
                continue
            children = (tree["left_children"][theirs], tree["right_children"][theirs])
            if children[0] < 0:
                children = (theirs, theirs)  # A shallow leaf fills the whole subtree below it.
            else:
                trees.columns[index, ours], trees.thresholds[index, ours] = (
                    tree["split_indices"][theirs],
                    value,
                )
            pending += [(children[0], 2 * ours + 1), (children[1], 2 * ours + 2)]
    return trees
