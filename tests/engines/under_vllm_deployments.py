"""The adapter under the settings with which vLLM is really deployed."""

import shlex
from importlib.metadata import version
from types import SimpleNamespace

import numpy as np
import pytest

from opperf_ml.engines.vllm_config import step_model
from opperf_ml.step import trace
from tests.engines.runs import (
    CHIP,
    TARGET_MS,
    TARGETED,
    assert_one_complaint,
    both_ways,
    complaints,
    engine,
    has_prompt,
    mixed_ms,
    run,
    traffic,
)
from tests.engines.virtual_engine import (
    Served,
    VirtualEngine,
    make_config,
    make_scheduler,
    scheduler_for,
    serve,
    serve_in_lock_step,
    true_steps,
)
from tests.llm.configs import DENSE, MOE

NPU = "ascend-910b2"
DEADLINES = {"ttft_ms": 2000, "tpot_ms": 50}
with_and_without_deadlines = pytest.mark.parametrize(
    "deadlines", [{}, DEADLINES], ids=["step", "deadlines"]
)


def traced(path):
    unusable = []
    steps = list(trace.read_trace(path, unusable))
    assert unusable == []
    return steps


def test_the_readmes_launch_line_needs_nothing_in_vllms_config(request, monkeypatch):
    """vLLM-Ascend 0.35 refuses a key of `--additional-config` that it does not know."""
    readme = (request.config.rootpath / "README.md").read_text()
    (line,) = [line for line in readme.splitlines() if "--scheduler-cls" in line]
    assignment, *command, flag, scheduler_cls = shlex.split(line)
    assert (command, flag) == (["vllm", "serve", "MODEL"], "--scheduler-cls")
    monkeypatch.setenv(*assignment.split("=", 1))
    config = make_config(DENSE)
    config.scheduler_config.scheduler_cls = scheduler_cls
    assert scheduler_for(config)._governor.settings.has_deadlines


@pytest.mark.parametrize(
    ("graph_mode", "is_eager"), [("FULL_DECODE_ONLY", True), ("FULL_AND_PIECEWISE", False)]
)
def test_the_graph_mode_is_read_and_a_target_below_its_floor_is_named(graph_mode, is_eager, caplog):
    scheduler = make_scheduler(DENSE, {"hardware": NPU, "target_ms": 15}, graph_mode=graph_mode)
    assert scheduler._governor.step.graph_mode == graph_mode.lower()
    if is_eager:
        assert_one_complaint(caplog, "full_decode_only, such steps are launched eagerly")
    else:
        assert complaints(caplog) == []


def test_the_quantisation_of_a_hub_id_comes_from_vllms_config():
    config = make_config(MOE, {})
    config.model_config.model = "someone/model-w4a8"
    config.model_config.quantization = "ascend"
    described = {"model.layers.1.mlp.experts.0.up_proj.weight": "W4A8_DYNAMIC"}
    config.quant_config = SimpleNamespace(quant_description=described)
    assert step_model(config, NPU).dtype == "w4a8"


@with_and_without_deadlines
def test_ranks_that_share_experts_do_not_learn_each_others_time(deadlines, caplog):
    split = {"data_parallel_size": 2, "enable_expert_parallel": True}
    configs = [
        make_config(
            MOE,
            TARGETED | deadlines,
            parallel=split,
            prefix_caching=False,
            graph_mode="FULL_AND_PIECEWISE",
        )
        for _ in range(2)
    ]
    truth = step_model(configs[0], CHIP)
    # One rank mostly decodes, while its peer always has a prompt.
    loads = [
        [Served(0, [1] * 3000, 60) for _ in range(12)],
        [Served(0, [1] * 30_000, 1) for _ in range(100)],
    ]
    ranks = [
        VirtualEngine(
            scheduler_for(config), load, true_steps(truth, 1.1, noise=0.03), concurrency=4
        )
        for config, load in zip(configs, loads, strict=True)
    ]
    serve_in_lock_step(ranks)
    assert all(request.is_complete for request in loads[0])
    decodes = [(1, 3000)] * 4
    learned = ranks[0].scheduler._governor.step
    assert loads[0][-1].tpot_us > 2 * truth.predict(decodes)
    assert learned.predict(decodes) < 1.3 * truth.predict(decodes)
    assert (mixed_ms(ranks[0].steps) > TARGET_MS).mean() < 0.15
    assert complaints(caplog) == []


