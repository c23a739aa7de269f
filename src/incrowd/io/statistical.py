"""SPSS, Stata and SAS files. A value with a label is read as that label."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from incrowd.errors import UserError
from incrowd.io import cells
from incrowd.io.spool import make_spooled_table
from incrowd.io.table import Table
from incrowd.io.text import decode_cells
from incrowd.spec.column_formats import FIRST_SECOND, LAST_SECOND, SECONDS_PER_DAY

_CHUNK_CELLS = 2**21
_SPSS_EPOCH, _SAS_EPOCH = -12_219_379_200, -315_619_200  # 1582-10-14 and 1960-01-01, in seconds
_NUMBER_TYPES = {"int8": pl.Int64, "int16": pl.Int64, "int32": pl.Int64, "float": pl.Float32}

type Conversion = Callable[[pl.Series], pl.Series]


def _convert_instants(ticks: pl.Series, unit: float, epoch: int, dtype: Any) -> pl.Series:
    """`unit` is the seconds in a tick. The library's own conversion raises beyond the year 9999."""
    seconds = ticks.cast(pl.Float64) * unit + epoch
    seconds = seconds.set(~seconds.is_between(FIRST_SECOND, LAST_SECOND), None)
    return (1000 * seconds).round().cast(pl.Int64).cast(pl.Datetime("ms")).cast(dtype)


