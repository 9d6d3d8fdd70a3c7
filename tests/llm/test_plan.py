"""Plans for traffic: the search, its launch lines read back, the command and the report."""

import copy
import html.parser
import json
import re
import shlex
from functools import cache
from itertools import product

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from opperf_ml import Pool, StepModel, UsageError, cli, simulate
from opperf_ml.simulation.capacity import highest_rate
from opperf_ml.simulation.scenario import Scenario
from opperf_ml.simulation.schedulers.base import Role
from opperf_ml.simulation.sizing.choices import REQUEST_LIMITS, TOKEN_BUDGETS
from opperf_ml.simulation.sizing.ladder import Rungs, lowest_rung, lowest_rung_of_any
from opperf_ml.workflows import plan
from opperf_ml.workflows._arguments import step_model
from opperf_ml.workflows._plan.wording import verdict
from tests.llm.configs import DENSE, MOE

CHIP = "ascend-910b2"
LOAD = {"input_tokens": 3000, "output_tokens": 20, "requests": 150, "output_spread": 0.2}
TARGETS = {"ttft_ms": 250, "tpot_ms": 30}
CONFIGS = {"dense": DENSE, "moe": MOE}


@cache
def built(config_text, hardware, options):
    return step_model(json.loads(config_text), hardware, None, dict(options))


@pytest.fixture(autouse=True)
def _step_models_are_built_once(monkeypatch):
    def remembered(config, hardware, home, options):
        return copy.copy(built(json.dumps(dict(config)), hardware, tuple(options.items())))

    monkeypatch.setattr("opperf_ml.workflows._plan.subject.step_model", remembered)


def planned(config=DENSE, **keywords):
    return plan(config, **{"hardware": CHIP, "pp": 1, **LOAD, **TARGETS, **keywords})


def read_back(candidate, role, config):
    line = candidate.commands[candidate.command_roles.index(role)]
    return StepModel.from_command(line, candidate.hardware, config=config)


def simulate_lines(candidate, config=DENSE, **keywords):
    prefill = candidate.prefill and Pool(
        read_back(candidate, "prefill", config), candidate.prefill.replicas
    )
    step = read_back(candidate, "decode" if prefill else "whole", config)
    load = {**LOAD, "rate": candidate.rate, **keywords}
    return simulate(step, replicas=candidate.replicas, prefill=prefill, **load)


def meets_targets(run, ttft_ms, tpot_ms):
    is_in_time = run.p99_ttft_us <= 1000 * ttft_ms and run.p99_tpot_us <= 1000 * tpot_ms
    return is_in_time and not run.overloaded


@given(st.integers(-20, 60), st.integers(-30, 70))
def test_the_ladder_finds_the_lowest_rung_from_any_start(answer, likely):
    found = lowest_rung(lambda rung: [rung] if rung >= answer else None, Rungs(-10, likely, 50))
    assert found == ([max(answer, -10)] if answer <= 50 else None)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(1, 30))
def test_the_ladder_finds_the_setting_that_reaches_lowest(answers, likely):
    def attempt(answer, rung):
        return (answer, rung) if rung >= answer else None

    found = lowest_rung_of_any(attempt, answers, Rungs(1, likely, 30))
    assert found == ((min(answers),) * 2 if min(answers) <= 30 else None)


@settings(max_examples=4, phases=[Phase.generate])
@given(
    name=st.sampled_from(list(CONFIGS)),
    rate=st.integers(10, 60),
    tpot_ms=st.sampled_from([20, 40]),
    seed=st.integers(0, 99),
)
def test_each_line_read_back_meets_the_targets(name, rate, tpot_ms, seed):
    result = planned(
        CONFIGS[name],
        rate=rate,
        tpot_ms=tpot_ms,
        seed=seed,
        tp=1,
        ep=1 + seed % 2 * (name == "moe"),
    )
    assert result.best
    for candidate in result.best:
        run = simulate_lines(candidate, CONFIGS[name], seed=seed)
        assert meets_targets(run, TARGETS["ttft_ms"], tpot_ms)
        assert run.devices == candidate.devices
        assert run.p99_ttft_us == pytest.approx(candidate.ttft_us, rel=0.01)


@settings(max_examples=4, phases=[Phase.generate])
@given(st.lists(st.integers(10, 28), min_size=3, max_size=3, unique=True), st.integers(0, 99))
def test_more_traffic_never_needs_fewer_devices(rungs, seed):
    """Rates are a fifth apart: between nearer ones, the luck of so few requests can decide."""
    needs = [planned(rate=1.2**rung, seed=seed, tp=1).devices for rung in sorted(rungs)]
    assert needs == sorted(needs)
    assert needs[0] > 0


