"""The two loads on which scheduling and routing are compared, as columns for `simulate`."""

import csv

import numpy as np
from public_data import data_folder

TPOT_TARGET_MS = 50.0


def mixed(requests: int, seed: int) -> dict[str, np.ndarray]:
    """Nine prompts in ten are of about 500 tokens, and the tenth has 8,000 to 24,000."""
    rng = np.random.default_rng([seed, 10])
    short_tokens = rng.lognormal(np.log(500), 0.6, requests).clip(16, 4000)
    long_tokens = rng.uniform(8000, 24_000, requests)
    is_long = rng.permutation(requests) < requests / 10
    input_tokens = np.where(is_long, long_tokens, short_tokens).astype(np.int64)
    return {
        "input_tokens": input_tokens,
        "output_tokens": rng.lognormal(np.log(200), 0.6, requests).clip(2, 2000).astype(np.int64),
        "ttft_target_ms": 1000 + 0.5 * input_tokens,
        "tpot_target_ms": np.full(requests, TPOT_TARGET_MS),
    }


def azure(requests: int, seed: int) -> dict[str, np.ndarray]:
    """The lengths are drawn from Azure's log of conversations."""
    with open(data_folder() / "traces/azure_conv.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    drawn = [rows[place] for place in np.random.default_rng([seed, 11]).choice(len(rows), requests)]
    return {
        "input_tokens": np.array([int(row["ContextTokens"]) for row in drawn]),
        "output_tokens": np.array([int(row["GeneratedTokens"]) for row in drawn]),
        "ttft_target_ms": np.full(requests, 2000.0),
        "tpot_target_ms": np.full(requests, TPOT_TARGET_MS),
    }
