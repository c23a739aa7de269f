"""Options that several commands take, each declared and documented once. Imports nothing heavy."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Required, TypedDict

type Data = Any  # a path, a URL, an Arrow stream, or a pandas, Polars or Spark frame
type SchemaSource = str | Path | Mapping[str, Any] | None
type Columns = str | Sequence[str] | None
type Tables = str | Sequence[str] | None
type OutputPath = str | Path | None

# Markers for the command line, which otherwise makes an optional flag of each parameter.
type Argument[T] = T  # positional
type RequiredFlag[T] = T  # optional in Python alone
type PythonOnly[T] = T

SHARED_DESCRIPTIONS = {
    "data": "A CSV, Parquet, Feather, xlsx, JSON, SPSS, Stata, SAS, SQLite or DuckDB file, a "
    "directory, a glob, a PostgreSQL URL, or - for standard input; in Python, a frame too.",
    "table": "The table to read from a database or a directory; several for related tables.",
    "encoding": "The encoding of a text file, such as cp1251. By default it is detected.",
    "schema": "A TOML file of public facts about the columns; in Python, a mapping too.",
    "person": "The column that identifies the person of each row.",
    "delta": "The probability δ that the bound ε fails. Default: 1e-9.",
    "family": "logit, linear, poisson or negbin. By default the model's outcome decides.",
    "treatment": "The column of an experiment's arms.",
    "control": "The arm that lifts are measured against.",
    "series": "Two columns of a panel, as A,B. The report shows how B responds to A.",
    "sensitive": "The columns that an attacker tries to infer.",
    "known": "The columns that an attacker already knows.",
    "rows": "Work on a sample of at most this many rows.",
    "jobs": "The number of processes. By default, one for each core.",
    "seed": "Makes the random draws repeatable. Privacy noise is never seeded.",
    "recipient": "Who receives the output, for the sign-off sheet and the ledger.",
    "purpose": "What the output is for, for the sign-off sheet and the ledger.",
    "force": "Replace earlier output of the same name.",
}


class PrivacyOptions(TypedDict, total=False):
    """The options of every private command.

    Args:
        epsilon: The privacy loss ε. Smaller is more private.
        person: The column that identifies the person of each row. By default, one whose name
            marks it so, such as customer_id.
        one_row_per_person: State that no person has two rows.
        where: Use only the rows for which this SQL condition is true, such as "amount > 0".
        dataset: The data set in the ledger to charge.
        engine: Where the sums are computed: local (the default) or spark.
        master: The URL of the Spark master.
    """

    epsilon: Required[float]
    delta: float
    schema: SchemaSource
    person: str | None
    one_row_per_person: bool
    where: str | None
    dataset: str | None
    engine: str
    master: str | None
    encoding: str | None
    table: Tables


class ScopeOptions(TypedDict, total=False):
    """What `mask`, `audit` and `compare` work on.

    Args:
        columns: The columns that a mask changes. By default, all but identifiers.
        keep: Identifiers to keep as they are.
        drop: Further columns to leave out.
    """

    columns: Columns
    keep: Columns
    drop: Columns
    person: str | None
    schema: SchemaSource
    seed: int | None
    encoding: str | None
    table: Tables


class MaskOptions(ScopeOptions, total=False):
    """The options of the masks.

    Args:
        k: For mondrian, the minimum size of a class: a count (default 10), or a share such as 1%.
        ranges: For mondrian, write ranges in place of class means.
        l_diversity: For mondrian, the minimum number of distinct sensitive values in a class.
        sensitive: For mondrian, the column that l-diversity applies to.
        rate: For swap (default 0.2) and noise, the fraction of cells to change.
        sigma: For noise, its standard deviation in units of the column's. Default: 0.5.
    """

    k: str | float | None
    ranges: bool
    l_diversity: int | None
    sensitive: str | None
    rate: float | None
    sigma: float | None


class MethodOptions(MaskOptions, total=False):
    """The options of any method that can be audited.

    Args:
        epsilon: For marginal and gan, the privacy loss ε.
    """

    epsilon: float | None
    delta: float | None
