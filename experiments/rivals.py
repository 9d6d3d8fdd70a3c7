"""Other tools' ways to predict a latency, for `evidence` to compare with ours.

Each rival takes the known rows and the codes of the shapes to predict, and returns microseconds.
"""

import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from aiconfigurator_core.sdk import common, engine, operations, perf_database
from scipy.spatial import KDTree
from sklearn.ensemble import RandomForestRegressor

from opperf_ml.data.rows import Rows
from opperf_ml.exporters.aiconfigurator import write as write_aiconfigurator_system
from opperf_ml.exporters.predicted import PredictedGrid, Record
from opperf_ml.features import describe
from opperf_ml.fitting.baselines import interpolate_us
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family

Rival = Callable[[Family, Hardware, Rows, np.ndarray], np.ndarray]

_QUANTISATIONS = {"bf16": common.GEMMQuantMode.bfloat16, "w8a8": common.GEMMQuantMode.sq}
_NEAREST_ROWS = 4


def interpolation(family: Family, hardware: Hardware, known: Rows, codes: np.ndarray) -> np.ndarray:
    """Interpolate between the known rows of the same regime, which is msModeling's idea."""
    known_regimes = describe(family, hardware, known.codes).regimes
    regimes = describe(family, hardware, codes).regimes
    return interpolate_us(known, known_regimes, codes, regimes)


def forest(family: Family, hardware: Hardware, known: Rows, codes: np.ndarray) -> np.ndarray:
    """Fit a random forest, which is Vidur's idea, on log latency, which suits it better here."""
    regressor = RandomForestRegressor(n_estimators=100, random_state=0)
    regressor.fit(known.codes, np.log(known.latency_us))
    return np.exp(regressor.predict(codes))


def utilisation(family: Family, hardware: Hardware, known: Rows, codes: np.ndarray) -> np.ndarray:
    """Take the nearest rows' ratio of latency to ideal time, which is AIConfigurator's idea.

    It is strengthened here: the ideal time is a roofline plus the least known latency.
    """

    def ideal_us(of_codes: np.ndarray) -> np.ndarray:
        shapes = describe(family, hardware, of_codes)
        dtype = family.decode(of_codes[0])["dtype"]
        compute_us = shapes.flops / hardware.peak_flops_per_us(dtype)
        memory_us = shapes.bytes / hardware.chip().memory_rate
        return np.maximum(compute_us, memory_us) + known.latency_us.min()

    distances, nearest = KDTree(np.log1p(known.codes)).query(np.log1p(codes), k=_NEAREST_ROWS)
    log_ratios = np.log(known.latency_us / ideal_us(known.codes))
    log_ratio = np.average(log_ratios[nearest], axis=1, weights=1 / (distances + 1e-6))
    return ideal_us(codes) * np.exp(log_ratio)


class _MeasuredGrid(PredictedGrid):
    """Rows in the form that the exporter takes, without its mark that they are predicted."""

    def __iter__(self) -> Iterator[tuple[Record, float, str]]:
        for shape, latency_us, _ in super().__iter__():
            yield shape, latency_us, "measured"


def _as_grid(family: Family, known: Rows) -> _MeasuredGrid:
    return _MeasuredGrid(
        op=family.name,
        dtype=family.decode(known.codes[0])["dtype"],
        columns=_gemm_sizes(family, known.codes),
        latency_us=known.latency_us,
        source=np.full(len(known), "measured"),
    )


def _gemm_sizes(family: Family, codes: np.ndarray) -> dict[str, np.ndarray]:
    return {name: codes[:, family.names.index(name)].astype(int) for name in ("m", "n", "k")}


def aiconfigurator(
    family: Family, hardware: Hardware, known: Rows, codes: np.ndarray, mode: str
) -> np.ndarray:
    """Ask the real package, with only the known rows in its database. It takes one GEMM dtype."""
    logging.getLogger("aiconfigurator_core").setLevel(logging.ERROR)
    grid = _as_grid(family, known)
    sizes = _gemm_sizes(family, codes)
    times_ms = []
    with tempfile.TemporaryDirectory() as folder:
        write_aiconfigurator_system(Path(folder), [grid], hardware)
        database = perf_database.get_database_view(
            hardware.name.replace("-", "_"),
            "vllm",
            "0.24.0",
            systems_paths=folder,
            database_mode=mode,
            shared_layer=False,
        )
        ask = engine.EngineHandle.for_database(database, systems_path=folder).evaluate_ops_json
        for m, n, k in zip(sizes["m"], sizes["n"], sizes["k"], strict=True):
            gemm = operations.GEMM("gemm", 1.0, int(n), int(k), _QUANTISATIONS[grid.dtype])
            ops = engine.build_ops_json([gemm])
            [(_name, time_ms, *_)] = ask(ops, is_context=True, batch_size=1, s=1, x=int(m))
            times_ms.append(time_ms)
    return 1e3 * np.array(times_ms)


def whole_curves(family: Family, pool: Rows, budget: int, seed: int) -> Rows:
    """Spend a budget as a lookup table likes it spent: on whole sweeps of the tokens.

    The other fields' settings are taken in random order.
    """
    token_columns = [family.names.index(name) for name in family.tokens]
    settings = np.delete(pool.codes, token_columns, axis=1)
    _, curve_of_row = np.unique(settings, axis=0, return_inverse=True)
    turn_of_curve = np.random.default_rng(seed).permutation(curve_of_row.max() + 1)
    rows_in_turn = np.argsort(turn_of_curve[curve_of_row.ravel()], kind="stable")
    return pool[np.sort(rows_in_turn[:budget])]
