"""Fit what vLLM holds beside weights and cache to its start-up logs.

    python experiments/fit_memory.py

For Ascend and for GPUs it prints the costs to write into opperf_ml/llm/backends/memory_rules.py.
Then it prints each model's error in the room for the KV cache: with the shipped costs, and with
costs fitted to the other models alone. Rough logs inform the fit, but are not scored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from public_data import data_folder
from scipy.optimize import least_squares

from opperf_ml.hardware import find_profile
from opperf_ml.hardware.profile import GIB
from opperf_ml.llm.backends.memory_rules import MemoryCosts
from opperf_ml.llm.config import read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.memory import Memory, memory_of
from opperf_ml.llm.options import DeploymentOptions

# The costs that are fitted, and round guesses at which each stays where no log bears on it.
GUESSES = {
    "ascend": {"runtime_gib": 0.5, "dispatch_gib": 1, "graph_layer_mib": 10, "encoder_copies": 8},
    "gpu": {"runtime_gib": 0.5, "library_gib": 1, "sampler_copies": 2},
}
OPTION_TYPES = {"tp": int, "ep": int, "speculative_tokens": int, "dtype": str, "kv_dtype": str}
LIMIT_TYPES = {"memory_share": float, "max_batch_tokens": int}
NOISE_GIB = 0.5  # Versions of the engine differ by about this much. Larger errors count linearly.
GUESS_WEIGHT_GIB = 0.01  # What a cost pays for being twice its guess.

Row = dict[str, Any]


@dataclass(frozen=True)
class Log:
    """One log, with our figures for it as a linear function of the costs, near the shipped ones."""

    row: Row
    memory: Memory
    shipped: np.ndarray
    errors_gib: np.ndarray  # In each of `figures_gib`; NaN where the log lacks it.
    slopes: np.ndarray  # [figures, costs]

    def errors_with(self, costs: np.ndarray) -> np.ndarray:
        return self.errors_gib + self.slopes @ (costs - self.shipped)

    def kv_error_gib(self, costs: np.ndarray) -> float:
        added_gib = self.slopes[-1] @ (costs - self.shipped)
        return self.memory.kv_bytes / GIB - added_gib - self.row["kv_gib"]


def cells(row: Row, types: dict[str, type]) -> dict[str, Any]:
    return {name: as_type(row[name]) for name, as_type in types.items() if pd.notna(row[name])}


def figures_gib(memory: Memory) -> np.ndarray:
    """The activations, the memory outside torch, and all that is held beside weights and cache."""
    activations, buffers, graphs = (
        sum(part.size_bytes for part in memory.parts if part.kind == kind) / GIB
        for kind in ("activations", "buffers", "graphs")
    )
    return np.array([activations, buffers, activations + buffers + graphs])


def read_log(row: Row, names: Sequence[str]) -> Log:
    config = read_config(data_folder() / f"steps/configs/{row['model']}.json")
    options = DeploymentOptions(engine="vllm", **cells(row, OPTION_TYPES))
    deployment = Deployment.of(config, find_profile(row["hardware"]), options)
    rules = deployment.backend.memory_rules

    def memory_with(costs: MemoryCosts) -> Memory:
        backend = replace(deployment.backend, memory_rules=replace(rules, costs=costs))
        return memory_of(replace(deployment, backend=backend), **cells(row, LIMIT_TYPES))

    memory = memory_with(rules.costs)
    shipped = np.array([getattr(rules.costs, name) for name in names])
    slopes = [
        figures_gib(memory_with(rules.costs._replace(**{name: cost + 1}))) - figures_gib(memory)
        for name, cost in zip(names, shipped, strict=True)
    ]
    held_gib = row["total_gib"] * memory.memory_share - row["weights_gib"] - row["kv_gib"]
    errors_gib = figures_gib(memory) - [row["activation_gib"], row["non_torch_gib"], held_gib]
    return Log(row, memory, shipped, errors_gib, np.transpose(slopes))


def fit(logs: Sequence[Log], guesses: np.ndarray) -> np.ndarray:
    def residuals(costs: np.ndarray) -> np.ndarray:
        errors = np.concatenate([log.errors_with(costs) for log in logs])
        return np.append(errors[~np.isnan(errors)], GUESS_WEIGHT_GIB * (costs / guesses - 1))

    return least_squares(residuals, guesses, bounds=(0, np.inf), loss="huber", f_scale=NOISE_GIB).x


def report(vendor: str, rows: pd.DataFrame) -> None:
    names = list(GUESSES[vendor])
    guesses = np.array(list(GUESSES[vendor].values()), float)
    logs = [read_log(row, names) for row in rows.to_dict("records")]
    costs = zip(names, fit(logs, guesses), strict=True)
    print(f"{vendor}: {', '.join(f'{name}={cost:.3g}' for name, cost in costs)}")

    scores = []
    for log in logs:
        if log.row["rough"]:
            continue
        others = [other for other in logs if other.row["model"] != log.row["model"]]
        score = {
            "model": log.row["model"],
            "weights_pct": 100 * (log.memory.weights_bytes / GIB / log.row["weights_gib"] - 1),
            "kv_gib": log.kv_error_gib(log.shipped),
            "kv_gib_left_out": log.kv_error_gib(fit(others, guesses)),
        }
        scores.append(score)
    errors = pd.DataFrame(scores).set_index("model")
    by_model = errors.groupby("model").mean()
    by_model.loc["mean absolute error of the logs"] = errors.abs().mean()
    print(by_model.round(2).to_string(na_rep=""), end="\n\n")


def main() -> None:
    rows = pd.read_csv(data_folder() / "steps/memory.csv")
    # This log is of a model with an encoder, and its config has none.
    rows = rows[~rows.note.str.startswith("config is the language model's", na=False)]
    on_ascend = rows.hardware.str.startswith("ascend")
    report("ascend", rows[on_ascend])
    report("gpu", rows[~on_ascend])


if __name__ == "__main__":
    main()
