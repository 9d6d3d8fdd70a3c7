"""Request logs are read as their tools write them, and what they leave open is never guessed."""

import json

import numpy as np
import pandas as pd
import pytest

from opperf_ml.core.errors import DataError
from opperf_ml.data.tables.arrivals import read_arrivals

MOST = 10_000
LENGTHS = {"input_tokens": [600, 20, 1100], "output_tokens": [50, 1, 10]}


def as_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def hashed(timestamp, input_length, output_length, blocks, **others):
    lengths = {"input_length": input_length, "output_length": output_length}
    return {"timestamp": timestamp, **lengths, "hash_ids": list(blocks), **others}


BENCH_RUN = {
    "total_input_tokens": 1720,
    "input_lens": [600, 30, 20, 1100],
    "output_lens": [50, 7, 1, 10],
    "start_times": [900.0, 900.1, 900.25, 909.5],
    "errors": ["", "Timeout", "", ""],
    "itls": [[0.1], [], [], [0.1, 0.2]],
    "percentiles": [50, 99],
}
# The same three requests, and how many failed ones are among them.
SAME_REQUESTS = {
    "ours, out of order": (
        "arrival_ms,input_tokens,output_tokens\n9600,1100,10\n100,600,50\n350,20,1\n",
        0,
    ),
    "ours, with errors": (
        "arrival_s,input_tokens,output_tokens,error\n0,600,50,\n,,,lost\n.25,20,1,None\n9.5,1100,10,\n",
        1,
    ),
    "azure": (
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.9000000,600,50\n"
        "2023-11-17 00:00:00.1500000,20,1\n2023-11-17 00:00:09.4000000,1100,10\n",
        0,
    ),
    "azure, with zones": (
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-10 00:00:00+00:00,600,50\n"
        "2024-05-10T08:00:00.25+08:00,20,1\n2024-05-09 23:00:09.5-01,1100,10\n",
        0,
    ),
    "burstgpt": (
        "Timestamp,Model,Request tokens,Response tokens,Total tokens\n5,a,600,50,650\n"
        "5.1,a,0,4,4\n5.2,a,9,0,9\n5.25,a,20,1,21\n14.5,a,1100,10,1110\n",
        2,
    ),
    "vidur": (
        "arrived_at,num_prefill_tokens,num_decode_tokens\n0,600,50\n0.25,20,1\n9.5,1100,10\n",
        0,
    ),
    "mooncake": (
        as_lines(
            hashed(0, 600, 50, range(2)), hashed(250, 20, 1, [7]), hashed(9500, 1100, 10, range(3))
        ),
        0,
    ),
    "bailian": (
        as_lines(
            hashed(0, 600, 50, range(38), chat_id=1),
            hashed(0.25, 20, 1, range(2), chat_id=2),
            hashed(9.5, 1100, 10, range(69), chat_id=3),
        ),
        0,
    ),
    "llmservingsim": (
        as_lines(
            {"arrival_time": 1777142984, "input_toks": 600, "output_toks": 50},
            {"arrival_time": 1777142984.25, "input_toks": 20, "output_toks": 1},
            {"arrival_time": 1777142993.5, "input_toks": 1100, "output_toks": 10},
        ),
        0,
    ),
    "vllm bench serve": (json.dumps(BENCH_RUN), 1),
    "vllm bench serve, indented": (json.dumps(BENCH_RUN, indent=2), 1),
    "a JSON list": (
        pd.DataFrame({"arrival_s": [0, 0.25, 9.5], **LENGTHS}).to_json(orient="records", indent=1),
        0,
    ),
}


@pytest.fixture
def read(tmp_path):
    def read(text, most_rows=MOST, **options):
        (tmp_path / "log").write_text(text)
        return read_arrivals(tmp_path / "log", most_rows, **options)

    return read


def requests_of(log):
    return log.arrival_us.tolist(), log.input_tokens.tolist(), log.output_tokens.tolist()


@pytest.mark.parametrize("layout", SAME_REQUESTS)
def test_every_layout_gives_the_same_requests(read, layout):
    text, failed = SAME_REQUESTS[layout]
    log = read(text)
    assert requests_of(log) == ([0, 250_000, 9_500_000], *LENGTHS.values())
    assert log.failed == failed


