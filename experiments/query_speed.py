"""Prediction speed beside AIConfigurator and XGBoost, as ratios within one run.

    python experiments/query_speed.py [--hardware ascend-910b2] [--rounds 9] [--earlier CHECKOUT]

Shapes are random, off both grids, and new in every round. The peer's operators are built outside the timing.
"""

import argparse
import json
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
from pathlib import Path

import numpy as np
import xgboost
from peer import gemm_op, off_grid_shape, peer_engine

from opperf_ml import Predictor, predict
from opperf_ml.bundle.trees import Trees
from opperf_ml.compiled.vectors import SPLITS
from opperf_ml.core.home import Home
from opperf_ml.ops import FAMILIES
from opperf_ml.query.catalogue import Catalogue

CALLS = 5000
OUR_START = (
    "from opperf_ml import predict; predict('gemm', (128, 4096, 7168), hardware={hardware!r})"
)
PEER_START = "import peer, random; peer.peer_queries(random.Random(0), 1)[0]()"


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def show(name: str, pairs: list[tuple[float, float]], unit: str, target: float | None) -> None:
    ours, theirs = (statistics.median(each) for each in zip(*pairs, strict=True))
    ratio = statistics.median(one / other for one, other in pairs)
    verdict = (
        "" if target is None else f"  target {target}: {'met' if ratio <= target else 'MISSED'}"
    )
    print(
        f"{name:44}{ours:8.2f} {unit} against {theirs:6.2f}  ratio {ratio:.2f}{verdict}", flush=True
    )


def single_round(
    predictor: Predictor, rng: random.Random
) -> dict[tuple[str, float | None], tuple[float, float]]:
    ask, hardware = peer_engine().evaluate_ops_json, predictor.hardware
    shapes = [off_grid_shape(rng) for _ in range(CALLS)]
    ops = [(gemm_op(n, k), m) for m, n, k in shapes]
    named = [{"m": m, "n": n, "k": k, "dtype": "bf16"} for m, n, k in shapes]
    n, k = (rng.choice((2048, 3072, 4096, 5120, 7168, 8192)) for _ in range(2))
    known, sizes, bound = (
        gemm_op(n, k),
        rng.sample(range(1, 16385), CALLS),
        predictor.bind("gemm", n=n, k=k),
    )

    def each_us(work: Callable[[], object]) -> float:
        return 1e6 * seconds(work) / CALLS

    off_grid = each_us(lambda: [ask(op, is_context=True, batch_size=1, s=1, x=m) for op, m in ops])
    on_grid = each_us(lambda: [ask(known, is_context=True, batch_size=1, s=1, x=m) for m in sizes])
    return {
        ("predict", 0.6): (
            each_us(lambda: [predict("gemm", s, hardware=hardware) for s in shapes]),
            off_grid,
        ),
        ("predict, dict", None): (
            each_us(lambda: [predictor.predict("gemm", s) for s in named]),
            off_grid,
        ),
        ("predict, quantile", None): (
            each_us(lambda: [predictor.predict("gemm", s, quantile=0.9) for s in shapes]),
            off_grid,
        ),
        ("bound call, m to 16,384", 0.5): (each_us(lambda: [bound(m) for m in sizes]), on_grid),
        ("bound call, past its table", None): (
            each_us(lambda: [bound(m + 40_000) for m in sizes]),
            on_grid,
        ),
    }


def as_booster(trees: Trees, inputs: int) -> xgboost.Booster:
    """The shipped trees in XGBoost again, with the subtrees that only repeat a shallow leaf pruned."""
    model = json.loads(
        xgboost.train(
            {"base_score": 0}, xgboost.DMatrix(np.zeros((2, inputs)), [0, 0]), len(trees.leaves)
        ).save_raw("json")
    )
    for number, tree in enumerate(model["learner"]["gradient_booster"]["model"]["trees"]):
        nodes, parents, left, values, columns = [0], [2**31 - 1], [], [], []
        for place, node in enumerate(nodes):
            first = last = node
            while first < SPLITS:
                first, last = 2 * first + 1, 2 * last + 2
            below = trees.leaves[number, first - SPLITS : last - SPLITS + 1]
            is_leaf = below.min() == below.max()
            left.append(-1 if is_leaf else len(nodes))
            values.append(float(below[0] if is_leaf else trees.thresholds[number, node]))
            columns.append(0 if is_leaf else int(trees.columns[number, node]))
            nodes += [] if is_leaf else [2 * node + 1, 2 * node + 2]
            parents += [] if is_leaf else [place, place]
        tree.update(
            left_children=left, right_children=[at + (at > 0) for at in left], parents=parents
        )
        tree.update(
            split_conditions=values,
            split_indices=columns,
            default_left=[0] * len(nodes),
            split_type=[0] * len(nodes),
        )
        tree.update(
            {name: [0.0] * len(nodes) for name in ("base_weights", "loss_changes", "sum_hessian")}
        )
        tree["tree_param"]["num_nodes"] = str(len(nodes))
    return xgboost.Booster(model_file=bytearray(json.dumps(model).encode()))