def anything_meets_the_targets(devices, rate, ttft_ms, tpot_ms):
    """Try every split, budget and limit on exactly so many devices, with none of the search."""
    graphs = (1, 2, 4, *range(8, 257, 8))
    limits = [limit for limit in REQUEST_LIMITS if limit <= LOAD["requests"]]
    for tp, pp in product((1, 2), repeat=2):
        if devices % (tp * pp):
            continue
        step = StepModel(DENSE, CHIP, tp, pp=pp, engine="vllm", capture_sizes=graphs)
        for budget, limit in product(TOKEN_BUDGETS[Role.WHOLE], limits):
            server = {"max_batch_tokens": budget, "max_requests": limit}
            replicas = devices // (tp * pp)
            fleet, traffic = Scenario(step, rate=rate, replicas=replicas, **LOAD, **server).build()
            run = fleet.serve(traffic).requests.figures()
            is_in_time = run.p99_ttft_us <= 1000 * ttft_ms and run.p99_tpot_us <= 1000 * tpot_ms
            if is_in_time and rate <= highest_rate(fleet, traffic):
                return True
    return False


@pytest.mark.parametrize(("rate", "tpot_ms"), [(70, 40), (100, 30)])
def test_the_search_finds_what_trying_everything_finds(rate, tpot_ms):
    targets = {**TARGETS, "tpot_ms": tpot_ms}
    leader = planned(rate=rate, devices=4, pp=None, **targets).best[0]
    assert leader.devices in (2, 3), "only splits of up to two devices are tried below"
    assert meets_targets(simulate_lines(leader), **targets)
    assert not anything_meets_the_targets(leader.devices - 1, rate, **targets)


