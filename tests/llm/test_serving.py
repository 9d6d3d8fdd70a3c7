"""`simulate` and `plan`. tests/engines compares `simulate` with vLLM's scheduler."""

import json
import shlex
from dataclasses import replace

import pandas as pd
import pytest

from opperf_ml import DataError, UsageError, simulate
from opperf_ml.workflows import plan
from tests.llm.configs import DENSE, MOE

LENGTHS = {"input_tokens": 1000, "output_tokens": 50}
ARRIVALS = "arrival_s,input_tokens,output_tokens\n0,1000,50\n0.25,3000,10\n9.5,20,1\n"


def test_one_request_is_the_sum_of_its_steps(make):
    step = make()
    run = simulate(
        step, concurrency=1, requests=1, input_tokens=1000, output_tokens=600, max_batch_tokens=768
    )
    chunks_us = step.predict([(768, 0)]) + step.predict([(232, 768)])
    decodes_us = sum(step.predict([(1, cached)]) for cached in range(1000, 1599))
    assert run.mean_ttft_us == pytest.approx(chunks_us)
    assert run.mean_tpot_us == pytest.approx(decodes_us / 599, rel=0.005)
    assert run.steps == 601
    assert 0 < run.unmeasured_share < 1
    assert run.fast.mean_tpot_us < run.mean_tpot_us < run.slow.mean_tpot_us


def test_the_same_seed_gives_the_same_run(make):
    runs = [simulate(make(), rate=20, requests=100, seed=seed, **LENGTHS) for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]
    assert runs[0].requests_per_s == pytest.approx(20, rel=0.2)


def test_accepted_drafts_save_steps_and_a_decode_side_has_no_prefill(make):
    step = make(speculative_tokens=3)
    load = {"concurrency": 1, "requests": 100, "decode_only": True}
    runs = [
        simulate(step, **load, input_tokens=900, output_tokens=101, accept_length=length)
        for length in (1, 2.5)
    ]
    assert [run.mean_ttft_us for run in runs] == [0, 0]
    assert runs[0].steps == 100 * 100
    assert runs[1].steps == pytest.approx(100 * 40, rel=0.02)
    assert runs[1].p99_tpot_us > 1.1 * runs[1].median_tpot_us  # Acceptance varies.


def test_a_target_trades_first_tokens_for_even_steps(make):
    load = {"rate": 2, "requests": 60, "input_tokens": 16_000, "output_tokens": 20}
    stock = simulate(make(), **load)
    held = simulate(make(), **load, target_ms=30)
    assert held.p99_tpot_us <= 30_000 < stock.p99_tpot_us
    assert held.mean_ttft_us > stock.mean_ttft_us


def test_a_small_cache_preempts_and_still_serves_everyone(make):
    memory = make().memory()
    small = replace(memory, kv_bytes=3000 * memory.kv_bytes_per_token)
    run = simulate(make(), concurrency=8, input_tokens=500, output_tokens=2000, memory=small)
    assert run.preemptions > 0
    assert 0 < run.mean_tpot_us < run.duration_us


@pytest.mark.parametrize(
    ("load", "message"),
    [
        ({"concurrency": 1, "input_tokens": 4_900_000, "output_tokens": 1}, "over the KV capacity"),
        ({"rate": 1e6, **LENGTHS}, "never drains"),
        ({"rate": 1, "concurrency": 1, **LENGTHS}, "exactly one"),
        ({"concurrency": 1, "accept_length": 2, **LENGTHS}, "from 1 to 1"),
        ({"concurrency": 1, "requests": 10**9, **LENGTHS}, "at most 1,000,000"),
        ({"concurrency": 1}, "input_tokens"),
    ],
)
def test_an_impossible_load_is_named(make, load, message):
    with pytest.raises(UsageError, match=message):
        simulate(make(), **load)


@pytest.mark.parametrize(
    "text",
    [
        "My load\r\n\r\nArrival_S;Input_Tokens;Output_Tokens\r\n"
        "0;1000;50\r\n;;\r\n0,25;3000;10\r\n9,5;20;1\r\n",
        "output_tokens\tinput_tokens\tarrival_ms\n1\t20\t9600\n50\t1000\t100\n10\t3000\t350\n",
    ],
)
def test_arrivals_read_the_same_however_they_are_saved(make, tmp_path, text):
    (tmp_path / "clean.csv").write_text(ARRIVALS)
    (tmp_path / "saved.csv").write_text(text)
    clean = simulate(make(), arrivals=pd.read_csv(tmp_path / "clean.csv"))
    assert simulate(make(), arrivals=tmp_path / "saved.csv") == clean
    assert clean.requests == 3
    assert clean.duration_us == pytest.approx(9.5e6 + make().predict([(20, 0)]))