def batches(predictor: Predictor, rounds: int) -> None:
    family, rng = FAMILIES["gemm"], np.random.default_rng(0)
    layer = Catalogue(Home.find()).bundle(predictor.hardware, "gemm").regimes["bf16"].layers[-1]
    shapes = {
        name: np.exp(rng.uniform(np.log(least), np.log(16384), 10**6)).astype(int)
        for name, least in (("m", 1), ("n", 256), ("k", 256))
    }
    codes = np.tile(family.encode([family.shape((1, 1, 1), layer.hardware)]), (10**6, 1))
    codes[:, :3] = np.column_stack(list(shapes.values()))
    inputs = layer.roofline.inputs(layer.describe(family, codes))
    booster = as_booster(layer.trees, inputs.shape[1])
    np.testing.assert_allclose(
        booster.inplace_predict(inputs[:2000]), layer.trees.predict(inputs[:2000]), atol=1e-5
    )
    for threads in (1, 2):
        booster.set_param({"nthread": threads})
        calls = (
            lambda t=threads: predictor.predict_many("gemm", shapes, threads=t),
            lambda: booster.inplace_predict(inputs),
        )
        show(
            f"predict_many, a million, {threads} thread(s)",
            [tuple(map(seconds, calls)) for _ in range(rounds)],
            "s ",
            0.5,
        )
    for rows in (250_000, 10**6):
        tracemalloc.start()
        predictor.predict_many("gemm", {name: values[:rows] for name, values in shapes.items()})
        print(
            f"predict_many, {rows:,} shapes: peak {tracemalloc.get_traced_memory()[1] / rows:.1f} bytes a shape"
        )
        tracemalloc.stop()


def fresh_process(code: str, **environment: str) -> tuple[float, float]:
    """Seconds from the first import to the answer, and peak MB."""
    report = "; print(time.perf_counter() - started, *[x.split()[1] for x in open('/proc/self/status') if 'VmHWM' in x])"
    command = [sys.executable, "-c", f"import time; started = time.perf_counter(); {code}{report}"]
    done = subprocess.run(
        command,
        cwd=Path(__file__).parent,
        env=os.environ | environment,
        capture_output=True,
        check=True,
    )
    elapsed, kilobytes = map(float, done.stdout.split()[-2:])
    return elapsed, kilobytes * 1024 / 1e6


def starting(hardware: str, rounds: int) -> None:
    ours = OUR_START.format(hardware=hardware)
    runs = [(fresh_process(ours), fresh_process(PEER_START)) for _ in range(rounds)]
    show("import to first answer", [(one[0], other[0]) for one, other in runs], "s ", 1.0)
    print(f"memory at the first answer: {max(one[1] for one, _ in runs):.0f} MB (limit 200)")


def first_answer_s(code: str, **environment: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        return fresh_process(code, NUMBA_CACHE_DIR=empty, **environment)[0]


def compiling(hardware: str, earlier: Path | None) -> None:
    code = OUR_START.format(hardware=hardware)
    if earlier:
        pairs = [
            (first_answer_s(code), first_answer_s(code, PYTHONPATH=str(earlier.resolve())))
            for _ in range(3)
        ]
        show("first answer with no cache", pairs, "s ", 0.4)
    print(
        f"a whole Predictor with no cache: {first_answer_s('import opperf_ml; opperf_ml.Predictor()'):.1f} s"
    )


def growth(predictor: Predictor) -> None:
    def resident_mb() -> float:
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6

    before = resident_mb()
    for call in range(10**7):
        predictor.predict("gemm", (1 + call % 9973, 1 + call % 8191, 1 + call % 7919))
    print(f"growth over ten million calls: {resident_mb() - before:+.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hardware", default="ascend-910b2")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--quick", action="store_true", help="leave out start-up and growth")
    parser.add_argument(
        "--earlier", type=Path, help="a checkout of 6e7dc00, whose first answer is the yardstick"
    )
    args = parser.parse_args()
    predictor, rng = Predictor(args.hardware), random.Random(0)
    predict("gemm", (1, 1, 1), hardware=predictor.hardware)
    rounds = [single_round(predictor, rng) for _ in range(args.rounds)]
    for name, target in rounds[0]:
        show(name, [each[name, target] for each in rounds], "us", target)
    binding_s = max(seconds(lambda: predictor.bind("gemm", n=4096, k=7168)) for _ in range(5))
    print(f"binding: {1e3 * binding_s:.0f} ms (limit 50)")
    batches(predictor, args.rounds)
    if not args.quick:
        starting(args.hardware, args.rounds)
        compiling(args.hardware, args.earlier)
        growth(predictor)


if __name__ == "__main__":
    main()
