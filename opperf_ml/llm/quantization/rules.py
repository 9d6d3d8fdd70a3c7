"""The one form that every scheme takes: rules, of which the first to answer decides a matrix."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product

from opperf_ml.llm.quantization.matrices import (
    EXPERTS,
    HEAD,
    KINDS_BESIDE_EXPERTS,
    LAYER_KINDS,
    Matrix,
)
from opperf_ml.llm.quantization.storage import PLAIN, Storage

Rule = Callable[[Matrix], Storage | None]  # None where it has nothing to say.

# Published checkpoints keep 4 bits for the experts. By their type, this is the other matrices'.
_BESIDE_EXPERTS = {
    "w4a8": Storage("w8a8"),
    "w4a4": Storage("w8a8"),
    "w4a16": PLAIN,
    "mxfp4": PLAIN,
    "nvfp4": PLAIN,
}


@dataclass(frozen=True)
class Scheme:
    """What a checkpoint says of its types."""

    rules: Sequence[Rule] = ()
    cache: str = ""  # The KV cache's type, if it is quantised.
    assumptions: tuple[str, ...] = ()

    def storage_of(self, matrix: Matrix) -> Storage:
        answers = (rule(matrix) for rule in self.rules)
        return next((storage for storage in answers if storage is not None), PLAIN)


def for_kinds(kinds: Sequence[str], storage: Storage) -> Rule:
    return lambda matrix: storage if matrix.place.kind in kinds else None


def for_all_layers(storage: Storage) -> Rule:
    return for_kinds(LAYER_KINDS, storage)


def for_experts(storage: Storage) -> Rule:
    return for_kinds([EXPERTS], storage)


def for_head(storage: Storage) -> Rule:
    return for_kinds([HEAD], storage)


def for_names(entries: Iterable[str], storage: Storage, *, with_children: bool = True) -> Rule:
    """The rule for the modules that some entries name.

    An entry is a regular expression after `re:`. Any other is some whole parts of a dotted name, in
    which `*` stands for anything. `with_children` lets it also cover the modules inside its own.
    """
    expressions = []
    dotted_names = []
    for entry in entries:
        if entry.startswith("re:"):
            expressions.append(re.compile(entry.removeprefix("re:")))
        else:
            dotted_names.append(re.escape(entry.strip(".")).replace(r"\*", ".*"))
    if dotted_names:
        ending = r"(\.|$)" if with_children else "$"
        expressions.append(re.compile(rf"(.*\.)?({'|'.join(dotted_names)}){ending}"))

    def rule(matrix: Matrix) -> Storage | None:
        pairs = product(expressions, matrix.names)
        return storage if any(expression.match(name) for expression, name in pairs) else None

    return rule


def as_usual(storage: Storage, has_experts: bool) -> list[Rule]:
    """The rules that published checkpoints of a type follow, for when only the type is known."""
    beside_experts = _BESIDE_EXPERTS.get(storage.dtype, storage) if has_experts else storage
    return [for_experts(storage), for_kinds(KINDS_BESIDE_EXPERTS, beside_experts)]