def test_one_device_with_async_scheduling_times_each_step_as_its_own(tmp_path):
    def launch_us(batch):
        return 30_000 if has_prompt(batch) else 1000

    settings = {"hardware": CHIP, "trace": str(tmp_path / "steps.jsonl")}
    scheduler = make_scheduler(DENSE, settings, is_async=True, executor="uni", prefix_caching=False)
    steps = serve(scheduler, traffic(), engine(), concurrency=12, launch_us=launch_us, loop_us=200)
    true_us = {tuple(sorted(batch)): time_us for batch, time_us in steps}
    recorded = traced(tmp_path / "steps.jsonl")
    errors = [abs(us / true_us[tuple(sorted(batch))] - 1) for batch, us in recorded]
    assert max(errors) < 0.2
    assert len(recorded) > 0.6 * len(steps)
    assert len(mixed_ms(recorded)) > 0.4 * len(mixed_ms(steps))


@with_and_without_deadlines
@both_ways
def test_a_hybrid_model_gets_at_most_one_block_where_none_fits(deadlines, is_async, caplog):
    block = 1536
    settings = {"hardware": CHIP, "target_ms": 8} | deadlines
    scheduler = scheduler_for(
        make_config(DENSE, settings, block=block, is_async=is_async), is_hybrid=True
    )
    assert scheduler.need_mamba_block_aligned_split
    requests = [Served(0, [number + 1] * 7000, 10) for number in range(5)]
    steps = serve(scheduler, requests, engine())
    assert all(request.is_complete for request in requests)
    assert max(sum(new for new, _ in batch if new > 1) for batch, _ in steps) <= block
    assert not any("opperf-ml is off" in complaint for complaint in complaints(caplog))


def test_a_hybrid_model_gets_part_of_a_block_where_vllm_allows_it():
    settings = {"hardware": CHIP, "target_ms": 10}
    config = make_config(DENSE, settings, block=1536, graph_mode="FULL_AND_PIECEWISE")
    request = Served(0, [1] * 12_000, 2)
    steps = serve(scheduler_for(config, is_hybrid=True), [request], engine())
    assert request.is_complete
    allows_it = not version("vllm").startswith("0.23")
    assert (np.median(mixed_ms(steps)) <= 10) == allows_it


@with_and_without_deadlines
@both_ways
def test_the_target_is_held_in_a_pipeline(deadlines, is_async, tmp_path, caplog):
    settings = TARGETED | deadlines | {"trace": str(tmp_path / "steps.jsonl")}
    split = {"pipeline_parallel_size": 2}
    steps, scheduler = run(
        settings, requests=traffic(30), parallel=split, is_async=is_async, prefix_caching=False
    )
    assert scheduler._governor.step.pp == 2
    recorded = traced(tmp_path / "steps.jsonl")
    errors = [abs(ours[1] / true[1] - 1) for ours, true in zip(recorded, steps, strict=True)]
    assert np.quantile(errors, 0.9) < 0.15
    assert (mixed_ms(steps) > TARGET_MS).mean() < 0.15
    assert complaints(caplog) == []


@pytest.mark.parametrize(
    ("split", "degrees"),
    [
        ({"tensor_parallel_size": 8, "decode_context_parallel_size": 2}, (2, 1)),
        ({"prefill_context_parallel_size": 2}, (1, 2)),
    ],
    ids=["decode", "prefill"],
)
def test_the_target_is_held_under_context_parallelism(split, degrees, caplog):
    config = make_config(DENSE, TARGETED | DEADLINES, prefix_caching=False)
    vars(config.parallel_config).update(split)  # The CPU platform would refuse it.
    scheduler = scheduler_for(config)
    requests = traffic(30)
    steps = serve(scheduler, requests, engine(), concurrency=12)
    assert all(request.is_complete for request in requests)
    step = scheduler._governor.step
    assert (step.dcp, step.pcp) == degrees
    assert (mixed_ms(steps) > TARGET_MS).mean() < 0.15
    assert complaints(caplog) == []


def test_two_servers_with_the_same_paths_lose_nothing(tmp_path, monkeypatch, caplog):
    files = {"trace": str(tmp_path / "steps.jsonl"), "correction": str(tmp_path / "learned.json")}
    settings = {"hardware": CHIP, **files}
    monkeypatch.setattr(trace, "MOST_BYTES", 4000)  # The first server fills it, under the second.

    def start_both():
        return [make_scheduler(DENSE, settings, prefix_caching=False) for _ in range(2)]

    counts = [
        len(serve(server, [Served(0, [1] * 100, output_tokens)], engine()))
        for server, output_tokens in zip(start_both(), (120, 50), strict=True)
    ]
    assert len(traced(tmp_path / "steps.jsonl.1") + traced(tmp_path / "steps.jsonl")) == sum(counts)
    assert [server._governor.step.observations for server in start_both()] == counts
    assert complaints(caplog) == []