def test_the_interval_holds_the_answer_and_the_slow_end_needs_more():
    (leader,) = planned(rate=400, tp=1, ttft_ms=300).best
    assert leader.fast_devices <= leader.devices < leader.slow_devices
    assert leader.machines == -(-leader.devices // 8) > 1
    assert len(leader.commands) == leader.devices


def test_the_highest_rate_is_met_and_a_higher_one_is_not():
    result = planned(devices=3, percentile=99, tp=2)
    (leader,) = result.best
    assert (result.goal, result.devices, leader.devices) == ("highest_rate", 3, 2)
    assert leader.slow_rate < leader.rate < leader.fast_rate
    assert meets_targets(simulate_lines(leader), **TARGETS)
    too_much = planned(devices=3, rate=1.15 * leader.rate, tp=2)
    assert too_much.failure == "This traffic needs 4 devices, at tp 2"


@pytest.mark.parametrize("question", [{"rate": 60}, {"devices": 5, "percentile": 99}])
def test_two_pools_meet_the_targets_from_their_lines(question):
    targets = {"ttft_ms": 800, "tpot_ms": 10}
    (leader,) = planned(split="yes", tp=1, **targets, **question).best
    assert leader.prefill.devices > leader.devices - leader.prefill.devices, "prompts are long"
    assert set(leader.command_roles) == {"prefill", "decode"}
    run = simulate_lines(leader)
    assert meets_targets(run, **targets)
    assert run.devices == leader.devices


def test_a_plan_for_deadlines_names_the_scheduler_and_what_it_saves():
    targets = {"ttft_ms": 1000, "tpot_ms": 12}
    result = planned(rate=40, tp=1, deadlines=True, **targets)
    (leader,) = result.best
    assert result.stock.devices == planned(rate=40, tp=1, **targets).devices
    assert result.saved_devices == result.stock.devices - leader.devices
    assert "opperf_ml.engines.vllm.Scheduler" in leader.commands[0]
    assert "opperf_ml" not in result.stock.commands[0]
    assert meets_targets(simulate_lines(leader, **targets), **targets)


def test_prices_decide_between_chips():
    chips = {"hardware": [CHIP, "h100-sxm"], "rate": 30, "tp": 1}
    assert planned(**chips, price=[100, 1]).hardware == "h100-sxm"
    priced = planned(**chips, price=[1, 100])
    assert [candidate.hardware for candidate in priced.best] == [CHIP, "h100-sxm"]
    assert priced.best[1].price == 100 * priced.best[1].devices
    assert priced.tied == 1


def test_a_correction_reaches_the_choice(tmp_path):
    step = StepModel(DENSE, CHIP, engine="vllm")
    batches = [[(1, 3000)] * 4, [(3000, 0)], [(1, 3000), (1000, 0)]]
    times_us = [1.6 * step.predict(batch) for batch in batches]
    for batch, time_us in list(zip(batches, times_us, strict=True)) * 40:
        step.observe(batch, time_us)
    step.save_correction(tmp_path / "slow.json")
    corrected = planned(rate=60, tp=1, correction=tmp_path / "slow.json")
    assert corrected.devices > planned(rate=60, tp=1).devices
    carried = planned(rate=10, tp=2, correction=tmp_path / "slow.json")
    assert any("learned with tp 1" in warning for warning in carried.warnings)


def test_a_long_log_is_screened_on_a_stretch_and_confirmed_on_all_of_it():
    calm = [0.5 * second for second in range(3000)]
    burst = [700 + 0.003 * tick for tick in range(200)]
    log = {"arrival_s": sorted(calm + burst), "input_tokens": [1000] * 3200}
    log["output_tokens"] = [2] * 3200
    result = plan(DENSE, hardware=CHIP, arrivals=log, ttft_ms=200, tp=1, pp=1)
    (leader,) = result.best
    assert result.requests == 3200
    assert leader.devices > 1, "one device holds the mean rate, but not the burst"
    run = simulate(read_back(leader, "whole", DENSE), arrivals=log, replicas=leader.replicas)
    assert run.p99_ttft_us == pytest.approx(leader.ttft_us)


@pytest.mark.parametrize(
    "question",
    [{"rate": 0.2, **LOAD}, {"input_tokens": 9, "output_tokens": 2, "max_batch_tokens": 4}],
)
def test_a_model_that_fits_on_two_devices_fits_on_three(question):
    large = {**DENSE, "num_hidden_layers": 600}
    held = {"pp": 1} if "rate" in question else {}
    result = plan(large, hardware=CHIP, devices=3, **question, **held)
    assert (result.best[0].tp, result.best[0].devices) == (2, 2)


def test_a_target_that_no_fleet_meets_is_named():
    result = planned(rate=5, tpot_ms=0.5, tp=1)
    assert result.best == []
    assert "one request at a time, its p99 TPOT of" in result.failure


def test_checkpoints_get_no_split_that_would_not_start(shared):
    folder = shared / "data/made-up/models"
    load = {"rate": 1, "input_tokens": 100, "output_tokens": 5, "requests": 50}
    too_large = plan(folder / "capacity", hardware=CHIP, devices=4, **load)
    assert "does not fit" in too_large.failure
    cut = plan(folder / "fp8-blocks", hardware="h100-sxm", tp=2, ep=1, **load)
    assert "No split would start" in cut.failure
    (leader,) = plan(folder / "plain", hardware="ascend-310p3", tp=1, pp=1, **load).best
    assert "--dtype float16" in leader.commands[0]


def test_the_longest_request_has_headroom_within_the_models_context():
    def longest(positions):
        config = {**DENSE, "max_position_embeddings": positions}
        words = shlex.split(planned(config, rate=1, tp=1).best[0].flags)
        return int(words[words.index("--max-model-len") + 1])

    assert (longest(3500), longest(10_000_000)) == (3500, 4096)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "give `rate=` or `arrivals=` to find the fewest devices"),
        ({"percentile": 99}, "`percentile=` needs"),
        ({"rate": 1, "percentile": 0.99}, "from 50 to 99.9"),
        ({"rate": 1e-310}, "over three years"),
        ({"rate": 1, "price": [1, 2]}, "2 amounts for 1 chip"),
        ({"rate": 1, "split": "maybe"}, "one of no, yes, both"),
        ({"rate": 1, "split": "yes", "deadlines": True, "ttft_ms": 9}, "both in one pool"),
        ({"rate": 1, "deadlines": True}, "needs a target"),
        ({"rate": 1, "dp": 2}, "takes no `dp=`"),
        ({"rate": 1, "report": "plan.txt"}, "ends in .html"),
        ({"devices": 2, "report": "plan.html"}, "takes no `report=`"),
        ({"devices": 2, "tp": 2}, "takes no `tp=`"),
    ],
)
def test_a_mistake_is_refused_before_any_search(keywords, message):
    with pytest.raises(UsageError, match=message):
        plan(DENSE, hardware=CHIP, input_tokens=10, output_tokens=10, **keywords)


