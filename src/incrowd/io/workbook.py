"""A workbook's table. Every cell is read as text, whatever its type."""

import io
import re
import zipfile
from functools import reduce
from pathlib import Path
from statistics import median_low

import polars as pl

from incrowd.errors import UserError
from incrowd.io.header import SAMPLE_ROWS, find_header
from incrowd.io.limits import check_compression_ratio, check_document_size, check_sheet_size
from incrowd.io.table import Table

_XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "mimetype"}
_MAX_NOTE_ROWS = 50
_LAST_CELL = re.compile(rb'dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"')
_ERROR_VALUE = re.compile(
    rb"""(\st=["']e["'][^<>/]*>\s*(?:<(?:\w+:)?f\b[^<]*(?:</(?:\w+:)?f>)?\s*)?<(?:\w+:)?v>)[^<]*"""
)


def is_workbook(path: Path) -> bool:
    with path.open("rb") as file:
        signature = file.read(4)
    if signature != b"PK\x03\x04":
        return signature == _XLS_SIGNATURE
    with zipfile.ZipFile(path) as archive:
        return any(n in _WORKBOOK_MEMBERS or n.startswith("xl/") for n in archive.namelist())


def read_workbook(path: Path) -> Table:
    import fastexcel

    if zipfile.is_zipfile(path):
        _check_size(path)
    try:
        try:
            frame = _read_sheet(path.read_bytes())
        except fastexcel.CalamineError:  # it rejects the newer error values, such as #SPILL!
            frame = _read_sheet(_replace_error_values(path))
    except fastexcel.FastExcelError, zipfile.BadZipFile:
        raise UserError("The file is no workbook, or is damaged or locked. Save it anew.") from None
    grid = [[(cell or "").strip() for cell in row] for row in frame.head(SAMPLE_ROWS).rows()]
    # The sheet is as wide as its widest row, so rows are cut to their length or the median one.
    lengths = [max((n for n, cell in enumerate(row, 1) if cell), default=0) for row in grid]
    median = median_low([length for length in lengths if length] or [0])
    header = find_header([row[: max(n, median)] for row, n in zip(grid, lengths, strict=True)])
    return header.select_columns(Table.of(header.select_rows(frame.slice(header.index + 1))))


def _read_sheet(content: bytes) -> pl.DataFrame:
    """The first sheet that is longer than a page of notes, or else the longest, from column A."""
    import fastexcel

    book, frame = fastexcel.read_excel(content), pl.DataFrame()
    for name in book.sheet_names:
        sheet = book.load_sheet(name, header_row=None, dtypes="string")
        if sheet.visible == "visible" and sheet.height > frame.height:
            offset = sheet.selected_columns[0].absolute_index
            margin = (pl.lit(None, pl.String).alias(str(n)) for n in range(offset))
            frame = sheet.to_polars().select(*margin, pl.all())
        if frame.height > _MAX_NOTE_ROWS:
            break
    return frame


def _replace_error_values(path: Path) -> bytes:
    """A copy of an xlsx file in which every error cell is #N/A."""
    content = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(content, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, _ERROR_VALUE.sub(rb"\1#N/A", source.read(name)))
    return content.getvalue()


def _check_size(path: Path) -> None:
    """The parser allocates every cell up to a sheet's last, empty or not."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        check_compression_ratio(path.stat().st_size, size)
        check_document_size(size)
        for name in (name for name in archive.namelist() if name.startswith("xl/worksheets/")):
            with archive.open(name) as member:
                last = _LAST_CELL.search(member.read(4096))
            if last:
                columns = reduce(lambda n, letter: 26 * n + letter - 64, last[1], 0)
                check_sheet_size(int(last[2]), columns)
