"""From the text of a shell script to the environment and the arguments of the server in it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from opperf_ml.core.errors import UsageError

MOST_CHARACTERS = 65_536  # Of the text, and of all that its variables stand for.

# Pasted lines often have spaces or a comment after the backslash.
_CONTINUATION = r"\\(?:[ \t]+(?:\#[^\n]*)?)?(?:\n|\Z)"
_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*+\)|`[^`]*`"
_PLACEHOLDER = r"<\w(?:[\w ./-]*\w)?>"  # As tutorials write <MODEL_PATH>.
_PIECE = re.compile(
    rf"""'(?P<single>[^']*)'
    | "(?P<double>(?:[^"\\]|\\.)*+)"
    | (?P<unknown>{_SUBSTITUTION}|{_PLACEHOLDER})
    | (?!{_CONTINUATION})\\(?P<escaped>.)
    | (?P<bare>[^\s'"\\;&|<>`$]+|\$(?:\{{[^{{}}]*\}}|\w*))""",
    re.VERBOSE | re.DOTALL,
)
_TOKEN = re.compile(
    rf"""(?P<gap>[^\S\n]+|{_CONTINUATION}|\#[^\n]*)
    | (?!{_PLACEHOLDER})(?P<redirection>[\d&]?[<>]+&?[ \t]*(?:"[^"]*"|{_SUBSTITUTION}|[^\s;&|])*+)
    | (?P<end>[\n;&|])
    | (?P<word>(?:{_PIECE.pattern})++)""",
    re.VERBOSE | re.DOTALL,
)
_VARIABLE = re.compile(r"\$(?P<plain>\w+)|\$\{(?P<braced>\w+)(?::?[-=](?P<default>[^{}]*))?\}")
_ESCAPE_OR_VARIABLE = re.compile(rf'\\(?P<escaped>["\\$`\n])|{_VARIABLE.pattern}')
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)

_SERVER_MODULE = "vllm.entrypoints.openai.api_server"
_PROGRAMS = ("vllm", "vllm.entrypoints.cli.main")
_OTHER_ENGINES = {
    "sglang": "SGLang",
    "trtllm": "TensorRT-LLM",
    "mindie": "MindIE",
    "lmdeploy": "LMDeploy",
    "text-generation-launcher": "TGI",
}


class ServerCall(NamedTuple):
    environment: dict[str, str]
    arguments: list[str]  # Those after `vllm serve`.
    helpers: frozenset[str]  # The variables that the text itself reads.


def server_call(text: object) -> ServerCall:
    """A variable that the text does not set stays as it is written, and so does `$(...)`."""
    if not isinstance(text, str):
        raise UsageError(f"the command is {text!r:.60}; it must be the text of a `vllm serve` line")
    if len(text) > MOST_CHARACTERS:
        raise UsageError(f"the command has over {MOST_CHARACTERS:,} characters")
    shell = _Shell()
    calls = []
    for statement in _statements(text.replace("\r\n", "\n")):
        words = shell.expanded(statement)
        start = _arguments_start(words)
        if start is None:
            shell.note_variables(words)
        else:
            environment = shell.environment() | _assignments(words[:start])
            calls.append(ServerCall(environment, words[start:], frozenset(shell.read)))
    if not calls:
        raise _no_server(text)
    if len(calls) > 1:
        raise UsageError(f"the command starts {len(calls)} servers; give the lines of one")
    return calls[0]


@dataclass
class _Shell:
    variables: dict[str, str] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    substituted_characters: int = 0

    def expanded(self, statement: list[str]) -> list[str]:
        words = []
        for word in statement:
            text = "".join(map(self._piece, _PIECE.finditer(word)))
            words += text.split() if _VARIABLE.fullmatch(word) else [text]
        return words

    def note_variables(self, words: list[str]) -> None:
        if words[:1] == ["unset"]:
            self.exported -= set(words)
        elif words[:1] == ["export"]:
            self.variables |= _assignments(words)
            self.exported |= {word.partition("=")[0] for word in words[1:]}
        elif all(map(_ASSIGNMENT.fullmatch, words)):
            self.variables |= _assignments(words)

    def environment(self) -> dict[str, str]:
        return {name: value for name, value in self.variables.items() if name in self.exported}

    def _piece(self, piece: re.Match[str]) -> str:
        kind = str(piece.lastgroup)
        if kind in ("double", "bare"):
            return _ESCAPE_OR_VARIABLE.sub(self._meaning, piece[kind])
        return piece[kind]

    def _meaning(self, written: re.Match[str]) -> str:
        if written["escaped"]:
            return written["escaped"].strip("\n")
        name = written["plain"] or written["braced"]
        self.read.add(name)
        fallback = written[0] if written["default"] is None else written["default"]
        value = self.variables.get(name, fallback)
        self.substituted_characters += len(value)
        if self.substituted_characters > MOST_CHARACTERS:
            raise UsageError(f"the command's variables come to over {MOST_CHARACTERS:,} characters")
        return value


def _statements(text: str) -> list[list[str]]:
    """A line that begins with a flag goes on from the last, even if a backslash was lost."""
    statements: list[list[str]] = []
    has_ended = True
    for kind, token in _tokens(text):
        if kind == "end":
            has_ended = True
        elif kind == "word":
            if has_ended and not (statements and token.startswith("-")):
                statements.append([])
            statements[-1].append(token)
            has_ended = False
    return statements


def _tokens(text: str) -> Iterator[tuple[str, str]]:
    position = 0
    while position < len(text):
        token = _TOKEN.match(text, position)
        if not token:
            raise UsageError(f"the command has a quote that is not closed: {text[position:]!r:.60}")
        yield str(token.lastgroup), token[0]
        position = token.end()


def _arguments_start(words: list[str]) -> int | None:
    """Whatever comes before the program, such as `nohup` or `docker run`, is passed over."""
    if _SERVER_MODULE in words:
        return words.index(_SERVER_MODULE) + 1
    for index, (program, action) in enumerate(pairwise(words)):
        if program.rpartition("/")[2] in _PROGRAMS and action == "serve":
            return index + 2
    return None


def _assignments(words: list[str]) -> dict[str, str]:
    return {match[1]: match[2] for match in map(_ASSIGNMENT.fullmatch, words) if match}


def _no_server(text: str) -> UsageError:
    for program, engine in _OTHER_ENGINES.items():
        if program in text.lower():
            return UsageError(
                f"the command starts {engine}, and only vLLM's launch lines are read; give the"
                " model and its options instead, such as `tp=` and `engine=`"
            )
    return UsageError(f"the command has no `vllm serve` or `python -m {_SERVER_MODULE}`")
