"""The header: locating it, making its names unique, and detecting a row of data in its position.

The names decide alone where they can. The rows below are read only for ambiguous names, and then
count by majority. No message quotes a name or a cell.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import median_low

import polars as pl

from incrowd.errors import UserError
from incrowd.io import cells
from incrowd.io.limits import check_columns
from incrowd.io.optional import SparseColumns
from incrowd.io.table import Table
from incrowd.spec.column_formats import FORMS, MISSING_WORDS

SAMPLE_ROWS = 200
CellRows = Sequence[Sequence[str]]

HEADERLESS_FRAME_MESSAGE = (
    "The table has no header row: its column names look like a row of data, and column names "
    "are made public. Name the columns in words; for a file without a header, use "
    "pd.read_csv(path, header=None, names=[...])."
)
_PLACEHOLDER = re.compile(r"(?i)(?:[xv]|var|col|column)[ _]?\d+|y|")
_EMAIL_OR_UUID = re.compile(r"(?i)\S+@\S+\.[a-z]\w+|[\da-f]{8}(?:-?[\da-f]{4}){3}-?[\da-f]{12}")
_PHONE_NUMBER = re.compile(r"\+?(?:[\s().-]*\d){7,}")
_PERIOD = re.compile(r"(?:19|20)\d\d(?:[-/]\d\d|-(?:19|20)\d\d)?")
_LABEL = re.compile(
    r"(?:.*[ _.])?(?i:id|name|date)|.*[a-z](?:Id|ID|Name|Date)|(?i:age|amount|category|channel|city"
    r"|country|gender|label|outcome|price|region|revenue|segment|sex|spend|status|target|town|type)"
)
# What pandas, Spark and Polars call a blank name, and append to a repeated one.
_GENERATED_NAME = re.compile(r"Unnamed: \d+(?:_level_\d+)?|_c\d+|__UNNAMED__\d+")
_DUPLICATE_SUFFIX = re.compile(r"(.*)(?:\.\d+|_duplicated_\d+)")
_UNKNOWN = re.compile(r"(?i)\W+|n\W?a\W?|none|unknown|missing")  # may be a cell among numbers
_MIN_OCCURRENCES = 3
_MAX_TRAILING_UNNAMED = 16
_TOTAL = r"(?i:(?:grand )?totals?:?)"
_QUALIFIED_TOTAL = r"(?i:grand totals?:?|totals:?|total:)"
_RULE = r"```\w*|:?[-=_]{3,}:?"  # a Markdown fence, or a line drawn under the header
_UNIT = r"[(\[]?(?:in )?(?:[-%\p{Sc}]|k?g|[kcm]m|lbs?|EUR|USD|GBP|CHF|years|days|min|pcs)[)\]]?"
# Columns in which a bare `Total` cannot be a value, as it can among brands.
_KEY_COLUMN = re.compile(
    r"(?i:(?:.*[ _.])?(?:id|no|nr|number|key|date|day|week|month|year|time|age)\.?|#)"
    r"|.*[a-z](?:Id|ID|Date)"
)


@dataclass(frozen=True)
class Header:
    index: int  # of its row
    names: tuple[str, ...]
    named: tuple[str, ...]  # those of `names` whose header cell is not blank
    filled: tuple[str, ...]  # `named`, and the others that a tenth of the first rows fill

    def select_columns(self, table: Table) -> Table:
        """`table` has all of `names`. Only its rows say whether an unnamed column is one."""
        if self.named == self.names:
            return table
        optional = SparseColumns(table, self.names, self.named)
        return replace(optional.select(self.filled), optional=optional)

    def select_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        """The columns of rows below the header, without empty rows, rules, units and totals.

        Each row is judged by its own cells and the header alone.
        """
        frame = frame.select(pl.nth(index).alias(name) for index, name in enumerate(self.names))
        first, total = pl.col(self.named[0]), self._total_pattern
        if (candidates := self.find_candidates(frame)).is_empty():
            return frame
        rows = frame[candidates].select(pl.all().str.strip_chars().fill_null(""))
        has_words = pl.all().str.contains(r"\pL")
        is_total = first.str.contains(f"^{total}$") & (pl.sum_horizontal(has_words) == 1)
        # In a table of one or two columns, a lone unit or dash may well be a value.
        filler = f"{_RULE}|{_UNIT}" if len(self.named) > 2 else _RULE
        is_skipped = pl.all_horizontal(pl.all().str.contains(f"^(?:{filler})?$")) | is_total
        skipped = candidates.filter(rows.select(is_skipped).to_series())
        return frame.filter(~pl.int_range(pl.len()).is_in(skipped.implode()))

    def find_candidates(self, frame: pl.DataFrame) -> pl.Series:
        """The indices of the rows that `select_rows` might skip, by the first named column."""
        pattern = rf"^\s*(?:{self._total_pattern}|{_RULE}|-)?\s*$"
        is_candidate = pl.col(self.named[0]).fill_null("").str.contains(pattern)
        return frame.select(is_candidate.arg_true()).to_series()

    @property
    def _total_pattern(self) -> str:
        return _TOTAL if _KEY_COLUMN.fullmatch(self.named[0]) else _QUALIFIED_TOTAL


def find_header(grid: CellRows) -> Header:
    """`grid` holds the first rows, with each cell trimmed."""
    filled = [sum(map(bool, row)) for row in grid]
    if not any(filled):
        raise UserError("The table is empty: it has no header and no rows.")
    index = find_header_index(grid)
    row, below = grid[index], [row for row in grid[index + 1 :] if any(row)]
    check_columns(filled[index])
    # Under other text, only a row that differs from those below can be told from a customer's.
    is_ambiguous = any(filled[:index]) and not any(
        name and _is_unlike_column(name, _get_column(below, n)) for n, name in enumerate(row)
    )
    if is_ambiguous or _is_data_row(row, lambda: below):
        raise UserError(
            "The table has no header row: its first full row looks like data, and column names "
            "are made public. Begin the file with a row of column names, in words."
        )
    if len(below) > 2 and median_low(map(_count_cells, below)) > len(row):
        raise UserError(
            "Most rows have more cells than the header has names. Name every column, and put "
            "quotes around cells that hold the separator."
        )
    # A spreadsheet may pad its rows to thousands of cells.
    names = make_unique_names(row[: _count_cells(row) + _MAX_TRAILING_UNNAMED])
    check_columns(len(names) - _MAX_TRAILING_UNNAMED)
    named = [name for n, name in enumerate(names) if row[n]]
    minimum = 1 + len(below) // 10
    used = [name for n, name in enumerate(names) if row[n] or len(_get_column(below, n)) > minimum]
    return Header(index, tuple(names), tuple(named), tuple(used))


def find_header_index(grid: CellRows) -> int:
    """The first row that is about as full as most are: titles and notes are emptier."""
    # pandas leaves the name of its index blank.
    filled = [len(row) if any(row) and all(row[1:]) else sum(map(bool, row)) for row in grid]
    if not any(filled):
        return 0
    median_count = median_low(filter(None, filled))
    index = next(index for index, count in enumerate(filled) if 2 * count > median_count)
    row, after = grid[index], grid[index + 1 : index + 2]
    # A row of placeholders such as X1, X2, Y may sit above the real names.
    is_placeholder = not all(row) and all(_PLACEHOLDER.fullmatch(cell) for cell in row)
    if is_placeholder and after and all(after[0]):
        below = [row for row in grid[index + 2 :] if any(row)]
        # Most names must be unlike their columns, or a person's text cells would pass for names.
        unlike = sum(_is_unlike_column(n, _get_column(below, i)) for i, n in enumerate(after[0]))
        if 2 * unlike > len(after[0]) and not _is_data_row(after[0], lambda: below):
            return index + 1
    return index


def _count_cells(row: Sequence[str]) -> int:
    """The cells up to the last one that is not blank."""
    return max(count for count, cell in enumerate(row, 1) if cell)


def make_unique_names(labels: Iterable[str]) -> list[str]:
    """A blank name becomes `column_3`, and a second `age` becomes `age_2`."""
    requested = [" ".join(label.split()) or f"column_{n}" for n, label in enumerate(labels, 1)]
    # Polars would take these names for patterns that select other columns.
    requested = [f"{name}_" if re.fullmatch(r"\*|\^.*\$", name) else name for name in requested]
    reserved, names = set(requested), dict[str, None]()
    for name in requested:
        candidate, copy = name, 1
        while candidate in names or (copy > 1 and candidate in reserved):
            copy += 1
            candidate = f"{name}_{copy}"
        names[candidate] = None
    return list(names)


def has_data_names(names: Sequence[str], read_sample: Callable[[], CellRows]) -> bool:
    """Whether a typed source's writer took the first row of a headerless file for its names."""
    return _is_data_row(_restore_names(names), read_sample)


