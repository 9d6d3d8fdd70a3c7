"""Fit each engine's host costs and the steps' intervals to published runs, and write opperf_ml/llm/engines.json.

    python experiments/fit_engines.py

It prints the errors of that fit, and those with each model left out of it in turn.
"""

import json
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from published import Published, published
from scipy.optimize import least_squares

from opperf_ml.llm import engine
from opperf_ml.llm.engine import HostCosts

# Where no run bears on a cost it stays near these, in microseconds. Ascend hosts are mostly slower ARM cores.
PRIORS = {"nvidia": HostCosts(300, 5, 10, 2, 30), "ascend": HostCosts(1000, 15, 100, 20, 120)}
_NOISE = 0.05
_PRIOR_WIDTH = 1.0  # In natural logarithms.


def fit_costs(rows: Sequence[Published], prior: HostCosts) -> HostCosts:
    """A model's rows share its errors, so together they count as the root of their number."""
    models = [(row.model, row.table) for row in rows]
    weights = np.array([models.count(each) for each in models]) ** -0.25

    def residuals(logs: np.ndarray) -> np.ndarray:
        errors = [
            np.log(row.predicted_us(HostCosts(*np.exp(logs))) / row.measured_us) / _NOISE
            for row in rows
        ]
        softened = np.array(errors) * np.sqrt(2 / (1 + np.sqrt(1 + np.square(errors))))
        return np.concatenate([weights * softened, (logs - np.log(prior)) / _PRIOR_WIDTH])

    return HostCosts(
        *(float(f"{each:.3g}") for each in np.exp(least_squares(residuals, np.log(prior)).x))
    )


def log_errors(rows: Sequence[Published], leaving_out: bool) -> np.ndarray:
    fits = {}
    for row in rows:
        if row.engine and (key := (row.engine, row.vendor, leaving_out and row.model)) not in fits:
            own = [
                each
                for each in rows
                if (each.engine, each.vendor) == key[:2] and each.model != key[2]
            ]
            fits[key] = fit_costs(own, PRIORS[row.vendor])
    costs = (
        fits.get((row.engine, row.vendor, leaving_out and row.model), HostCosts()) for row in rows
    )
    return np.log(
        [row.predicted_us(each) / row.measured_us for row, each in zip(rows, costs, strict=True)]
    )


def main() -> None:
    rows, hosts = published(), defaultdict(dict)
    for name, vendor in sorted({(row.engine, row.vendor) for row in rows if row.engine}):
        own = [row for row in rows if (row.engine, row.vendor) == (name, vendor)]
        hosts[name][vendor] = fit_costs(own, PRIORS[vendor])._asdict()
    fitted, left_out, scales = log_errors(rows, False), log_errors(rows, True), {}
    tables, vendors = (
        np.array([getattr(row, name) for row in rows]) for name in ("table", "vendor")
    )
    print("| Rows | Count | MAPE | With its model left out |\n|---|---|---|---|")
    for vendor in PRIORS:
        for table in ("steps", "serving"):
            own = (vendors == vendor) & (tables == table)
            figures = (
                f"{100 * np.abs(np.expm1(errors[own])).mean():.1f}" for errors in (fitted, left_out)
            )
            print(f"| {table}, {vendor} | {own.sum()} | {' | '.join(figures)} |")
        # A Laplace scale is the mean size of the errors. A user's model is somewhere between fitted and left out.
        scale = np.abs([fitted, left_out])[:, (vendors == vendor) & (tables == "steps")].mean()
        scales |= {row.generation: float(f"{scale:.3g}") for row in rows if row.vendor == vendor}
    engine.FITTED.write_text(
        json.dumps({"hosts": hosts, "scales": scales}, indent=2, sort_keys=True) + "\n"
    )


if __name__ == "__main__":
    main()
