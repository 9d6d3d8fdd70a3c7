"""What a way of timing includes, and so how far its times are from those inside a running model.

A predictor answers in one of two timings. *Measured* timing is what the benchmark behind a model
would show. *Serving* timing is the time inside a running LLM, where the host's launch cost is
hidden, and weights and caches come from memory. To go from one to the other, we must know what the
benchmark's times hold, and all that tells us is the text in a row's `method`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from opperf_ml.hardware import Hardware

MEASURED = "measured"
SERVING = "serving"
TIMINGS = (MEASURED, SERVING)

# These count only as the whole of a method.
_IN_MODEL_METHODS = ("profiler", "profile")
_DEVICE_ONLY_METHODS = ("aiconfigurator",)

# These count as words of a method.
_DEVICE_ONLY = frozenset({"profiler", "profile", "graph", "msmodeling"})
_WITH_HOST = frozenset({"eager", "host", "wall", "wallclock"})
_COLD = frozenset({"cold"})
_WARM = frozenset({"warm", "hot"})
_TIMING_WORDS = _DEVICE_ONLY | _WITH_HOST | _COLD | _WARM

_NEGATION = re.compile(
    r"no|not|non|un|never|neither|nor|cannot|\w+n't|without|w/o|wo|sans|minus|except|excluding"
)
# Words that take back, or cast doubt on, whatever stands near them.
_DOUBT = re.compile(
    r"off|false|none|disabled?|unused|skip(ped)?|failed|instead|rather"
    r"|or|either|vs|versus|if|unless|maybe|perhaps|probably|possibly|unknown|\?"
    r"|mixed|some(times)?|mostly|partly|partial(ly)?|semi"
)
_WORD = re.compile(r"w/o\b|warm[ _-]up|[^\W_]+(?:'t)?|\?")
_END_OF_CLAUSE = re.compile(r"[,;]")
_START_OF_SOFTWARE = re.compile(r" \S+=")


@dataclass(frozen=True)
class Timing:
    """One way in which rows were timed.

    Attributes:
        name: The method, and then the software's versions, as in "graph-cold cann=8.2".
        host: Whether the host's launch cost may be in its times.
        cold: Whether weights and caches came from memory.
        in_model: Whether it was taken inside a running model.
    """

    name: str
    host: bool = False
    cold: bool = False
    in_model: bool = False

    @classmethod
    def named(cls, name: str, hardware: Hardware) -> "Timing":
        """Read what a timing includes from the words of its method.

        Unless they clearly say otherwise, its times may hold the host's, and its cache was warm.
        """
        method = _START_OF_SOFTWARE.split(name.lower())[0]
        if method in _IN_MODEL_METHODS:
            return cls(name, host=False, cold=True, in_model=True)
        is_device_only = (
            hardware.vendor == "cpu"  # Nothing is launched.
            or method in _DEVICE_ONLY_METHODS
            or _clearly_says(method, _DEVICE_ONLY, opposites=_WITH_HOST)
        )
        is_cold = _clearly_says(method, _COLD, opposites=_WARM)
        return cls(name, host=not is_device_only, cold=is_cold)

    @property
    def distance_from_serving(self) -> tuple[bool, bool, bool]:
        """A key that sorts the timings most like serving timing first."""
        return not self.in_model, self.host, not self.cold


def _clearly_says(method: str, claims: frozenset[str], opposites: frozenset[str]) -> bool:
    """Say whether the method has one of `claims`, and neither doubts nor contradicts it."""
    is_claimed = False
    for clause in _END_OF_CLAUSE.split(method):
        words = _WORD.findall(clause.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))
        doubted = _doubted(words)
        if doubted and _TIMING_WORDS.isdisjoint(words):
            return False  # As in "graph, if possible": the doubt is about another clause.
        if claims.intersection(doubted) or opposites.intersection(_not_negated(words)):
            return False
        if claims.intersection(words):
            is_claimed = True
    return is_claimed


def _doubted(clause: Sequence[str]) -> Sequence[str]:
    """Return the words of a clause that a negation or a doubt may apply to.

    A negation right before a timing word ("graph not cold") reaches from there to the clause's end.
    Any other ("graph not used") may be about the whole clause, as may a doubt ("graph off").
    """
    start = len(clause)
    for place, (word, following) in enumerate(pairwise([*clause, ""])):
        if _NEGATION.fullmatch(word) and following in _TIMING_WORDS:
            start = min(start, place)
        elif _NEGATION.fullmatch(word) or _DOUBT.fullmatch(word):
            return clause
    return clause[start:]


def _not_negated(clause: Sequence[str]) -> list[str]:
    """Return the words of a clause that have no negation right before them."""
    return [word for before, word in pairwise(["", *clause]) if not _NEGATION.fullmatch(before)]
