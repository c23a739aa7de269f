"""A table as Spark's executors read it, and the errors that may leave them."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import polars as pl

from incrowd.errors import UserError
from incrowd.io.table import Table

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import DataFrame, SparkSession

_VERSION_MISMATCH = "incrowd: mixed Polars versions"


@dataclass(frozen=True)
class SparkSource:
    table: Table  # the layout alone
    frame: DataFrame  # `read` turns its batches into the table's rows
    read: Callable[[Iterable[pa.RecordBatch]], Iterator[pl.DataFrame]]
    count_rows: Callable[[], int]  # roughly; it only sets the number of tasks
    session: SparkSession


def is_spark_input(data: object) -> bool:
    """Whether only Spark can read it: a Spark frame, or the address of Parquet files."""
    is_address = isinstance(data, str) and "://" in data and not data.startswith("postgres")
    return is_address or hasattr(data, "sparkSession")


def require_polars_version(driver_version: str) -> None:
    """Call it in every task: rows are grouped by Polars' hashes, which differ between versions."""
    if pl.__version__ != driver_version:
        raise RuntimeError(_VERSION_MISMATCH)


@contextmanager
def translate_spark_errors() -> Iterator[None]:
    from py4j.protocol import Py4JError
    from pyspark.errors import PySparkException

    try:
        with warnings.catch_warnings():  # the backend gives Spark only Arrow batches
            warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
            yield
    except (Py4JError, PySparkException) as error:
        if _VERSION_MISMATCH in str(error):
            raise UserError(
                f"An executor's version of Polars is not the driver's, {pl.__version__}, so one "
                f"person's rows could be split. Install polars=={pl.__version__} on every executor."
            ) from None
        # Spark's own message may quote a row, so only its class is passed on.
        kind = getattr(error, "getCondition", lambda: None)() or type(error).__name__
        raise UserError(
            f"Spark could not finish the job ({kind}). Check that every executor has incrowd "
            "installed and can read the data; the executors' logs have the details."
        ) from None
