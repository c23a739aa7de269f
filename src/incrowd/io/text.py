"""The text of a file, compressed or not, in blocks of whole lines."""

import codecs
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import polars as pl

from incrowd.errors import UserError
from incrowd.io.compression import open_decompressed

BLOCK_SIZE = 2**21
_SAMPLE_LINES, _MAX_REPEATS = 200, 5
_NON_ASCII = re.compile(rb"[\x80-\xff]+")
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "iso8859-2", "cp1251", "gb18030", "cp932"),
)


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @classmethod
    def open(cls, path: Path, encoding: str | None = None) -> Self:
        return cls(path, encoding or _detect_encoding(path))

    def read_blocks(self, size: int = BLOCK_SIZE) -> Iterator[str]:
        """Each block ends with a line feed, whatever ends the lines of the file."""
        with (
            open_decompressed(self.path) as stream,
            io.TextIOWrapper(stream, self.encoding, "replace") as text,
        ):
            pieces: list[str] = []
            piece = text.read(size).lstrip("\ufeff")
            while piece:
                lines, end, rest = piece.rpartition("\n")
                if end:
                    yield "".join([*pieces, lines, end])
                    pieces.clear()
                pieces.append(rest)
                piece = text.read(size)
            if any(pieces):
                yield "".join([*pieces, "\n"])


def decode_cells(cells: pl.Series, encoding: str) -> pl.Series:
    """Binary cells as text. An invalid byte affects its own cell alone, and a blank is null."""
    if codecs.lookup(encoding).name == "utf-8":
        with suppress(pl.exceptions.PolarsError):
            return cells.cast(pl.String).replace("", None)
    texts = [cell.decode(encoding, "replace") if cell else None for cell in cells.to_list()]
    return pl.Series(cells.name, texts, pl.String)


def validate_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError, TypeError, ValueError:
        raise UserError(
            "`encoding=` must name a text encoding, such as utf-8, cp1251, gbk or shift-jis, "
            f"not {encoding!r}."
        ) from None


def _detect_encoding(path: Path) -> str:
    import chardet

    return chardet.detect(_sample_cells(path), include_encodings=_ENCODINGS)["encoding"] or "utf-8"


def _sample_cells(path: Path) -> bytes:
    """The first line, and the first non-ASCII cells, which the ASCII ones would outweigh.

    So that no single row decides the encoding, a cell with a run of non-ASCII bytes that no other
    line has is left out, unless all have one.
    """
    with open_decompressed(path) as stream:
        first_line, lines = stream.readline(BLOCK_SIZE), list[bytes]()
        while len(lines) < _SAMPLE_LINES and (chunk := stream.read(BLOCK_SIZE)):
            if not (chunk := chunk + stream.readline(BLOCK_SIZE)).isascii():
                lines += (line for line in chunk.splitlines(True) if not line.isascii())
    lines = lines[:_SAMPLE_LINES]
    line_counts = Counter(run for line in lines for run in {*_NON_ASCII.findall(line)})
    rows = (dict.fromkeys(re.split(rb"[,;\t\r\n]", line)) for line in lines)
    cells = Counter(cell for row in rows for cell in row if not cell.isascii())
    common = [c for c in cells if all(line_counts[run] > 1 for run in _NON_ASCII.findall(c))]
    repeated = (cell for cell in common or cells for _ in range(min(cells[cell], _MAX_REPEATS)))
    return first_line + b",".join(repeated) + b"\n"
