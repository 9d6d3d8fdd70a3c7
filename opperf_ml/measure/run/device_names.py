"""Reading the list of devices that a user names, such as `npu:0-3,6`."""

import re

from opperf_ml.core.errors import UsageError

_KINDS = ("npu", "cuda", "cpu")
_MOST_DEVICES = 64
_NUMBER_OR_RANGE = r"\d{1,3}(?:-\d{1,3})?"


def device_names(text: str) -> list[str]:
    """Spell out each device: `npu:0-2,5` gives npu:0, npu:1, npu:2 and npu:5."""
    compact = re.sub(r"\s", "", text.lower())
    if compact == "cpu":
        return ["cpu"]
    if compact in _KINDS:
        return [f"{compact}:0"]

    kind = compact.partition(":")[0]
    pattern = rf"{kind}:{_NUMBER_OR_RANGE}(?:,(?:{kind}:)?{_NUMBER_OR_RANGE})*"
    if kind not in _KINDS or not re.fullmatch(pattern, compact):
        raise UsageError(
            f"device is {text!r:.60}; it must be npu, cuda or cpu, with numbers as in npu:0 or"
            " npu:0-3,6"
        )

    ranges = [_numbers(part) for part in re.findall(_NUMBER_OR_RANGE, compact)]
    numbers = [number for span in ranges for number in span]
    has_repeats = len(set(numbers)) < len(numbers)
    if not all(ranges) or has_repeats or len(numbers) > _MOST_DEVICES:
        raise UsageError(
            f"device is {text!r:.60}; name up to {_MOST_DEVICES} devices once each, with rising"
            " ranges"
        )
    return [f"{kind}:{number}" for number in numbers]


def _numbers(number_or_range: str) -> range:
    """The numbers that `5` or `0-2` stands for. A falling range has none."""
    first, _, last = number_or_range.partition("-")
    return range(int(first), int(last or first) + 1)
