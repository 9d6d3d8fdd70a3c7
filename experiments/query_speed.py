"""Prediction speed beside AIConfigurator and XGBoost, as ratios within one run.

    python experiments/query_speed.py [--hardware ascend-910b2] [--rounds 9] [--earlier CHECKOUT]

Shapes are random, off both tools' grids, and new in every round. The peer's operators are built
outside the timing. Memory is read from /proc, so this needs Linux.
"""

import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xgboost
from boosters import as_booster
from command_line import parser_for
from cpu_name import cpu_name
from peer import gemm_op, off_grid_shape, peer_handle

from opperf_ml import Predictor, predict
from opperf_ml.core.home import Home
from opperf_ml.ops import FAMILIES
from opperf_ml.ops.family import Columns
from opperf_ml.query.catalogue import Catalogue

CALLS = 5000  # In each round, of each kind of single call.
BATCH_SHAPES = 10**6
GROWTH_CALLS = 10**7
LAYER_WIDTHS = (2048, 3072, 4096, 5120, 7168, 8192)  # These are on the peer's grid.
MOST_SIZE = 16_384
PAST_THE_TABLE = 40_000  # A bound call looks smaller sizes up in a table.

# The most that our time should be, as a share of the yardstick's.
TARGETS = {
    "predict": 0.4,
    "bound call, m to 16,384": 0.2,
    "predict_many, a million, 1 thread(s)": 0.5,
    "predict_many, a million, 2 thread(s)": 0.5,
    "import to first answer": 1.0,
    "first answer with no cache": 0.4,
}

OUR_START = "from opperf_ml import predict; predict('gemm', (128, 4096, 7168), hardware={!r})"
PEER_START = "import peer, random; peer.peer_queries(random.Random(0), 1)[0]()"
MEASURED_PROGRAM = """
import time
started = time.perf_counter()
{code}
elapsed_s = time.perf_counter() - started
peak_kib = next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line)
print(elapsed_s, peak_kib)
"""


class Pair(NamedTuple):
    """Our time and the yardstick's, taken one after the other."""

    ours: float
    theirs: float


class ProcessCost(NamedTuple):
    elapsed_s: float  # From the first import to the answer.
    peak_mb: float


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def per_call_us(make_calls: Callable[[], object]) -> float:
    return 1e6 * seconds(make_calls) / CALLS


def show(name: str, pairs: list[Pair], unit: str) -> None:
    """Print the medians over the rounds, and whether the ratio meets its target."""
    ours = statistics.median(pair.ours for pair in pairs)
    theirs = statistics.median(pair.theirs for pair in pairs)
    ratio = statistics.median(pair.ours / pair.theirs for pair in pairs)
    line = f"{name:44}{ours:8.2f} {unit:2} against {theirs:6.2f}  ratio {ratio:.2f}"
    if name in TARGETS:
        verdict = "met" if ratio <= TARGETS[name] else "MISSED"
        line += f"  target {TARGETS[name]}: {verdict}"
    print(line, flush=True)


def time_whole_shapes(predictor: Predictor, rng: random.Random) -> dict[str, Pair]:
    """Time one round of calls in which m, n and k all change."""
    ask = peer_handle().evaluate_ops_json
    hardware = predictor.hardware
    shapes = [off_grid_shape(rng) for _ in range(CALLS)]
    dicts = [{"m": m, "n": n, "k": k, "dtype": "bf16"} for m, n, k in shapes]
    ops = [(gemm_op(n, k), m) for m, n, k in shapes]
    peer_us = per_call_us(
        lambda: [ask(op, is_context=True, batch_size=1, s=1, x=m) for op, m in ops]
    )
    our_calls = {
        "predict": lambda: [predict("gemm", shape, hardware=hardware) for shape in shapes],
        "predict, dict": lambda: [predictor.predict("gemm", shape) for shape in dicts],
        "predict, quantile": lambda: [
            predictor.predict("gemm", shape, quantile=0.9) for shape in shapes
        ],
    }
    return {name: Pair(per_call_us(calls), peer_us) for name, calls in our_calls.items()}


def time_one_layer(predictor: Predictor, rng: random.Random) -> dict[str, Pair]:
    """Time one round of calls in which only m changes."""
    ask = peer_handle().evaluate_ops_json
    n = rng.choice(LAYER_WIDTHS)
    k = rng.choice(LAYER_WIDTHS)
    op = gemm_op(n, k)
    sizes = rng.sample(range(1, MOST_SIZE + 1), CALLS)
    bound = predictor.bind("gemm", n=n, k=k)
    peer_us = per_call_us(lambda: [ask(op, is_context=True, batch_size=1, s=1, x=m) for m in sizes])
    our_calls = {
        "bound call, m to 16,384": lambda: [bound(m) for m in sizes],
        "bound call, past its table": lambda: [bound(m + PAST_THE_TABLE) for m in sizes],
    }
    return {name: Pair(per_call_us(calls), peer_us) for name, calls in our_calls.items()}


def report_single_calls(predictor: Predictor, round_count: int) -> None:
    rng = random.Random(0)
    predict("gemm", (1, 1, 1), hardware=predictor.hardware)  # It loads a predictor of its own.
    rounds = [
        time_whole_shapes(predictor, rng) | time_one_layer(predictor, rng)
        for _ in range(round_count)
    ]
    for name in rounds[0]:
        show(name, [pairs[name] for pairs in rounds], "us")
    binding_s = max(seconds(lambda: predictor.bind("gemm", n=4096, k=7168)) for _ in range(5))
    print(f"binding: {1e3 * binding_s:.0f} ms (limit 50)")