def _is_data_row(names: Sequence[str], read_sample: Callable[[], CellRows]) -> bool:
    """Whether `names` look like a person's cells. `read_sample` returns the next rows, trimmed."""
    if any(map(_EMAIL_OR_UUID.fullmatch, names)):
        return True

    @cache
    def read_columns() -> list[list[str]]:
        rows = [row for row in read_sample() if list(row) != list(names)]
        return [_get_column(rows, index) for index in range(len(names))]

    is_value = _detect_values(names)
    values = [index for index in range(len(names)) if is_value[index]]
    words = [index for index, name in enumerate(names) if name and not is_value[index]]
    # A code such as C1000 above C1001 and C1002, unlike Q1 or PAY_0 above answers.
    codes = (index for index in words if re.search(r"\d", names[index]))
    if any(_has_same_pattern(names[index], read_columns()[index]) for index in codes):
        return True
    labels = [index for index in words if _LABEL.fullmatch(names[index])]
    if labels and not values:
        return False
    columns = read_columns()
    # A survey's tick box holds its own name or nothing, so other values must occur too.
    counts = {index: columns[index].count(names[index]) for index in words}
    recurring = [i for i, n in counts.items() if min(n, len(columns[i]) - n) >= _MIN_OCCURRENCES]
    missing = [index for index in words if names[index] in MISSING_WORDS and names[index] != "NA"]
    if not (values or recurring or missing):
        return False
    unknown = [index for index in words if _UNKNOWN.fullmatch(names[index])]
    others = [index for index in words if index not in (*recurring, *missing, *unknown)]
    is_above_numbers = [_is_majority(_detect_values(columns[index])) for index in others]
    is_labelled = bool(set(labels) - set(recurring)) or _is_majority(is_above_numbers)
    if values and not _are_numeric_names(names, values, columns, is_labelled):
        return True
    if any(is_above_numbers) or not (recurring or missing):
        return False
    distinct_count = sum(_is_unlike_column(names[index], columns[index]) for index in others)
    return len(recurring) + len(missing) >= distinct_count


