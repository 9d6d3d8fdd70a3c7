"""A server's flags and environment, from which each setting that is modelled is taken in turn."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from opperf_ml.core.errors import UsageError
from opperf_ml.llm.launch import known
from opperf_ml.llm.launch.shell import ServerCall

_FLAG = re.compile(r"(?P<name>-O|--?[A-Za-z][\w-]*)(?P<path>(?:\.[\w-]+)*)(?:=?(?P<value>.+))?")
# As in vLLM, a small letter is a power of 1,000 and a capital is a power of 1,024.
_SCALED = re.compile(r"(\d{1,18}(?:\.\d{1,18})?)([kmgKMG])")
_SCALES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_OFF = (False, "0", "false", "False")
_DEEPEST_PATH = 8
# Word processors and chat programs put these in place of plain dashes and quotes.
_TYPOGRAPHIC = re.compile(r"-?[\u2010-\u2015\u2212\uff0d\u2018\u2019\u201c\u201d]")


class Flags:
    """A setting is named as `--flag`, `--flag.key` or `VARIABLE`."""

    def __init__(self, call: ServerCall) -> None:
        self._settings: dict[str, Any] = {}
        self._helpers = call.helpers
        self._uncertain = call.uncertain
        self.positionals: list[str] = []
        if mistyped := next(filter(_TYPOGRAPHIC.match, call.arguments), None):
            raise UsageError(
                f"the command's {mistyped:.60} has a typographic dash or quote; type a plain one"
            )
        words = deque(call.arguments)
        while words:
            word = words.popleft()
            if flag := _as_flag(word):
                self._read_flag(flag, words)
            else:
                self.positionals.append(word)
        self._settings |= call.environment

    def has(self, flag: str) -> bool:
        return flag in self._settings

    def peek(self, flag: str) -> Any:
        """The value of a flag or None, without counting it as modelled."""
        return self._settings.get(flag)

    def take(self, *names: str) -> Any:
        """The value of a setting, under any of its names, or None. It then counts as modelled."""
        values = [_popped(self._settings, name.split(".")) for name in names]
        return next((value for value in values if value is not None), None)

    def text(self, *names: str) -> str | None:
        value = self.take(*names)
        if value is not None and (not isinstance(value, str) or value.startswith("$")):
            raise refusal(names[0], value, "a name")
        return value

    def whole(self, *names: str) -> int | None:
        value = self.take(*names)
        return None if value is None else whole_number(names[0], value)

    def wholes(self, *names: str) -> list[int] | None:
        """Numbers that are given as a list, or with commas between them."""
        value = self.take(*names)
        if value is None:
            return None
        listed = value if isinstance(value, list) else [value]
        words = re.findall(r"[^\s,\[\]]+", " ".join(map(str, listed)))
        return [whole_number(names[0], word) for word in words]

    def switch(self, *names: str) -> bool | None:
        value = self.take(*names)
        return None if value is None else value not in _OFF

    def json_object(self, name: str) -> dict[str, Any]:
        value = self.take(name) or {}
        if not isinstance(value, dict):
            raise refusal(name, value, "a JSON object")
        return value

    def notes(self) -> Iterator[str]:
        """Name all that has not been taken, unless it is harmless."""
        unmodelled = []
        unknown = list(self.positionals)
        for name, value in _flattened(self._settings):
            is_feature = name in known.OPTIONAL_FEATURES
            if name in known.HARMLESS or (is_feature and value in _OFF):
                continue
            if is_feature or name in known.UNMODELLED:
                unmodelled.append(name)
            elif name not in self._helpers:
                unknown.append(name)
        for name in unmodelled:
            yield f"{name:.100} can change time or memory, and is not modelled"
        for name in unknown:
            yield f"{name:.100} is not known, and is taken to change nothing"
        for name in self._uncertain:
            yield f"{name:.100} is set again after a condition, and is taken to have its last value"

    def _read_flag(self, flag: re.Match[str], words: deque[str]) -> None:
        name = known.SHORT_FLAGS.get(flag["name"], flag["name"].replace("_", "-"))
        path = flag["path"].replace("-", "_").split(".")[1:_DEEPEST_PATH]
        is_negated = name.startswith("--no-")
        name = _spelled_out(name.replace("--no-", "--", 1))
        value: Any = flag["value"]
        if is_negated:
            value = False
        elif name in known.LISTS:
            value = [value] if value else []
            # A variable that is not set may stand for more flags, so it is left to be named.
            while _value_follows(words) and not (value and words[0].startswith("$")):
                value.append(words.popleft())
        elif value is None:
            takes_value = name not in known.SWITCHES and _value_follows(words)
            value = words.popleft() if takes_value else True
        if isinstance(value, str):
            value = _decoded(name, value, is_dotted=bool(path))
        if name == "--optimization-level" and (path or isinstance(value, dict)):
            name = "--compilation-config"  # Which older releases shorten to -O.
        elif name == "--compilation-config" and not path and str(value).isdecimal():
            path = ["mode"]
        for key in reversed(path):
            value = {key: value}
        self._settings = merged(self._settings, {name: value})


def whole_number(name: str, value: Any) -> int:
    if scaled := _SCALED.fullmatch(str(value)):
        return int(float(scaled[1]) * _SCALES[scaled[2]])
    if not re.fullmatch(r"\d{1,18}", str(value)):
        raise refusal(name, value, "a whole number")
    return int(value)


def refusal(name: str, value: Any, requirement: str) -> UsageError:
    if value is True:
        return UsageError(f"the command's {name} has no value; it must be {requirement}")
    if "$" in str(value):
        return UsageError(f"the command's {name} is {value!r:.60}, which its text does not set")
    return UsageError(f"the command's {name} is {value!r:.60}; it must be {requirement}")


def merged(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with the changes, which reach into any object that both have."""
    result = dict(settings)
    for name, value in changes.items():
        both_are_objects = isinstance(value, Mapping) and isinstance(result.get(name), Mapping)
        result[name] = merged(result[name], value) if both_are_objects else value
    return result


def _as_flag(word: str) -> re.Match[str] | None:
    return _FLAG.fullmatch(word.replace("\n", " ").strip())


def _value_follows(words: deque[str]) -> bool:
    return bool(words) and not _as_flag(words[0])


def _spelled_out(name: str) -> str:
    candidates = known.MODELLED.starting_with(name)
    return candidates.pop() if len(candidates) == 1 else name


def _decoded(name: str, text: str, is_dotted: bool) -> Any:
    """A JSON argument's contents. Any other value stays text."""
    is_object = text.lstrip().startswith("{")
    if name in known.HARMLESS or not (is_object or is_dotted):
        return text
    if text.count("{") + text.count("[") > 200:
        raise UsageError(f"the command's {name} has too many brackets to be its settings")
    try:
        return json.loads(text)
    except ValueError as error:
        # An address that the text does not set need not stop the rest from being read.
        if not is_object or name in known.UNMODELLED:
            return text
        raise UsageError(f"the command's {name} is not valid JSON: {error}") from None


def _popped(settings: dict[str, Any], path: list[str]) -> Any:
    name, *keys = path
    if not keys:
        return settings.pop(name, None)
    inner = settings.get(name, {})
    if not isinstance(inner, dict):
        raise refusal(name, inner, "a JSON object")
    return _popped(inner, keys)


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        # How a cache travels between servers is one matter, however many settings it has.
        if isinstance(value, dict) and name != "--kv-transfer-config":
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