def test_a_bad_arrival_is_named_by_its_line(make, tmp_path):
    (tmp_path / "load.csv").write_text(ARRIVALS + "10,0,5\n")
    with pytest.raises(DataError, match=r"line 5.*input_tokens"):
        simulate(make(), arrivals=tmp_path / "load.csv")


def test_answers_of_unlike_lengths_break_up_a_closed_loops_bursts(make):
    load = {"concurrency": 8, "input_tokens": 1000, "output_tokens": 300}
    even = simulate(make(), **load, output_spread=0)
    spread = simulate(make(), **load, output_spread=0.2)
    assert spread == simulate(make(), **load, output_spread=0.2)
    assert spread.median_ttft_us < even.median_ttft_us / 3
    assert spread.output_tokens_per_s == pytest.approx(even.output_tokens_per_s, rel=0.15)
    with pytest.raises(UsageError, match="output_spread"):
        simulate(make(), **load, output_spread=20)


def test_the_command_gives_the_librarys_run(run, make, config_file):
    words = shlex.split("--tp 2 --concurrency 4 --input-tokens 1000 --output-tokens 50 --json")
    expected = simulate(make(engine="vllm"), concurrency=4, **LENGTHS)
    printed = run("simulate", "--model", config_file, *words).json
    assert printed["mean_tpot_us"] == expected.mean_tpot_us


def test_a_plan_ranks_what_fits_and_meets_the_limits(tmp_path):
    large = {**MOE, "num_experts": 640}
    picture = tmp_path / "plan.png"
    result = plan(large, hardware="h100-sxm", devices=2, tpot_ms=20, plot=picture, **LENGTHS)
    assert [(split["tp"], split["ep"]) for split in result.do_not_fit] == [(1, 1)]
    by_split = {(candidate.tp, candidate.ep): candidate for candidate in result.best}
    assert by_split.keys() == {(1, 2), (2, 1), (2, 2)}
    assert all(candidate.tpot_us <= 20_000 for candidate in result.best)

    rates = [candidate.tokens_per_s_per_device for candidate in result.best]
    assert rates == sorted(rates, reverse=True)
    within_limit = [candidate for candidate in result.candidates if candidate.tpot_us <= 20_000]
    assert rates[0] == max(candidate.tokens_per_s_per_device for candidate in within_limit)
    assert result.tied > 1

    two_ranks = by_split[1, 2]
    flags = (
        f"--data-parallel-size 2 --enable-expert-parallel --max-num-seqs {two_ranks.concurrency} "
    )
    assert flags in two_ranks.flags
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("layers", "limit", "message"),
    [(12, ("--tpot-ms", 0.1), "% over the limit"), (2000, (), "does not fit")],
)
def test_a_plan_says_why_nothing_qualifies(run, tmp_path, layers, limit, message):
    (tmp_path / "config.json").write_text(json.dumps({**DENSE, "num_hidden_layers": layers}))
    words = shlex.split("--devices 1 --input-tokens 99 --output-tokens 9")
    outcome = run("plan", "--model", tmp_path, *words, *limit)
    assert outcome.status == 1
    assert message in outcome.out


def test_ranks_out_of_step_wait_for_each_others_prompts(make):
    step = make("moe", ep=8)
    load = {"concurrency": 16, "input_tokens": 4000, "output_tokens": 300}
    together = simulate(step, **load, output_spread=0).mean_tpot_us
    apart = simulate(step, **load, output_spread=0.2).mean_tpot_us
    assert apart > 1.3 * together


def test_under_a_target_the_interval_holds_the_prediction_and_late_steps_are_counted(make):
    load = {"concurrency": 32, "input_tokens": 2000, "output_tokens": 200, "output_spread": 0.2}
    for target_ms in (6, 8, 12):
        run = simulate(make(), **load, target_ms=target_ms)
        assert run.fast.median_ttft_us <= run.median_ttft_us <= run.slow.median_ttft_us
    assert run.late_share == 0
    assert simulate(make(), **load, target_ms=0.1).late_share == 1


def test_a_plans_flags_are_ones_that_vllm_takes():
    load = {"input_tokens": 16, "output_tokens": 50, "max_batch_tokens": 64}
    (best,) = plan(DENSE, hardware="h100-sxm", devices=1, dtype="fp8", **load).best
    assert best.concurrency <= 64
    assert "--max-model-len 76 " in best.flags
    assert "--quantization fp8" in best.flags


def test_requests_that_arrive_together_share_a_step(make):
    arrivals = pd.DataFrame({"arrival_s": [0, 5, 5], "input_tokens": 100, "output_tokens": 1})
    run = simulate(make(), arrivals=arrivals)
    assert run.steps == 2
    assert run.duration_us == pytest.approx(5e6 + make().predict([(100, 0), (100, 0)]))
