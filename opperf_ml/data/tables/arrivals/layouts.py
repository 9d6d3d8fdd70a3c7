"""The layouts in which tools write request logs. A log's columns show which one it has."""

from typing import NamedTuple

from opperf_ml.core.errors import DataError
from opperf_ml.core.fields import column_key
from opperf_ml.data.tables.sheet import Sheet

SECOND_US = 1e6
MILLISECOND_US = 1e3

# Any layout may have these columns too. Each time column comes with its unit.
TIME_UNITS_US = {"arrival_s": SECOND_US, "arrival_ms": MILLISECOND_US, "arrival_us": 1.0}
ERROR_KEYS = ("error", "errors")
PREFIX_KEYS = ("prefix_id", "prefix_tokens")
HASH_KEYS = ("hash_ids", "block_tokens")
CACHED_KEY = "cached_tokens"
# A plain `ttft_ms` is not among these, because in a server's log that is what was measured.
TTFT_TARGET_UNITS_US = {"ttft_target_ms": MILLISECOND_US, "ttft_target_us": 1.0}
TPOT_TARGET_UNITS_US = {"tpot_target_ms": MILLISECOND_US, "tpot_target_us": 1.0}


class Layout(NamedTuple):
    """One tool's columns, with their titles as that tool spells them."""

    name: str
    input_title: str
    output_title: str
    time_title: str = "timestamp"
    time_unit_us: float | None = None  # Without one, only dates can be read from that column.
    block_tokens: int | None = None  # What each of its `hash_ids` stands for.
    telltale_key: str | None = None  # Parts it from the layouts that have the same titles.
    empty_prompt_is_failure: bool = False

    @property
    def length_keys(self) -> tuple[str, str]:
        return column_key(self.input_title), column_key(self.output_title)

    @property
    def time_key(self) -> str:
        return column_key(self.time_title)

    def fits(self, sheet: Sheet) -> bool:
        if self.telltale_key and not sheet.has(self.telltale_key):
            return False
        # A log that states its block size is not one of those whose size goes without saying.
        if self.block_tokens and sheet.has("block_tokens"):
            return False
        return sheet.has(*self.length_keys)


# The first that fits a log is taken.
LAYOUTS = (
    Layout("opperf-ml", "input_tokens", "output_tokens"),
    Layout("Azure", "ContextTokens", "GeneratedTokens"),
    Layout(
        "BurstGPT",
        "Request tokens",
        "Response tokens",
        time_unit_us=SECOND_US,
        empty_prompt_is_failure=True,
    ),
    Layout("Vidur", "num_prefill_tokens", "num_decode_tokens", "arrived_at", SECOND_US),
    Layout(
        "Qwen-Bailian",
        "input_length",
        "output_length",
        time_unit_us=SECOND_US,
        block_tokens=16,
        telltale_key="chat_id",
    ),
    Layout(
        "Mooncake",
        "input_length",
        "output_length",
        time_unit_us=MILLISECOND_US,
        block_tokens=512,
        telltale_key="hash_ids",
    ),
    Layout("LLMServingSim", "input_toks", "output_toks", "arrival_time", SECOND_US),
    Layout("vllm bench serve", "input_lens", "output_lens", "start_times", SECOND_US),
    # These are Mooncake's and Qwen-Bailian's titles, in a log that is neither's.
    Layout("", "input_length", "output_length"),
)

# What some layout calls its times. Outside that layout, the name does not give a unit.
UNITLESS_TIME_KEYS = tuple(dict.fromkeys(layout.time_key for layout in LAYOUTS))

KNOWN_KEYS = frozenset(
    [*TIME_UNITS_US, *UNITLESS_TIME_KEYS, *ERROR_KEYS, *PREFIX_KEYS, *HASH_KEYS, CACHED_KEY]
    + list(TTFT_TARGET_UNITS_US | TPOT_TARGET_UNITS_US)
    + [key for layout in LAYOUTS for key in layout.length_keys]
    + [layout.telltale_key for layout in LAYOUTS if layout.telltale_key]
)


def find_layout(sheet: Sheet) -> Layout:
    for layout in LAYOUTS:
        if layout.fits(sheet):
            return layout
    if sheet.has("total_input_tokens", "total_output_tokens"):
        raise summary_refusal(sheet.path)
    tools = ", ".join(layout.name for layout in LAYOUTS[1:] if layout.name)
    raise DataError(
        f"{sheet.path} needs input_tokens and output_tokens as columns, or the columns of a log"
        f" from one of {tools}; it has {', '.join(sheet.header) or 'none':.200}"
    )


def summary_refusal(name: object) -> DataError:
    return DataError(
        f"{name} holds a benchmark's totals and no requests; run `vllm bench serve` with"
        " --save-detailed to keep them, or fit to these totals with `opperf-ml fit-runs`"
    )
