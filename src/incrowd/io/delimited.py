"""Delimited text, read as text so that no row can change how another is read."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, pairwise
from statistics import median_low
from typing import NamedTuple

import polars as pl

from incrowd.errors import UserError
from incrowd.io import formulas
from incrowd.io.header import SAMPLE_ROWS, CellRows, Header, find_header, find_header_index
from incrowd.io.limits import MAX_LINES_PER_ROW, MAX_ROWS_IN_CELL
from incrowd.io.table import Projection, Table, get_partition_size, rebatch
from incrowd.io.text import TextFile

SEPARATORS = ",;\t| "  # a space stands for any run of spaces
_SAMPLE_SIZE = 2**23
_MAX_ROW_CELLS = 2**14  # a spreadsheet may pad its rows to its full width
_QUOTED = r'"(?:[^"]|"")*"'
_NON_DECIMAL_COMMA = re.compile(r"(?<!\d),|,(?!\d)")
_BOUNDARY = SEPARATORS + "\n"
_ANY_ROW = re.compile(rf'(?:[^"\n]++|(?<![^{_BOUNDARY}])"(?:[^"]++|"")*+"(?=[{_BOUNDARY}])|")*+\n')


def read_delimited(file: TextFile) -> Table:
    first_block = next(file.read_blocks(_SAMPLE_SIZE), "")
    sample = [row[0] for row in islice(_ANY_ROW.finditer(first_block), SAMPLE_ROWS)]
    grids = {mark: _split_sample(sample, mark) for mark in SEPARATORS}
    separator = _choose_separator(grids)
    header = find_header([list(map(formulas.unescape_cell, row)) for row in grids[separator]])
    dialect = _Dialect(separator, header.names.index(header.named[-1]) + 1)
    skip_count = sum(row.count("\n") for row in sample[: header.index + 1])
    batches = Projection(partial(_read_batches, file, dialect, header, skip_count), header.names)
    table = Table(batches, header.names, path=file.path, separator=separator)
    return header.select_columns(table)


def _split_sample(rows: Iterable[str], separator: str) -> CellRows:
    return [[cell.strip() for cell in _split_cells(row[:-1], separator)] for row in rows]


def _split_cells(row: str, separator: str) -> list[str]:
    """A quote that does not enclose a whole cell is an ordinary character."""
    mark = re.escape(separator)
    gap, pad = (" +", "") if separator == " " else (mark, " *")
    pattern = rf'{gap}(?:{pad}"((?:[^"]++|"")*+)"{pad}(?={mark}|\Z)|([^{mark}]*))'
    matches = islice(re.finditer(pattern, separator + row.strip(" ")), _MAX_ROW_CELLS)
    return [cell[2] or (cell[1] or "").replace('""', '"') for cell in matches]


class _SeparatorScore(NamedTuple):
    """How a separator splits the sample. The greatest score is the best."""

    splits_without_spaces: bool  # spaces are the last resort
    is_rectangular: bool  # the header and most rows have the same number of cells
    width: int  # negative if the separator does not split the rows


def _choose_separator(grids: Mapping[str, CellRows]) -> str:
    starts = {mark: find_header_index(grid) for mark, grid in grids.items()}
    scores = {mark: _score_separator(mark, grids[mark], starts[mark]) for mark in grids}

    for mark in (mark for mark in ";\t" if scores[mark].splits_without_spaces):
        rows = ["\t".join(row) for row in grids[mark][starts[mark] + 1 :] if any(row)]
        if 2 * sum(not _NON_DECIMAL_COMMA.search(row) for row in rows) > len(rows):
            scores.pop(",", None)

    def is_within_cells(inner: str, outer: str) -> bool:
        """Whether the header that `inner` finds is a row in the body of `outer`'s table."""
        splits, is_rectangular, width = scores[outer]
        is_below = splits and is_rectangular and starts[outer] < starts[inner]
        return is_below and len(grids[outer][starts[inner]]) == width

    candidates = (m for m in scores if not any(is_within_cells(m, outer) for outer in scores))
    return max(candidates, key=scores.__getitem__)


def _score_separator(mark: str, grid: CellRows, header_index: int) -> _SeparatorScore:
    widths = [len(row) for row in grid[header_index:] if any(row)] or [1]
    is_rectangular = widths[0] == median_low(widths)
    splits = min(widths[0], median_low(widths)) > 1
    if mark == " ":  # one column of two-word names is no table under a title
        splits &= is_rectangular and (widths[0] > 2 or not header_index)
    width = widths[0] if splits else -widths[0]
    return _SeparatorScore(splits and mark != " ", splits and is_rectangular, width)


