"""From the text of a shell script to the environment and the arguments of the server in it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import dropwhile, pairwise
from typing import NamedTuple

from opperf_ml.core.errors import UsageError

MOST_CHARACTERS = 65_536  # Of the text, and of all that its variables stand for.

# Pasted lines often have spaces or a comment after the backslash.
_CONTINUATION = r"\\(?:[ \t]+(?:\#[^\n]*)?)?(?:\n|\Z)"
_WINDOWS_CONTINUATION = r"[\^`][ \t]*\n"  # Those of cmd and of PowerShell.
_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`"
_PLACEHOLDER = r"<\w(?:[\w ./-]*\w)?>"  # As tutorials write <MODEL_PATH>.
_PIECE = re.compile(
    rf"""'(?P<single>[^']*)'
    | "(?P<double>(?:[^"\\]|\\.)*)"
    | (?P<unknown>{_SUBSTITUTION}|{_PLACEHOLDER})
    | (?!{_CONTINUATION})\\(?P<escaped>.)
    | (?P<bare>[^\s'"\\;&|<>`$]+|\$(?:\{{[^{{}}]*\}}|\w*))""",
    re.VERBOSE | re.DOTALL,
)
_PROMPT = r">[ \t]+(?=-)"  # A terminal shows it before each further line of a command.
_ARRAY = re.compile(
    r"""(?P<array>[A-Za-z_]\w*)(?P<adds>\+?)=\(
    (?P<elements>(?:'[^']*'|"(?:[^"\\]|\\.)*"|\#[^\n]*\n|\([^()]*\)|[^()'"\#])*)\)""",
    re.VERBOSE | re.DOTALL,
)
_TOKEN = re.compile(
    rf"""(?P<gap>[^\S\n]+|{_CONTINUATION}|{_WINDOWS_CONTINUATION}|{_PROMPT}|\#[^\n]*)
    | (?!{_PLACEHOLDER})(?P<redirection>[\d&]?[<>]+&?[ \t]*(?:"[^"]*"|{_SUBSTITUTION}|[^\s;&|])*)
    | (?P<end>[\n;&|])
    | (?P<word>{_ARRAY.pattern}|(?:{_PIECE.pattern})+)""",
    re.VERBOSE | re.DOTALL,
)
_VARIABLE = re.compile(
    r"\$(?P<plain>\w+)|\$\{(?P<braced>\w+)(?::?[-=](?P<default>[^{}]*)|:?\?[^{}]*)?\}"
)
_ESCAPE_OR_VARIABLE = re.compile(rf'\\(?P<escaped>["\\$`\n])|{_VARIABLE.pattern}')
_WHOLE_ARRAY = re.compile(r'"?\$\{(\w+)\[[@*]\]\}"?')
_ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)(?P<adds>\+?)=(?P<value>.*)", re.DOTALL)
_BEFORE_AN_ASSIGNMENT = ("then", "else", "do", "{", "local", "readonly", "declare", "-a", "-r")
_CODE_FENCE = re.compile(r"^[ \t]*```\w*[ \t]*$", re.MULTILINE)  # Copied with a Markdown block.
_SHELL = re.compile(r"(.*[/=])?(ba|z)?sh")
_SCRIPT_FLAG = re.compile(r"-[a-z]*c")
_CONDITIONS = ("if", "case", "while", "[", "[[", "test")

_SERVER_MODULE = "vllm.entrypoints.openai.api_server"
_PROGRAMS = ("vllm", "vllm.entrypoints.cli.main")
_SERVER_IMAGE = re.compile(r".*/vllm-openai[\w-]*([:@].*)?")  # It starts the server by itself.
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
    uncertain: list[str]  # Those of them whose value may depend on a condition.


def server_call(text: object) -> ServerCall:
    """A variable that the text does not set stays as it is written, and so does `$(...)`."""
    if not isinstance(text, str):
        raise UsageError(f"the command is {text!r:.60}; it must be the text of a `vllm serve` line")
    if len(text) > MOST_CHARACTERS:
        raise UsageError(f"the command has over {MOST_CHARACTERS:,} characters")
    script = _CODE_FENCE.sub("", text.replace("\r\n", "\n").removeprefix("\ufeff"))
    shell = _Shell()
    calls = []
    for words in shell.commands(script):
        start = _arguments_start(words)
        if start is None:
            shell.note_variables(words)
        else:
            environment = shell.environment() | _assignments(words[:start])
            helpers = frozenset(shell.read)
            calls.append(ServerCall(environment, words[start:], helpers, shell.uncertain()))
    if not calls:
        raise _no_server(text)
    if len(calls) > 1:
        raise UsageError(f"the command starts {len(calls)} servers; give the lines of one")
    return calls[0]


