"""Rewording the library's messages, which name an option by its keyword, to name its flag."""

import re

# `budget=`, `mix=True`, `deadlines=False`, `tp=8` or `device="cpu"`, with the backticks.
_KEYWORD = re.compile(
    r'`(?P<name>[a-z_]+)=(?:True|(?P<off>False)|(?P<number>\d+)|"(?P<value>[^"`]*)")?`'
)
_FLAG_OF_KEYWORD = {"base": "from"}  # Python reserves the word `from`.


def with_flags(message: str) -> str:
    """Return `message` with each keyword as a flag: `device="cpu"` becomes --device cpu."""
    return _KEYWORD.sub(_as_flag, message)


def _as_flag(keyword: re.Match[str]) -> str:
    name = _FLAG_OF_KEYWORD.get(keyword["name"], keyword["name"])
    start = "--no-" if keyword["off"] else "--"
    flag = start + name.replace("_", "-")
    value = keyword["value"] or keyword["number"]
    return f"{flag} {value}" if value else flag
