"""Streams one sheet into an xlsx file. XlsxWriter supplies the workbook's other parts.

It would write the sheet through named temporary files, which a killed process leaves behind, or
else hold about 240 bytes a cell in memory.
"""

import io
import zipfile
from collections.abc import Iterator
from typing import IO

import polars as pl
from xlsxwriter import Workbook
from xlsxwriter.utility import xl_col_to_name

from incrowd.errors import UserError
from incrowd.io.limits import check_sheet_rows

_SHEET_PATH = "xl/worksheets/sheet1.xml"
_SHEET_START = (
    b'<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
    b'<worksheet xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"><sheetData>'
)
_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"} | {
    chr(code): f"_x{code:04X}_" for code in (*range(9), *range(11, 32), 0xFFFE, 0xFFFF)
}
_MAX_TEXT_LENGTH = 32_767
_MAX_EXACT_INTEGER = 10**15  # a spreadsheet keeps 15 digits
_UNIX_EPOCH_SERIAL, _SERIAL_RANGE = 25_569, (61, 2_958_465)  # March 1900 to the year 9999
_MAX_SHEET_BYTES = 2 * 10**9  # more would need ZIP64, which not every spreadsheet opens
_BATCH_CELLS = 2**18


def write_workbook(batches: Iterator[pl.DataFrame], file: IO[bytes]) -> None:
    """Text is always stored as text, never as a formula or a link."""
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive, _open_template() as template:
        for name in template.namelist():
            if name != _SHEET_PATH:
                archive.writestr(name, template.read(name))
        with archive.open(_SHEET_PATH, "w") as sheet:
            sheet.write(_SHEET_START)
            row_count = byte_count = 0
            for batch_index, batch in enumerate(batches):
                check_sheet_rows(row_count + batch.height)
                if not batch_index:
                    sheet.write(_encode_rows(pl.DataFrame({n: [n] for n in batch.columns}), 1))
                for rows in batch.iter_slices(1 + _BATCH_CELLS // batch.width):
                    xml_rows = _encode_rows(rows, row_count + 2)
                    if (byte_count := byte_count + len(xml_rows)) > _MAX_SHEET_BYTES:
                        raise UserError("The sheet would exceed 2 GB. Write CSV or Parquet.")
                    sheet.write(xml_rows)
                    row_count += rows.height
            sheet.write(b"</sheetData></worksheet>")


def _open_template() -> zipfile.ZipFile:
    """An empty workbook, whose cell styles 1 and 2 are those of a date and of a datetime."""
    with Workbook(content := io.BytesIO(), {"in_memory": True}) as workbook:
        sheet = workbook.add_worksheet()
        for row, pattern in enumerate(("yyyy-mm-dd", "yyyy-mm-dd hh:mm:ss")):
            sheet.write_blank(row, 0, None, workbook.add_format({"num_format": pattern}))
    return zipfile.ZipFile(content)


def _encode_rows(rows: pl.DataFrame, first_number: int) -> bytes:
    number = pl.int_range(first_number, first_number + rows.height)
    values = (_encode_value(pl.nth(index), dtype) for index, dtype in enumerate(rows.dtypes))
    cells = (
        pl.format(f'<c r="{xl_col_to_name(index)}{{}}"{{}}</c>', number, value)
        for index, value in enumerate(values)
    )
    xml = pl.format('<row r="{}">{}</row>', number, pl.concat_str(cells, ignore_nulls=True))
    return rows.select(xml.str.join()).item().encode()


def _encode_value(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """A cell's attributes and content. A value that a sheet cannot hold exactly becomes text."""
    escaped = (
        column.cast(pl.String)
        .str.head(_MAX_TEXT_LENGTH)
        .str.replace_all("_(x[0-9a-fA-F]{4}_)", "_x005F_${1}")
        .str.replace_many(_ESCAPES)
    )
    text = pl.format(' t="inlineStr"><is><t xml:space="preserve">{}</t></is>', escaped)
    if dtype == pl.Boolean:
        return pl.format(' t="b"><v>{}</v>', column.cast(pl.UInt8))
    if dtype in (pl.Date, pl.Datetime):
        serial = column.dt.epoch("ms") / 86_400_000 + _UNIX_EPOCH_SERIAL
        date = pl.format(f' s="{1 if dtype == pl.Date else 2}"><v>{{}}</v>', serial)
        return pl.when(serial.floor().is_between(*_SERIAL_RANGE)).then(date).otherwise(text)
    if dtype.is_numeric():
        magnitude = column.cast(pl.Float64).abs()
        is_exact = magnitude.is_finite() if dtype.is_float() else magnitude < _MAX_EXACT_INTEGER
        return pl.when(is_exact).then(pl.format("><v>{}</v>", column)).otherwise(text)
    return text
