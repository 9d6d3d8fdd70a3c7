"""From a command's words to text that a POSIX shell takes as just those words."""

import os
import shlex
from collections.abc import Iterable

from opperf_ml.llm.backends.launcher import Command, Placeholder, Word
from opperf_ml.llm.hub_cache import CONFIG_FILE

_UNNAMED_MODEL = Placeholder("MODEL", "the model's folder or id")


def model_word(model: str | os.PathLike[str] | None) -> Word:
    """An engine takes a config's folder, and would take a leading hyphen for a flag's."""
    if not model:
        return _UNNAMED_MODEL
    path = os.path.expanduser(model)
    if os.path.basename(path) == CONFIG_FILE:
        path = os.path.dirname(path) or os.curdir
    elif os.path.isfile(path):
        return _UNNAMED_MODEL  # Its folder may hold another config, or none.
    return os.path.join(os.curdir, path) if path.startswith("-") else path


def shell_line(command: Command) -> str:
    assignments = [f"{name}={_quoted(value)}" for name, value in command.environment.items()]
    return " ".join([*assignments, shell_words(command.words)])


def shell_words(words: Iterable[Word]) -> str:
    return " ".join(map(_quoted, words))


def placeholders(command: Command) -> list[Placeholder]:
    words = (*command.environment.values(), *command.words)
    return [word for word in words if isinstance(word, Placeholder)]


def _quoted(word: Word) -> str:
    """With `:?`, a shell names a variable that is not set, and starts nothing."""
    if not isinstance(word, Placeholder):
        return shlex.quote(str(word))
    before = word.before and shlex.quote(word.before)
    after = word.after and shlex.quote(word.after)
    return f'{before}"${{{word.variable}:?}}"{after}'