@pytest.mark.parametrize(
    ("name", "requests", "seconds", "input_tokens", "output_tokens"),
    [
        ("azure_conv.csv", 2000, 424.3, 2_209_565, 529_807),
        ("vidur_splitwise_conv.csv", 2000, 424.3, 2_209_565, 529_807),
        ("mooncake_conversation.jsonl", 2000, 669.0, 27_441_774, 704_602),
        ("llmservingsim_vllm_requests.jsonl", 300, 29.1, 258_691, 199_486),
    ],
)
def test_real_logs_have_their_totals(shared, name, requests, seconds, input_tokens, output_tokens):
    log = read_arrivals(shared / "data/traces" / name, MOST)
    assert len(log.prefixes) == requests
    assert round(log.arrival_us[-1] / 1e6, 1) == seconds
    assert (log.input_tokens.sum(), log.output_tokens.sum()) == (input_tokens, output_tokens)


def test_mooncakes_prompts_repeat_as_much_as_is_published(shared):
    log = read_arrivals(shared / "data/traces/mooncake_conversation.jsonl", MOST)
    seen = set()
    repeated = 0
    for prefix in log.prefixes:
        repeated += sum(tokens for key, tokens in prefix if key in seen)
        seen.update(key for key, _ in prefix)
    assert round(repeated / log.input_tokens.sum(), 2) == 0.29


def test_lengths_alone_need_a_pace(shared):
    path = shared / "data/traces/vidur_arxiv_lengths.csv"
    log = read_arrivals(path, MOST, needs_times=False)
    assert log.input_tokens.tolist() == pd.read_csv(path)["num_prefill_tokens"].tolist()
    assert log.arrival_us.tolist() == [0] * 2000
    with pytest.raises(DataError, match="`rate=` or `concurrency=`"):
        read_arrivals(path, MOST)


def test_a_benchmarks_summary_is_sent_to_fit_runs(shared):
    with pytest.raises(DataError, match=r"totals and no requests.*opperf-ml fit-runs"):
        read_arrivals(shared / "data/traces/vllm_bench_summary.json", MOST)


@pytest.mark.parametrize(
    ("name", "failed"),
    [("azure-style.csv", 0), ("mooncake-style.jsonl", 0), ("failed-rows.csv", 2)],
)
def test_the_made_up_logs_agree(shared, name, failed):
    loads = shared / "data/made-up/loads"
    log = read_arrivals(loads / name, MOST)
    assert requests_of(log) == requests_of(read_arrivals(loads / "requests.csv", MOST))
    assert log.failed == failed


def test_dicts_frames_and_parquet_agree(tmp_path):
    times = np.array(
        ["2025-01-01T00:00:01", "2025-01-01T00:00:00", "2025-01-01T00:00:03"], "M8[ns]"
    )
    hashes = [[1, 2], [1], [1, 2, 3]]
    columns = {"timestamp": times, **LENGTHS, "hash_ids": hashes, "block_tokens": 512}
    pd.DataFrame(columns).to_parquet(tmp_path / "log.parquet")
    log = read_arrivals(columns, MOST)
    assert requests_of(log) == ([0, 1e6, 3e6], [20, 600, 1100], [1, 50, 10])
    for table in (pd.DataFrame(columns), tmp_path / "log.parquet"):
        other = read_arrivals(table, MOST)
        assert (requests_of(other), other.prefixes) == (requests_of(log), log.prefixes)


def test_a_named_prefix_is_one_segment_within_the_prompt():
    columns = {
        "input_tokens": [600, 20, 600, 600, 600],
        "output_tokens": 5,
        "prefix_id": ["chat", "chat", "", np.nan, "tools"],
        "prefix_tokens": [100, 100, 100, np.nan, 0],
        "cached_tokens": [100, 20, None, np.nan, 0],
    }
    log = read_arrivals(columns, MOST, needs_times=False)
    assert log.prefixes == [(("chat", 100),), (("chat", 20),), (), (), ()]
    assert log.cached_tokens.tolist() == [100, 19, 0, 0, 0]