@dataclass
class _Shell:
    variables: dict[str, str] = field(default_factory=dict)
    arrays: dict[str, list[str]] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    changed_after_a_condition: set[str] = field(default_factory=set)
    has_met_a_condition: bool = False
    read: set[str] = field(default_factory=set)
    substituted_characters: int = 0

    def commands(self, script: str) -> Iterator[list[str]]:
        """Each command's words, and those inside a `bash -c` that has to do with vLLM."""
        for words in map(self._expanded, _statements(script)):
            inner = _inner_script_index(words)
            if inner is None:
                yield words
            else:
                yield ["export", *filter(_ASSIGNMENT.fullmatch, words[:inner])]
                yield from map(self._expanded, _statements(words[inner]))

    def note_variables(self, words: list[str]) -> None:
        words = list(dropwhile(_BEFORE_AN_ASSIGNMENT.__contains__, words))
        command = words[0] if words else ""
        if command in _CONDITIONS:
            self.has_met_a_condition = True
        elif command == "unset":
            for name in words[1:]:
                self.variables.pop(name, None)
        elif command == "export":
            self._assign(words)
            self.exported |= {word.partition("=")[0].rstrip("+") for word in words[1:]}
        elif all(map(_ASSIGNMENT.fullmatch, words)):
            self._assign(words)

    def uncertain(self) -> list[str]:
        return sorted(self.changed_after_a_condition & self.read)

    def environment(self) -> dict[str, str]:
        return {name: value for name, value in self.variables.items() if name in self.exported}

    def _expanded(self, statement: list[str]) -> list[str]:
        words = []
        for word in statement:
            if array := _ARRAY.fullmatch(word):
                self._assign_array(array)
            else:
                words += self._words_of(word)
        return words

    def _assign(self, words: list[str]) -> None:
        for assignment in filter(None, map(_ASSIGNMENT.fullmatch, words)):
            name = assignment["name"]
            self._note_change(name)
            kept = self.variables.get(name, "") if assignment["adds"] else ""
            self.variables[name] = kept + assignment["value"]

    def _assign_array(self, assignment: re.Match[str]) -> None:
        name = assignment["array"]
        self._note_change(name)
        elements = list(self.arrays.get(name, [])) if assignment["adds"] else []
        for kind, token in _tokens(assignment["elements"]):
            if kind == "word":
                elements += self._words_of(token)
        self.arrays[name] = elements

    def _note_change(self, name: str) -> None:
        if self.has_met_a_condition and (name in self.variables or name in self.arrays):
            self.changed_after_a_condition.add(name)

    def _words_of(self, word: str) -> list[str]:
        array = _WHOLE_ARRAY.fullmatch(word)
        if array and array[1] in self.arrays:
            elements = self.arrays[array[1]]
            self._note_use(array[1], " ".join(elements))
            return elements
        text = "".join(map(self._piece, _PIECE.finditer(word)))
        return text.split() if _VARIABLE.fullmatch(word) else [text]

    def _piece(self, piece: re.Match[str]) -> str:
        kind = str(piece.lastgroup)
        if kind in ("double", "bare"):
            return _ESCAPE_OR_VARIABLE.sub(self._meaning, piece[kind])
        return piece[kind]

    def _meaning(self, written: re.Match[str]) -> str:
        if written["escaped"]:
            return written["escaped"].strip("\n")
        name = written["plain"] or written["braced"]
        if written["default"] is None:
            value = self.variables.get(name, written[0])
        else:
            value = self.variables.get(name) or written["default"]
        self._note_use(name, value)
        return value

    def _note_use(self, name: str, value: str) -> None:
        self.read.add(name)
        self.substituted_characters += len(value)
        if self.substituted_characters > MOST_CHARACTERS:
            raise UsageError(f"the command's variables come to over {MOST_CHARACTERS:,} characters")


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


def _inner_script_index(words: list[str]) -> int | None:
    has_met_a_shell = False
    for index, (word, script) in enumerate(pairwise(words)):
        if has_met_a_shell and _SCRIPT_FLAG.fullmatch(word) and "vllm" in script:
            return index + 1
        has_met_a_shell |= bool(_SHELL.fullmatch(word))
    return None


def _arguments_start(words: list[str]) -> int | None:
    """Whatever comes before the program, such as `nohup` or `docker run`, is passed over."""
    if _SERVER_MODULE in words:
        return words.index(_SERVER_MODULE) + 1
    for index, (program, action) in enumerate(pairwise(words)):
        if program.rpartition("/")[2] in _PROGRAMS and action == "serve":
            return index + 2
    for index, word in enumerate(words):
        if _SERVER_IMAGE.fullmatch(word) and "run" in words[:index]:
            return index + 1
    return None


def _assignments(words: list[str]) -> dict[str, str]:
    matches = filter(None, map(_ASSIGNMENT.fullmatch, words))
    return {match["name"]: match["value"] for match in matches}


def _no_server(text: str) -> UsageError:
    if "vllm serve" in text:
        return UsageError(
            "the command has `vllm serve` only inside quotes, brackets or a comment; give that line"
            " by itself"
        )
    for program, engine in _OTHER_ENGINES.items():
        if program in text.lower():
            return UsageError(
                f"the command starts {engine}, and only vLLM's launch lines are read; give the"
                " model and its options instead, such as `tp=` and `engine=`"
            )
    if text.strip().endswith(".sh") and len(text.split()) <= 2:
        return UsageError('the command only names a script; give its text, as in "$(cat serve.sh)"')
    return UsageError(f"the command has no `vllm serve` or `python -m {_SERVER_MODULE}`")