def log_uniform_shapes() -> Columns:
    rng = np.random.default_rng(0)
    least_sizes = {"m": 1, "n": 256, "k": 256}
    return {
        name: np.exp(rng.uniform(np.log(least), np.log(MOST_SIZE), BATCH_SHAPES)).astype(int)
        for name, least in least_sizes.items()
    }


def xgboost_yardstick(predictor: Predictor, shapes: Columns) -> tuple[xgboost.Booster, np.ndarray]:
    """Return the bf16 model's trees in XGBoost, and the shapes' features made ready for them."""
    family = FAMILIES["gemm"]
    bundle = Catalogue(Home.find()).bundle(predictor.hardware, "gemm")
    if bundle is None:
        sys.exit(f"{predictor.hardware} has no gemm model")
    layer = bundle.regimes["bf16"].layers[-1]
    default_codes = family.encode([family.shape((1, 1, 1), layer.hardware)])
    codes = np.tile(default_codes, (BATCH_SHAPES, 1))
    for name, sizes in shapes.items():
        codes[:, family.names.index(name)] = sizes
    inputs = layer.roofline.inputs(layer.describe(family, codes))
    booster = as_booster(layer.trees, input_count=inputs.shape[1])
    checked = inputs[:2000]
    np.testing.assert_allclose(
        booster.inplace_predict(checked), layer.trees.predict(checked), atol=1e-5
    )
    return booster, inputs


def report_batches(predictor: Predictor, round_count: int) -> None:
    shapes = log_uniform_shapes()
    booster, inputs = xgboost_yardstick(predictor, shapes)
    for threads in (1, 2):
        booster.set_param({"nthread": threads})
        ours = partial(predictor.predict_many, "gemm", shapes, threads=threads)
        theirs = partial(booster.inplace_predict, inputs)
        pairs = [Pair(seconds(ours), seconds(theirs)) for _ in range(round_count)]
        show(f"predict_many, a million, {threads} thread(s)", pairs, "s")
    for shape_count in (BATCH_SHAPES // 4, BATCH_SHAPES):
        tracemalloc.start()
        predictor.predict_many("gemm", {name: shapes[name][:shape_count] for name in shapes})
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        per_shape = peak_bytes / shape_count
        print(f"predict_many, {shape_count:,} shapes: peak {per_shape:.1f} bytes a shape")


def in_fresh_process(code: str, **environment: str) -> ProcessCost:
    process = subprocess.run(
        [sys.executable, "-c", MEASURED_PROGRAM.format(code=code)],
        cwd=Path(__file__).parent,
        env=os.environ | environment,
        capture_output=True,
        check=True,
    )
    *_, elapsed_s, peak_kib = process.stdout.split()
    return ProcessCost(float(elapsed_s), float(peak_kib) * 1024 / 1e6)


def report_start_up(hardware: str, round_count: int) -> None:
    pairs = []
    peak_mb = 0.0
    for _ in range(round_count):
        ours = in_fresh_process(OUR_START.format(hardware))
        theirs = in_fresh_process(PEER_START)
        pairs.append(Pair(ours.elapsed_s, theirs.elapsed_s))
        peak_mb = max(peak_mb, ours.peak_mb)
    show("import to first answer", pairs, "s")
    print(f"memory at the first answer: {peak_mb:.0f} MB (limit 200)")


def uncached_s(code: str, **environment: str) -> float:
    """Time some code in a fresh process that has to compile everything."""
    with tempfile.TemporaryDirectory() as empty_cache:
        return in_fresh_process(code, NUMBA_CACHE_DIR=empty_cache, **environment).elapsed_s


def report_compiling(hardware: str, earlier: Path | None) -> None:
    if earlier:
        code = OUR_START.format(hardware)
        checkout = str(earlier.resolve())
        pairs = [Pair(uncached_s(code), uncached_s(code, PYTHONPATH=checkout)) for _ in range(3)]
        show("first answer with no cache", pairs, "s")
    predictor_s = uncached_s("import opperf_ml; opperf_ml.Predictor()")
    print(f"a whole Predictor with no cache: {predictor_s:.1f} s")


def resident_mb() -> float:
    _size, resident_pages, *_ = Path("/proc/self/statm").read_text().split()
    return int(resident_pages) * resource.getpagesize() / 1e6


def report_growth(predictor: Predictor) -> None:
    before_mb = resident_mb()
    for call in range(GROWTH_CALLS):
        # The divisors are primes, so no shape comes twice.
        predictor.predict("gemm", (1 + call % 9973, 1 + call % 8191, 1 + call % 7919))
    print(f"growth over ten million calls: {resident_mb() - before_mb:+.1f} MB")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--hardware", default="ascend-910b2")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--quick", action="store_true", help="leave out start-up and growth")
    parser.add_argument(
        "--earlier", type=Path, help="a checkout of 6e7dc00, whose first answer is the yardstick"
    )
    args = parser.parse_args()
    print(f"CPU: {cpu_name()}")
    predictor = Predictor(args.hardware)
    report_single_calls(predictor, args.rounds)
    report_batches(predictor, args.rounds)
    if not args.quick:
        report_start_up(args.hardware, args.rounds)
        report_compiling(args.hardware, args.earlier)
        report_growth(predictor)


if __name__ == "__main__":
    main()
