"""Write docs/constants.md from the constants that the package declares.

python -m scripts.list_constants
"""

import ast
import importlib
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from opperf_ml.llm.backends import HostCosts, all_backends

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "constants.md"
KINDS = ("documented", "fitted", "assumed")
_LONGEST_VALUE = 44

_INTRODUCTION = """\
# Constants

These are the numbers that shape a prediction, apart from what training fits to your measurements
and the figures in a chip's profile. Each is of one of three kinds.

- **Documented** ({documented}): a vendor's documents or an engine's source state it.
- **Fitted** ({fitted}): it was taken from measurements.
- **Assumed** ({assumed}): no document or measurement settles it, and the source says why it is
  plausible.

Most constants of an op family are only where its training starts, so they matter most where an
answer is `analytical`. A part of a step whose time an assumed constant sets has the source
`assumed`, and counts in a simulation's `unmeasured_share`.

`python -m scripts.list_constants` writes this page from the code.
"""
_HOST_COSTS = """\
## Host costs

An engine's time on the host has a part for each step and a part for each request. It also sets a
floor under the device's time, with a part for each request and one for each kernel that is replayed
from a graph or launched by itself. All are in microseconds. A cost is fitted where published runs
moved it from its starting value, and assumed otherwise.
"""


class Constant(NamedTuple):
    file: str
    name: str
    value: str
    kind: str
    source: str


def declarations(tree: ast.Module) -> Iterator[tuple[str, ast.Call]]:
    """Each name that a module sets to a call of `documented`, `fitted` or `assumed`."""
    for statement in tree.body:
        match statement:
            case ast.Assign(targets=[ast.Name(name)], value=call) if is_declaration(call):
                yield name, call
            case ast.AnnAssign(target=ast.Name(name), value=call) if is_declaration(call):
                yield name, call


def is_declaration(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) in KINDS


def constants() -> Iterator[Constant]:
    for path in sorted((ROOT / "opperf_ml").rglob("*.py")):
        file = path.relative_to(ROOT)
        for name, call in declarations(ast.parse(path.read_text())):
            module = importlib.import_module(".".join(file.with_suffix("").parts))
            _, source = call.args
            yield Constant(
                file=file.as_posix(),
                name=name.lstrip("_"),
                value=_value_text(getattr(module, name)),
                kind=call.func.id,
                source=eval(ast.unparse(source), vars(module)),  # Several may share a named text.
            )


def page_text() -> str:
    listed = list(constants())
    sections = [_INTRODUCTION.format_map(Counter(constant.kind for constant in listed))]
    sections += [_HOST_COSTS, _host_costs_table()]
    for file, in_file in groupby(listed, key=lambda constant: constant.file):
        rows = [(f"`{name}`", value, kind, source) for _, name, value, kind, source in in_file]
        sections.append(f"## [{file.removeprefix('opperf_ml/')}](../{file})\n")
        sections.append(_table(("Constant", "Value", "Kind", "Source"), rows))
    return "\n".join(sections)


def _value_text(value: object) -> str:
    if isinstance(value, Path):
        return f"In `{value.name}`"
    if isinstance(value, float):
        return f"{value:.4g}"
    text = repr(value)
    return f"`{text}`" if len(text) <= _LONGEST_VALUE else "A table in the file"


def _host_costs_table() -> str:
    rows = []
    for backend in all_backends():
        if backend.engine:
            cells = [
                f"{cost:g}, {'fitted' if name in backend.fitted_host_costs else 'assumed'}"
                for name, cost in backend.host_costs._asdict().items()
            ]
            rows.append((backend.name, *cells))
    return _table(("Backend", *(f"`{name}`" for name in HostCosts._fields)), rows)


def _table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    PAGE.write_text(page_text(), encoding="utf-8")