class Parsed(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_command_prints_the_answer_and_writes_a_report_in_which_names_stay_text(run, tmp_path):
    folder = tmp_path / "<script>alert(1)<img src=x> $a$ & 'b'"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(DENSE))
    words = shlex.split(
        f"--hardware {CHIP} --rate 60 --input-tokens 3000 --output-tokens 20 --requests 150"
        " --ttft-ms 250 --tpot-ms 30 --tp 1 --pp 1"
    )
    report = tmp_path / "plan.html"
    outcome = run("plan", "--model", folder, *words, "--report", report)
    leader = run("plan", "--model", folder, *words, "--json").json["best"][0]
    answer = f"for 60 requests a second is {leader['devices']} x {CHIP} in 1 machine."
    assert answer in outcome.out
    assert "p99 TTFT ms" in outcome.out
    assert f"{CHIP}, tp 1: {leader['devices']} devices" in outcome.err
    assert str(folder) in shlex.split(leader["commands"][0])

    page = Parsed(report.read_text(encoding="utf-8"))
    for text in (answer, str(folder), leader["commands"][-1], "weights", "opperf-ml train"):
        assert text in page.text
    assert "script" not in dict(page.tags)
    (address,) = [
        attrs[name] for _, attrs in page.tags for name in ("src", "href") if name in attrs
    ]
    assert address.startswith("data:image/svg+xml")


def test_long_prompts_with_no_target_for_ttft_get_the_devices_to_keep_up():
    load = {"input_tokens": 30_000, "output_tokens": 2, "requests": 40}
    (leader,) = planned(rate=20, tp=1, ttft_ms=None, **load).best
    assert leader.devices > 8, "more than the requests that their decodes alone keep in flight"
    assert not simulate_lines(leader, **load).overloaded


def test_a_slow_model_with_no_target_for_tpot_needs_no_more_than_with_a_loose_one():
    slow = {**DENSE, "num_hidden_layers": 160}
    load = {"rate": 4, "input_tokens": 16, "output_tokens": 50, "requests": 60, "ttft_ms": None}
    loose = planned(slow, tp=1, graph_mode="none", tpot_ms=1000, **load).best[0]
    assert loose.tpot_us > 200_000
    assert planned(slow, tp=1, graph_mode="none", tpot_ms=None, **load).devices == loose.devices


def test_a_chip_that_cannot_run_the_model_is_left_out_with_a_warning():
    result = planned(hardware=[CHIP, "h100-sxm"], dtype="fp8", rate=5, tp=1)
    assert [candidate.hardware for candidate in result.best] == ["h100-sxm"]
    assert any(f"{CHIP} has no fp8 arithmetic" in warning for warning in result.warnings)


def test_the_verdict_does_not_call_the_best_buy_the_highest_rate():
    result = planned(hardware=[CHIP, "h100-sxm"], price=[1, 100], devices=1, percentile=99)
    assert result.best[0].rate < result.best[1].rate
    assert verdict(result).startswith("The highest rate for the price is")


def test_degrees_that_make_no_split_are_named():
    assert "ep 3" in planned(MOE, rate=1, tp=2, ep=3).failure
    assert "at most 2 devices" in planned(rate=1, tp=4, devices=2).failure


def test_a_closed_loop_says_why_the_engine_would_refuse_it():
    load = {"devices": 1, "input_tokens": 9, "output_tokens": 9}
    result = plan(DENSE, hardware=CHIP, speculative_tokens=1, draft="mtp", **load)
    assert "no multi-token prediction layer" in result.failure


def test_settings_of_a_command_that_the_plan_drops_are_named(caplog):
    planned(command="vllm serve m --max-model-len 9000 --no-enable-prefix-caching", rate=1, tp=1)
    assert "of the command: the longest request, no prefix caching" in caplog.text


def test_a_reports_measuring_commands_name_what_was_planned(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(MOE))
    profile = tmp_path / "my chip.json"
    profile.write_text(json.dumps({"name": "my-chip", "like": CHIP}))
    report = tmp_path / "plan.html"
    planned(config, hardware=profile, rate=1, tp=1, ep=2, report=report)
    blocks = re.findall("<pre>(.*?)</pre>", report.read_text(encoding="utf-8"), re.DOTALL)
    lines = html.unescape("\n".join(blocks[-2:])).splitlines()
    training, benchmark, fit = (shlex.split(line)[1:] for line in lines)
    assert benchmark[benchmark.index("--model") + 1] == str(tmp_path), "as the server names it"
    training, fit = (cli._parser(words).parse_args(words) for words in (training, fit))
    assert training.hardware == fit.hardware == str(profile)
    assert (training.ep, fit.command) == (2, "$(cat server.sh)")


def test_a_report_of_the_decode_side_says_so_and_offers_no_benchmark_of_whole_requests(tmp_path):
    report = tmp_path / "plan.html"
    planned(rate=1, tp=1, decode_only=True, report=report)
    text = Parsed(report.read_text(encoding="utf-8")).text
    assert "only the decode side is counted" in text
    assert "tp 1, pp 1" in text
    assert "computed: the figure follows from" in text
    assert "vllm bench" not in text
