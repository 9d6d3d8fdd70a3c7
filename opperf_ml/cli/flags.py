"""The library names an option by its keyword. The command shows the flag."""

import re

_KEYWORD = re.compile(r'`([a-z_]+)=(?:True|"([^"`]*)")?`')
_RENAMED = {"base": "from"}


def with_flags(message: str) -> str:
    def flag(keyword: re.Match[str]) -> str:
        name, value = _RENAMED.get(keyword[1], keyword[1]).replace("_", "-"), keyword[2]
        return f"--{name} {value}" if value else f"--{name}"

    return _KEYWORD.sub(flag, message)
