"""The `simulate` command: its flags reach the library, and its output says what happened."""

import json
import shlex

import pandas as pd
import pytest

from opperf_ml import Pool, simulate
from opperf_ml.cli import prefill_options, simulate_command
from opperf_ml.core.errors import UsageError
from opperf_ml.plots import requests as requests_plot

LOOP = "--concurrency 4 --input-tokens 1000 --output-tokens 20"
LOOP_KEYWORDS = {"concurrency": 4, "input_tokens": 1000, "output_tokens": 20}
RELEASED_KEYS = {
    *("mean_ttft_us", "median_ttft_us", "p99_ttft_us", "output_tokens_per_s"),
    *("mean_tpot_us", "median_tpot_us", "p99_tpot_us", "fast", "slow"),
    *("unmeasured_share", "late_share", "requests", "steps", "preemptions", "duration_us"),
}


@pytest.fixture
def step(make):
    return make(engine="vllm")


@pytest.fixture
def command(run, step, monkeypatch):
    """Run the command on the cached step model."""
    monkeypatch.setattr(simulate_command, "step_model_of", lambda args: step)
    return lambda flags: run("simulate", "--model", "dense", *shlex.split(flags))


@pytest.fixture
def chat_log(tmp_path):
    path = tmp_path / "chat.csv"
    rows = [f"{number / 20},1500,20,user{number % 3},1024" for number in range(24)]
    header = "arrival_s,input_tokens,output_tokens,prefix_id,prefix_tokens"
    path.write_text("\n".join([header, *rows]))
    return path


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--router prefix", {"router": "prefix"}),
        ("--warmup-requests 4", {"warmup_requests": 4}),
        ("--no-prefix-caching", {"prefix_caching": False}),
        ("--no-async-scheduling", {"async_scheduling": False}),
        ("--no-chunked-prefill", {"chunked_prefill": False}),
        ("--memory-share 0.5", {"memory_share": 0.5}),
    ],
)
def test_each_flag_is_its_keyword(command, step, chat_log, flags, settings):
    load = {"arrivals": chat_log, "concurrency": 8, "replicas": 2, "max_batch_tokens": 2000}
    common = f"--arrivals {chat_log} --concurrency 8 --replicas 2 --max-batch-tokens 2000 --json"
    printed = command(f"{common} {flags}").json
    expected = simulate(step, **load, **settings)
    assert expected != simulate(step, **load)
    assert printed["mean_ttft_us"] == expected.mean_ttft_us
    assert printed["peak_kv_share"] == expected.peak_kv_share


def test_a_prefill_pool_is_the_librarys(command, step):
    flags = f"{LOOP} --prefill-replicas 2 --prefill-max-batch-tokens 512 --prefill-max-requests 1"
    pool = Pool(step, replicas=2, max_batch_tokens=512, max_requests=1)
    expected = simulate(step, prefill=pool, **LOOP_KEYWORDS)
    assert command(f"{flags} --json").json["mean_ttft_us"] == expected.mean_ttft_us
    text = " ".join(command(flags).out.split())
    assert "Prefill 2 replicas of 2 devices (tp 2) Decode 1 replica of 2 devices" in text


@pytest.mark.parametrize(
    "flags",
    [
        "--tp 2 --speculative-tokens 2 --prefill-tp 1",
        "--command 'vllm serve m -tp 2 --speculative-config"
        ' "{\\"method\\": \\"eagle3\\", \\"num_speculative_tokens\\": 2}"\' --prefill-tp 1',
        "--tp 2 --speculative-tokens 2 --prefill-command 'vllm serve m --max-num-seqs 2'",
    ],
)
def test_a_prefill_pool_has_its_own_split_and_no_drafts(run, config_file, monkeypatch, flags):
    pools = []

    def recorded(*arguments):
        pools.append(prefill_options.prefill_pool_of(*arguments))
        return pools[0]

    monkeypatch.setattr(simulate_command, "prefill_pool_of", recorded)
    words = shlex.split(f"{LOOP} {flags} --dtype w8a8 --json")
    assert run("simulate", "--model", config_file, *words).json["devices"] == 3
    prefill = pools[0].step
    assert (prefill.tp, prefill.speculative_tokens, prefill.dtype) == (1, 0, "w8a8")


def test_json_keeps_the_released_keys_and_has_no_nan(command):
    printed = command("--rate 2 --requests 9 --input-tokens 99 --output-tokens 1 --json").out
    result = json.loads(printed, parse_constant=pytest.fail)
    assert result.keys() >= RELEASED_KEYS
    assert "per_request" not in result
    assert result["good_share"] is None