def _is_unlike_column(name: str, column: Sequence[str]) -> bool:
    """Whether a name is unlike the cells below it, as they have digits or repeat."""
    if not re.search(r"\d", name) and _is_majority([re.search(r"\d", cell) for cell in column]):
        return True
    return name not in column and 0 < 2 * len(set(column)) <= len(column)


def _get_column(rows: CellRows, index: int) -> list[str]:
    """The cells at `index` that are not blank."""
    return [row[index] for row in rows if len(row) > index and row[index]]


def _restore_names(names: Sequence[str]) -> list[str]:
    """The cells that a frame library turned into these names."""
    restored: list[str] = []
    for name in (name.strip() for name in names):
        if (duplicate := _DUPLICATE_SUFFIX.fullmatch(name)) and duplicate[1] in restored:
            name = duplicate[1]
        restored.append("" if _GENERATED_NAME.fullmatch(name) else name)
    return restored


def _detect_values(texts: Sequence[str]) -> list[bool]:
    """Whether each text is a number, a date or a phone number."""
    forms = cells.classify_forms(pl.Series(texts, dtype=pl.String))
    is_value = (forms >= FORMS.index("flag")) & (forms < len(FORMS))
    return [bool(is_value[n] or _PHONE_NUMBER.fullmatch(text)) for n, text in enumerate(texts)]


def _has_same_pattern(name: str, column: Sequence[str]) -> bool:
    """Whether most cells differ from `name` in their digits alone, or have a long code's shape."""
    pattern = re.sub(r"\d+", r"\\d+", re.escape(name))
    if sum(map(str.isdigit, name)) > 2:
        shape = (r"[A-Z\d]" if re.match(r"[A-Z\d]", char) else re.escape(char) for char in name)
        pattern += rf"|(?=.*\d)(?=.*[^\d.,-]){''.join(shape)}"
        pattern += rf"|(?=.*[a-f])[\da-f]{{{len(name)}}}" * bool(re.fullmatch(r"[\da-f]+", name))
    return _is_majority([re.fullmatch(pattern, cell) for cell in column])


def _are_numeric_names(
    names: Sequence[str], indices: Sequence[int], columns: CellRows, is_labelled: bool
) -> bool:
    """Whether the numbers or dates at `indices` name columns, as in a pivot table or an array."""
    numbers = [names[index] for index in indices]
    others = [index for index in range(len(names)) if index not in indices]
    first_column = columns[indices[0]]
    if all(map(_PERIOD.fullmatch, numbers)):
        if _is_majority([_PERIOD.fullmatch(cell) for cell in first_column]):
            return False
        if len(numbers) > 1 and numbers == sorted(set(numbers)):
            return True
        if not others or all(_is_unlike_column(names[n], columns[n]) for n in others):
            return len(numbers) == 1 or is_labelled
    for first in (0, 1):
        if numbers == [str(n) for n in range(first, first + len(numbers))]:
            if len(numbers) > 4 or (len(numbers) > 2 and not others):
                return True
            are_flags = _is_majority([cell in ("0", "1") for cell in first_column])
            if not (first or are_flags) and all(_PLACEHOLDER.fullmatch(names[n]) for n in others):
                return True
    return is_labelled


def _is_majority(votes: Sequence[object]) -> bool:
    return 2 * sum(map(bool, votes)) > len(votes)