@dataclass(frozen=True)
class _Dialect:
    separator: str
    width: int  # up to the last named column

    def split_rows(self, texts: Iterable[str]) -> Iterator[str]:
        """Blocks of rows with valid quoting. A stray quote would enclose the rows after it."""
        pending = pl.Series(dtype=pl.String)
        for text in chain(texts, [None]):
            if text and '"' not in text and pending.is_empty() and self.separator != " ":
                yield text
                continue
            if text is not None:
                pending = pl.concat([pending, pl.Series([text[:-1]]).str.split("\n").explode()])
            rows, pending = self._repair_quotes(pending, is_last=text is None)
            if self.separator == " ":
                rows = rows.str.extract_all(f"{_QUOTED}|[^ ]+").list.join(" ")
            yield rows.str.join("\n").item()

    @property
    def _valid_row_pattern(self) -> str:
        cell = f'(?:{_QUOTED}|[^"\n{self.separator}]*)'
        return f"^{cell}(?:[{self.separator}]{cell})*$"

    def _repair_quotes(self, lines: pl.Series, is_last: bool) -> tuple[pl.Series, pl.Series]:
        """Whole rows, and the lines of a row that may continue in the next block.

        A row of several lines opens and closes on its only two with an odd number of quotes.
        Valid rows have even numbers, so a lone stray quote finds nothing to close it.
        """
        invalid = (~lines.str.contains(self._valid_row_pattern)).arg_true()
        if invalid.is_empty():
            return lines, lines.clear()
        uneven = (lines.str.count_matches('"', literal=True) % 2 == 1).arg_true()
        ends = dict(pairwise([*uneven, len(lines)]))
        source, rows, next_index = lines.to_list(), [], 0
        for start in invalid:
            if start < next_index:
                continue
            rows += source[next_index:start]
            end = ends.get(start, start)
            end = start if end - start >= MAX_LINES_PER_ROW else end
            if end == len(lines) and not is_last:
                return pl.Series(rows, dtype=pl.String), lines[start:]
            joined = "\n".join(source[start : end + 1])
            is_valid = re.match(self._valid_row_pattern, joined)
            is_row = is_valid and len(_split_cells(joined, self.separator)) >= self.width
            if is_row and end - start > MAX_ROWS_IN_CELL:
                self._reject_enclosed_rows(source[start : end + 1])
            rows.append(joined if is_row else self._quote_cells(source[start]))
            next_index = (end if is_row else start) + 1
        return pl.Series(rows + source[next_index:], dtype=pl.String), lines.clear()

    def _reject_enclosed_rows(self, lines: list[str]) -> None:
        """Two stray quotes make one valid row of all the rows from the first to the second."""
        is_whole = [len(_split_cells(line, self.separator)) >= self.width for line in lines]
        if is_whole[0] and is_whole[-1] and sum(is_whole) > max(MAX_ROWS_IN_CELL, len(lines) // 2):
            raise UserError(
                f"A quoted cell spans more than {MAX_ROWS_IN_CELL} whole rows, which is the limit, "
                "so a quote may be stray. Repair the quotes, or save the table as Parquet."
            )

    def _quote_cells(self, line: str) -> str:
        doubled = (cell.replace('"', '""') for cell in _split_cells(line, self.separator))
        return self.separator.join(cell and f'"{cell}"' for cell in doubled)


def _read_batches(
    file: TextFile, dialect: _Dialect, header: Header, skip_count: int, names: Sequence[str]
) -> Iterator[pl.DataFrame]:
    indices = {name: index for index, name in enumerate(header.names)}
    schema = {str(index): pl.String for index in indices.values()}
    header_line = dialect.separator.join(schema)
    required = {header.named[0], *names}
    parsed = [name for name in header.names if name in required]

    def parse_columns(text: str, names: Sequence[str]) -> pl.DataFrame:
        frame = pl.read_csv(
            f"{header_line}\n{text}".encode(),
            separator=dialect.separator,
            schema=schema,
            columns=[indices[name] for name in names],
            truncate_ragged_lines=True,
        )
        frame.columns = list(names)
        return formulas.unescape_frame(frame) if "'" in text else frame

    def parse_block(text: str) -> pl.DataFrame:
        frame = parse_columns(text, parsed)
        if len(header.find_candidates(frame)):  # whether they are rows depends on every cell
            is_whole = frame.width == len(header.names)
            frame = header.select_rows(frame if is_whole else parse_columns(text, header.names))
        return frame[list(names)]

    blocks = dialect.split_rows(_skip_lines(file.read_blocks(), skip_count))
    return rebatch(map(parse_block, blocks), get_partition_size(len(names)))


def _skip_lines(texts: Iterable[str], skip_count: int) -> Iterator[str]:
    for text in texts:
        *dropped, text = text.split("\n", skip_count)
        skip_count -= len(dropped)
        if text:
            yield text