@pytest.mark.parametrize(
    ("flags", "absent", "present"),
    [("--output-tokens 1", "TPOT", "TTFT"), ("--output-tokens 9 --decode-only", "TTFT", "TPOT")],
)
def test_a_figure_that_does_not_apply_is_not_shown(
    command, tmp_path, monkeypatch, flags, absent, present
):
    figures = []
    monkeypatch.setattr(requests_plot, "save", lambda figure, path: figures.append(figure))
    text = command(f"--concurrency 2 --input-tokens 99 {flags} --plot {tmp_path}/run.png").out
    assert f"mean {present}" in text
    assert f"mean {absent}" not in text
    assert "0.0 to 0.0" not in text
    assert "<" not in text
    assert [axes.get_ylabel() for axes in figures[0].axes] == [f"{present} (ms)", ""]


def test_an_overload_is_said_first_and_warned_of_once(command, shared):
    outcome = command(f"--arrivals {shared}/data/made-up/loads/overload.csv")
    assert outcome.status == 0
    assert outcome.out.startswith("OVERLOADED: at most")
    assert outcome.err.count("overloaded: 50 requests arrive a second") == 1


def test_a_prefill_pool_that_does_not_fit_names_its_own_split(command, config_file):
    flags = f"{LOOP} --model {config_file} --hardware ascend-910b2"
    outcome = command(f"{flags} --prefill-command 'vllm serve m --gpu-memory-utilization 0.01'")
    assert "raise --prefill-tp or --prefill-ep" in outcome.err


def test_a_request_past_the_context_is_warned_of(run, config_file, shared):
    config = json.loads(config_file.read_text())
    config_file.write_text(json.dumps({**config, "max_position_embeddings": 8192}))
    log = shared / "data/made-up/loads/too-long.csv"
    outcome = run("simulate", "--model", config_file, "--arrivals", log, "--json")
    (warning,) = outcome.json["warnings"]
    assert "1 request past the model's context of 8,192" in warning
    assert outcome.err.count(warning) == 1


def test_a_warning_names_flags(command):
    outcome = command(
        "--concurrency 32 --input-tokens 2000 --output-tokens 200 --output-spread 0.5 --json"
    )
    assert "--warmup-requests 32" in outcome.err
    assert "--warmup-requests 32" in outcome.json["warnings"][0]


@pytest.mark.parametrize(("name", "read"), [("t.csv", pd.read_csv), ("t.parquet", pd.read_parquet)])
def test_each_requests_times_are_written(command, step, tmp_path, name, read):
    log = tmp_path / "log.csv"
    log.write_text("arrival_s,input_tokens,output_tokens\n0,8000,30\n5,100,1\n9,100,30\n")
    expected = simulate(step, arrivals=log)
    target_ms = expected.mean_ttft_us / 1000
    flags = f"--arrivals {log} --out {tmp_path / name} --good-ttft-ms {target_ms} --json"
    assert command(flags).json["good_share"] == pytest.approx(2 / 3)
    pd.testing.assert_frame_equal(read(tmp_path / name), pd.DataFrame(expected.per_request))


def test_the_plot_draws_the_targets(command, tmp_path):
    picture = tmp_path / "run.svg"
    text = command(f"{LOOP} --good-tpot-ms 900 --warmup-requests 4 --plot {picture}").out
    assert "100.0% of the requests meet a TPOT of 900 ms" in text
    assert "target: 900 ms, met by 100.0%" in picture.read_text()


def test_a_plot_needs_a_known_format(step, tmp_path):
    with pytest.raises(UsageError, match="must end in png"):
        simulate(step, **LOOP_KEYWORDS).plot(tmp_path / "run.txt")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--out {log}", "--out would overwrite"),
        ("--out times.xlsx", "not as .xlsx"),
        ("--plot run.txt", "--plot is"),
        ("--decode-only --good-ttft-ms 5", "no TTFT"),
        ("--router nearest", "round_robin"),
        ("--prefill-tp 2", "in the prefill pool"),
        ("--prefill-replicas 5000", "in the prefill pool, --prefill-replicas is 5000"),
        ("--prefill-max-batch-tokens 99999999", "--prefill-max-batch-tokens is 99999999"),
        ("--prefill-replicas 1 --replicas 5000", "opperf-ml: --replicas is 5000"),
        ("--prefill-replicas 1 --decode-only", "a prefill pool goes with neither --decode-only"),
        ("--prefill-replicas 1 --ttft-ms 100", "a prefill pool; with --no-deadlines"),
        ("--router Harm", "routing by harm needs targets"),
    ],
)
def test_a_mistake_gets_one_line(command, chat_log, flags, reason):
    outcome = command(f"--arrivals {chat_log} {flags.format(log=chat_log)}")
    assert (outcome.status, outcome.out) == (2, "")
    (line,) = outcome.err.splitlines()
    assert reason in line
