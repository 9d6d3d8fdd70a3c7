"""Reading which prompts start alike, from a prefix's name or from the hashes of their blocks."""

import json
from collections.abc import Hashable
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np

from opperf_ml.core.errors import DataError
from opperf_ml.core.fields import Size
from opperf_ml.data.tables.arrivals.cells import is_missing
from opperf_ml.data.tables.arrivals.layouts import HASH_KEYS, PREFIX_KEYS, Layout
from opperf_ml.data.tables.numerals import plain_number, whole_number
from opperf_ml.data.tables.sheet import Row, Sheet

Segment = tuple[Hashable, int]  # A key that stands for the prompt so far, and the tokens it adds.
Prefix = tuple[Segment, ...]

_BLOCK_TOKENS = Size("block_tokens")
_NO_BLOCK = -1  # The key of what comes before a prompt's first block.


class PrefixReader:
    """Reads the prefix of each row of one sheet. Equal segments are one object, to save memory."""

    def __init__(self, sheet: Sheet, layout: Layout, mark: str | None) -> None:
        self._layout = layout
        self._mark = mark
        self._positions = sheet.positions((*PREFIX_KEYS, *HASH_KEYS))
        self._named_prefixes: dict[Segment, Prefix] = {}
        self._blocks: dict[tuple[Hashable, Hashable], Segment] = {}  # By the key before, and hash.
        if sheet.has("prefix_id") != sheet.has("prefix_tokens"):
            raise DataError(f"{sheet.path} needs both prefix_id and prefix_tokens, or neither")

    def prefix(self, row: Row, input_tokens: int) -> Prefix:
        if not self._positions:
            return ()
        named_prefix = self._named_prefix(row, input_tokens)
        hashed_prefix = self._hashed_prefix(row, input_tokens)
        if named_prefix and hashed_prefix:
            raise DataError("it has both a prefix_id and hash_ids; keep one")
        return named_prefix or hashed_prefix

    def _cell(self, row: Row, key: str) -> Any:
        if key not in self._positions:
            return None
        cell = row[self._positions[key]]
        return None if is_missing(cell) else cell

    def _named_prefix(self, row: Row, input_tokens: int) -> Prefix:
        prefix_id = self._cell(row, "prefix_id")
        if prefix_id is None:
            return ()
        tokens = whole_number(row[self._positions["prefix_tokens"]], self._mark, "prefix_tokens")
        if not tokens:
            return ()
        segment = (str(prefix_id).strip(), min(tokens, input_tokens))
        return self._named_prefixes.setdefault(segment, (segment,))

    def _hashed_prefix(self, row: Row, input_tokens: int) -> Prefix:
        cell = self._cell(row, "hash_ids")
        hashes = [] if cell is None else _hash_list(cell)
        if not hashes:
            return ()
        block_tokens = self._block_tokens(row, len(hashes), input_tokens)
        segments = []
        key: Hashable = _NO_BLOCK
        for start, block_hash in zip(range(0, input_tokens, block_tokens), hashes, strict=False):
            tokens = min(block_tokens, input_tokens - start)
            # A log may give equal blocks one hash wherever they stand, so keys are chained.
            segment = self._blocks.setdefault((key, block_hash), (len(self._blocks), tokens))
            key = segment[0]
            segments.append(segment if segment[1] == tokens else (key, tokens))
        return tuple(segments)

    def _block_tokens(self, row: Row, hashes: int, input_tokens: int) -> int:
        """The last block may be short or left out. With a stated size, more may be left out."""
        stated = self._cell(row, "block_tokens")
        if stated is not None:
            block_tokens = _BLOCK_TOKENS.encode(plain_number(stated, self._mark, "block_tokens"))
            if hashes > input_tokens // block_tokens + 1:
                raise DataError(
                    f"{hashes:,} hash_ids are too many for {input_tokens:,} tokens"
                    f" in blocks of {block_tokens:,}"
                )
            return block_tokens
        usual_tokens = self._layout.block_tokens
        if usual_tokens is None:
            raise DataError(
                "this log's layout does not settle how many tokens each of its hash_ids stands for;"
                " give that in a block_tokens column"
            )
        if hashes - input_tokens // usual_tokens not in (0, 1):
            raise DataError(
                f"{hashes:,} hash_ids for {input_tokens:,} tokens are not {self._layout.name}'s"
                f" blocks of {usual_tokens}; give their size in a block_tokens column"
            )
        return usual_tokens


def _hash_list(cell: Any) -> list[Hashable]:
    hashes = cell
    if isinstance(cell, np.ndarray):
        hashes = cell.tolist()
    elif isinstance(cell, str):  # A CSV file holds the list as text.
        with suppress(ValueError, RecursionError):
            hashes = json.loads(cell)
    if isinstance(hashes, list | tuple):
        kinds = set(map(type, hashes))
        if all(issubclass(kind, Real | str) for kind in kinds):
            return list(hashes)
    raise DataError(f"hash_ids is {cell!r:.60}; it must be a list like [0, 1, 2]")
