"""Limits on the size of input and output. A table that exceeds one is refused."""

from incrowd.errors import UserError

MAX_COLUMNS = 2_000
MAX_NESTING = 8  # levels of objects within a record
MAX_LINES_PER_ROW = 200_000  # a quote that stays open for longer is a stray one
MAX_ROWS_IN_CELL = 100  # lines of a quoted cell that are whole rows, as are its first and last
# JSON documents and workbooks are parsed whole; CSV, JSON Lines and Parquet stream.
MAX_DOCUMENT_BYTES = 2**30
# A file may decompress to the base size, plus the ratio times its size.
BASE_DECOMPRESSED_BYTES, MAX_COMPRESSION_RATIO = 2**26, 200
MAX_SHEET_CELLS = 2**26
MAX_SHEET_ROWS = 2**20 - 1


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise UserError(
            f"The table has more than {MAX_COLUMNS:,} columns, which is the limit. "
            "Keep only the columns that you need."
        )


def check_compression_ratio(compressed_size: int, decompressed_size: int) -> None:
    if decompressed_size > BASE_DECOMPRESSED_BYTES + MAX_COMPRESSION_RATIO * compressed_size:
        raise UserError(
            f"The file unpacks to more than {MAX_COMPRESSION_RATIO} times its size, which is the "
            "limit. If it is a real table, save it as plain CSV or as Parquet."
        )


def check_sheet_size(rows: int, columns: int) -> None:
    if rows * columns > MAX_SHEET_CELLS:
        raise UserError(
            f"A sheet spans more than {MAX_SHEET_CELLS:,} cells, which is the limit. "
            "Delete the rows and columns beyond the table, or save it as CSV."
        )


def check_sheet_rows(row_count: int) -> None:
    if row_count > MAX_SHEET_ROWS:
        raise UserError(f"A sheet holds at most {MAX_SHEET_ROWS:,} rows. Write CSV or Parquet.")


def check_document_size(size: int) -> None:
    if size > MAX_DOCUMENT_BYTES:
        raise UserError(
            f"A workbook or JSON document may unpack to at most {MAX_DOCUMENT_BYTES >> 20:,} MiB. "
            "Save the table as CSV, JSON Lines or Parquet, which may be of any size."
        )