def test_equal_blocks_after_unlike_starts_are_not_shared(read):
    log = read(as_lines(*(hashed(0, 1100, 5, ids) for ids in ([1, 2, 3], [1, 2, 4], [9, 2, 3]))))
    first, same_start, other_start = log.prefixes
    assert [tokens for _, tokens in first] == [512, 512, 76]
    assert first[:2] == same_start[:2]
    assert first[2] != same_start[2]
    assert not set(first) & set(other_start)


def test_times_that_are_not_needed_only_give_the_order(read):
    header = "timestamp,input_tokens,output_tokens\n"
    assert requests_of(read(header + "7,1,1\n3,2,1\n", needs_times=False))[:2] == ([0, 0], [2, 1])
    assert requests_of(read(header + "7,1,1\n3,2,1\n?,3,1\n", needs_times=False))[1] == [1, 2, 3]


def test_a_field_that_only_a_late_record_has_is_used(read):
    plain = {"arrival_s": 0, "input_tokens": 50, "output_tokens": 5}
    late = [{**plain, "cached_tokens": 32}, {**plain, "error": "lost"}]
    log = read(as_lines(*[plain] * 2500, *late))
    assert (log.cached_tokens.sum(), log.failed) == (32, 1)


OURS = "arrival_s,input_tokens,output_tokens"
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
MOONCAKE = as_lines(hashed(0, 600, 5, [1, 2]))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("timestamp,input_tokens,output_tokens\n5,1,1\n", "unit; rename the column to arrival_s"),
        ("timestamp,input_length,output_length\n5,1,1\n", "unit; rename"),
        ("arrival_time,input_tokens,output_tokens\n5,1,1\n", "unit; rename"),
        (AZURE + "45246.76,1,1\n", "unit; rename"),
        (as_lines(hashed(5, 64, 1, [1, 2], block_tokens=32)), "unit; rename"),
        (AZURE + "03/04/2025 09:00:00,1,1\n", "line 2: TIMESTAMP.*a date and time like"),
        (AZURE + "2025-03-04 09:00:00Z,1,1\n2025-03-04 09:00:00,1,1\n", "line 3.*no zone"),
        (OURS + ',hash_ids\n0,40,1,"[1, 2]"\n', "line 2.*block_tokens column"),
        (MOONCAKE + as_lines(hashed(1, 600, 5, range(38))), "line 2.*not Mooncake's blocks of 512"),
        (OURS + ',hash_ids,block_tokens\n0,40,1,"[1, 2]",64\n', "too many"),
        (OURS + ",prefix_id\n0,40,1,a\n", "both prefix_id and prefix_tokens"),
        (OURS + ",cached_tokens\n0,40,1,41\n", "line 2: cached_tokens is 41"),
        (OURS + ",arrival_ms\n0,1,1,0\n", "keep one"),
        (OURS + "\n0,1,1\n1,5,-2\n", "line 3: output_tokens"),
        (OURS + "\n0,1,1\n1,5,\n", "line 3: output_tokens"),
        (OURS + "\n0,1,0\n", "every request.*failed"),
        (OURS + "\n", "no rows"),
        (MOONCAKE + "\n" + MOONCAKE[:30], "line 3: not valid JSON"),
        (MOONCAKE + "[1]\n", "line 2: a request is an object"),
        (as_lines(BENCH_RUN, BENCH_RUN), "several benchmark runs"),
        (json.dumps({**BENCH_RUN, "errors": [""]}), "unlike lengths"),
        ("a,b\n1,2\n", "needs input_tokens and output_tokens.*it has a, b"),
    ],
)
def test_what_cannot_be_read_for_sure_is_refused(read, text, reason):
    with pytest.raises(DataError, match=reason):
        read(text)


@pytest.mark.parametrize("text", [OURS + "\n" + "0,bad,1\n" * 4, "{bad}\n" * 4])
def test_a_log_that_is_too_long_is_refused_before_it_is_parsed(read, text):
    with pytest.raises(DataError, match="over 3 requests"):
        read(text, most_rows=3)


def test_a_log_at_the_limit_is_read(read):
    assert len(read("A title\n" + OURS + "\n" + "0,1,1\n" * 3, most_rows=3).prefixes) == 3
