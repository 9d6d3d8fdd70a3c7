"""The peers' methods, each as a function from training rows and test shapes to microseconds."""

import logging
import tempfile
from pathlib import Path

import numpy as np
from aiconfigurator_core.sdk import common, engine, operations, perf_database
from scipy.spatial import KDTree
from sklearn.ensemble import RandomForestRegressor

from opperf_ml.data.rows import Rows
from opperf_ml.exporters import aiconfigurator as aiconfigurator_export
from opperf_ml.features import describe
from opperf_ml.fitting.baselines import interpolate_us
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family


def interpolation(family: Family, hardware: Hardware, known: Rows, codes: np.ndarray) -> np.ndarray:
    """msModeling's idea."""
    return interpolate_us(
        known,
        describe(family, hardware, known.codes).regimes,
        codes,
        describe(family, hardware, codes).regimes,
    )


def forest(family: Family, hardware: Hardware, known: Rows, codes: np.ndarray) -> np.ndarray:
    """Vidur's idea, on log latency, which suits it better here."""
    return np.exp(
        RandomForestRegressor(100, random_state=0)
        .fit(known.codes, np.log(known.latency_us))
        .predict(codes)
    )


def utilisation(family: Family, hardware: Hardware, known: Rows, codes: np.ndarray) -> np.ndarray:
    """AIConfigurator's idea, strengthened: latency over (roofline + least latency), from the four nearest rows."""

    def ideal_us(rows: np.ndarray) -> np.ndarray:
        shapes = describe(family, hardware, rows)
        peak = hardware.peak_flops_per_us(family.decode(rows[0])["dtype"])
        return (
            np.maximum(shapes.flops / peak, shapes.bytes / hardware.chip().memory_rate)
            + known.latency_us.min()
        )

    gaps, nearest = KDTree(np.log1p(known.codes)).query(np.log1p(codes), k=4)
    ratios = np.log(known.latency_us / ideal_us(known.codes))[nearest]
    return ideal_us(codes) * np.exp(np.average(ratios, axis=1, weights=1 / (gaps + 1e-6)))


class _Table(list):
    """Measured rows in the form that the exporter takes."""


def aiconfigurator(
    family: Family, hardware: Hardware, known: Rows, codes: np.ndarray, mode: str
) -> np.ndarray:
    """The real package, given only `known`. GEMM of one dtype."""
    logging.getLogger("aiconfigurator_core").setLevel(logging.ERROR)
    table = _Table(
        (family.decode(row), us, "measured")
        for row, us in zip(known.codes, known.latency_us.tolist(), strict=True)
    )
    table.op, table.dtype = "gemm", table[0][0]["dtype"]
    quantisation = {"bf16": common.GEMMQuantMode.bfloat16, "w8a8": common.GEMMQuantMode.sq}[
        table.dtype
    ]
    with tempfile.TemporaryDirectory() as folder:
        aiconfigurator_export.write(Path(folder), [table], hardware)
        database = perf_database.get_database_view(
            hardware.name.replace("-", "_"),
            "vllm",
            "0.24.0",
            systems_paths=folder,
            database_mode=mode,
            shared_layer=False,
        )
        ask = engine.EngineHandle.for_database(database, systems_path=folder).evaluate_ops_json
        ops = [
            (m, engine.build_ops_json([operations.GEMM("gemm", 1.0, n, k, quantisation)]))
            for m, n, k in codes[:, :3].astype(int).tolist()
        ]
        return np.array(
            [1e3 * ask(op, is_context=True, batch_size=1, s=1, x=m)[0][1] for m, op in ops]
        )


def whole_curves(family: Family, pool: Rows, budget: int, seed: int) -> Rows:
    """Complete sweeps at random settings of the other fields: the design that a lookup table likes."""
    others = np.delete(pool.codes, [family.names.index(name) for name in family.tokens], axis=1)
    curves = np.unique(others, axis=0, return_inverse=True)[1].ravel()
    turn = np.random.default_rng(seed).permutation(curves.max() + 1)[curves]
    return pool[np.sort(np.argsort(turn, kind="stable")[:budget])]