def _convert_months(periods: pl.Series, month_count: int) -> pl.Series:
    """The first day of Stata's periods of `month_count` months since 1960."""
    months = (periods.cast(pl.Float64).floor() * month_count + 12 * 1960).alias("months")
    months = months.set(~months.is_between(12, 12 * 9999 + 11), None).cast(pl.Int64)
    return pl.select(pl.date(pl.lit(months // 12), pl.lit(months % 12 + 1), 1)).to_series()


def _convert_times(seconds: pl.Series) -> pl.Series:
    """Times of day as text. A longer duration has more than 23 hours, which is no time of day."""
    whole = seconds.cast(pl.Int64, strict=False)
    parts = (whole // 3600, whole // 60 % 60, whole % 60)
    hour, minute, second = (part.cast(pl.String).str.zfill(2) for part in parts)
    return hour + ":" + minute + ":" + second


class StatisticalFormat(NamedTuple):
    reader: str  # the function of pyreadstat
    signature: bytes  # a pattern
    suffix: str
    conversions: Mapping[str, Conversion]  # by a pattern of the variable's display format


_SPSS_DATES: dict[str, Conversion] = {
    r"DATETIME|YMDHMS": partial(_convert_instants, unit=1, epoch=_SPSS_EPOCH, dtype=pl.Datetime),
    r"[AEJS]?DATE|MOYR|QYR|WKYR": partial(
        _convert_instants, unit=1, epoch=_SPSS_EPOCH, dtype=pl.Date
    ),
    r"TIME": _convert_times,
}
_DAYS_SINCE_1960 = partial(_convert_instants, unit=SECONDS_PER_DAY, epoch=_SAS_EPOCH, dtype=pl.Date)
_STATA_DATES: dict[str, Conversion] = {
    r"%-?t[cC]": partial(_convert_instants, unit=1e-3, epoch=_SAS_EPOCH, dtype=pl.Datetime),
    r"%-?t?d": _DAYS_SINCE_1960,
    r"%-?tm": partial(_convert_months, month_count=1),
    r"%-?tq": partial(_convert_months, month_count=3),
    r"%-?th": partial(_convert_months, month_count=6),
}
_SAS_DATES: dict[str, Conversion] = {
    r"(?:DATETIME|DATEAMPM|DTDATE|MDYAMPM|NLDATM|(?:[BE]|IS)8601D[NTXZ])[\d.]*$": partial(
        _convert_instants, unit=1, epoch=_SAS_EPOCH, dtype=pl.Datetime
    ),
    r"(?:DATE|NLDATE|WEEKDAT[EX]|WORDDAT[EX]|MONYY|YYMON|JULIAN|(?:[BE]|IS)8601DA"
    r"|(?:DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQ)[BCDNPS]?)[\d.]*$": _DAYS_SINCE_1960,
    r"(?:TIME|TIMEAMPM|HHMM|(?:[BE]|IS)8601TM)[\d.]*$": _convert_times,
}
_FORMATS = (
    StatisticalFormat("read_sav", rb"\$FL[23]@", ".sav", _SPSS_DATES),
    StatisticalFormat("read_dta", rb"<stata_dta>|[h-s][\x01\x02]\x01\0", ".dta", _STATA_DATES),
    StatisticalFormat("read_sas7bdat", rb"\0{12}\xc2\xea\x81\x60", ".sas7bdat", _SAS_DATES),
    StatisticalFormat("read_xport", rb"HEADER RECORD\*{7}LIB", ".xpt", _SAS_DATES),
)


def find_format(path: Path, signature: bytes) -> StatisticalFormat | None:
    matches = (
        f for f in _FORMATS if re.match(f.signature, signature) or path.suffix.lower() == f.suffix
    )
    return next(matches, None)


def read_statistical_file(
    path: Path, file_format: StatisticalFormat, encoding: str | None
) -> Table:
    read = partial(_call_reader, file_format.reader, path, disable_datetime_conversion=True)
    # Latin-1 accepts every byte, so an invalid one affects its own cell alone.
    read_raw = partial(read, encoding="latin1")
    metadata = read_raw(metadataonly=True)[1]
    encoding = encoding or read(metadataonly=True)[1].file_encoding or _get_default_encoding(path)
    labels, raw_names = metadata.variable_value_labels, metadata.column_names
    if file_format.conversions is _SAS_DATES:
        labels = _read_catalog_labels(path, metadata.original_variable_types)

    def decode_texts(texts: Sequence[str | None]) -> pl.Series:
        raw = [text.encode("latin1", "replace") if text else None for text in texts]
        return decode_cells(pl.Series(raw, dtype=pl.Binary), encoding)

    def convert_column(name: str, values: Sequence[Any]) -> pl.Series:
        storage = metadata.readstat_variable_types[name]
        is_text, display = storage == "string", metadata.original_variable_types[name] or ""

        def convert_values(values: Sequence[Any]) -> pl.Series:
            if is_text:
                return decode_texts(values)
            numbers = pl.Series(values, dtype=pl.Float64, strict=False).fill_nan(None)
            for pattern, convert in file_format.conversions.items():
                if re.match(pattern, display):
                    return convert(numbers)
            return numbers.cast(_NUMBER_TYPES.get(storage, pl.Float64), strict=False)

        column = convert_values(values)
        # A numeric variable's text keys label its tagged missing values, such as Stata's .a.
        pairs = {k: v for k, v in labels.get(name, {}).items() if isinstance(k, str) == is_text}
        if pairs:
            keys = cells.to_text(convert_values(list(pairs)))
            texts = decode_texts(list(pairs.values()))
            mapping = {key: text for key, text in zip(keys, texts, strict=True) if key and text}
            column = cells.to_text(column).replace(mapping)
        return column.alias(name)

    def fetch_columns(indices: Sequence[int], limit: int | None) -> Iterator[pl.DataFrame]:
        names, size = [raw_names[i] for i in indices], limit or _CHUNK_CELLS // len(indices)
        for offset in count(0, size):
            chunk = read_raw(usecols=names, row_offset=offset, row_limit=size)[0]
            batch = pl.DataFrame([convert_column(name, chunk[name]) for name in names])
            yield batch
            if limit or batch.height < size or offset + size == metadata.number_rows:
                return

    dtypes = [convert_column(name, []).dtype for name in raw_names]
    return make_spooled_table(decode_texts(raw_names).to_list(), dtypes, fetch_columns)


def _get_default_encoding(path: Path) -> str:
    """For a file that states none. Stata has written UTF-8 since release 118 of its format."""
    with path.open("rb") as file:
        is_old_stata = re.match(rb"<stata_dta><header><release>117|[h-s]", file.read(64))
    return "cp1252" if is_old_stata else "utf-8"


def _read_catalog_labels(path: Path, formats: Mapping[str, str | None]) -> dict[str, Any]:
    """SAS keeps value labels in a catalog beside the data, by the name of a variable's format."""
    candidates = (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat"))
    if not (catalog := next(filter(Path.is_file, candidates), None)):
        return {}
    labels = _call_reader("read_sas7bcat", catalog, encoding="latin1")[1].value_labels
    return {name: labels.get((f or "").rstrip("0123456789."), {}) for name, f in formats.items()}


def _call_reader(reader: str, path: Path, **options: Any) -> tuple[dict[str, Any], Any]:
    try:
        import pyreadstat
    except ImportError:
        raise UserError(
            "SPSS, Stata and SAS files need pyreadstat: pip install 'incrowd[statistical]'."
        ) from None
    try:
        return getattr(pyreadstat, reader)(path, output_format="dict", **options)
    except pyreadstat.ReadstatError, pyreadstat.PyreadstatError:
        raise UserError("It is damaged, cut short or encrypted. Save it anew.") from None
