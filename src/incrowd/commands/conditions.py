"""The option `where=`, which every private command applies through its session."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from incrowd.core.backends.spill import normalize_batches
from incrowd.core.kernels.expressions import evaluate_numbers
from incrowd.core.kernels.partition import Partition
from incrowd.core.session import PrivateSession
from incrowd.errors import UserError
from incrowd.inference.formats import infer_formats
from incrowd.io.table import Projection, Table
from incrowd.spec.expressions import Expr
from incrowd.spec.schema import Schema
from incrowd.spec.views import Where


@dataclass(frozen=True)
class RowCondition:
    sql: str
    columns: tuple[str, ...]

    def apply(
        self, session: PrivateSession, schema: Schema, table: Table, person: str | None
    ) -> Table:
        """Restrict `session` to the matching rows, and return `table` with only those rows."""
        from incrowd.spec.sql import compile_condition

        formats = infer_formats(session, self.columns, schema)
        condition = compile_condition(self.sql, formats, person)
        session.extend_view((Where(condition),))
        return _filter_table(table, condition, self.columns, person)


def parse_condition(sql: object) -> RowCondition | None:
    if sql is None:
        return None
    from incrowd.spec.sql import list_columns, parse  # only a job with SQL waits for sqlglot

    if not isinstance(sql, str):
        raise UserError(f'`where=` takes SQL as text, such as "amount > 0", not {sql!r}.')
    try:
        return RowCondition(sql, list_columns(parse(sql)))
    except UserError as error:
        raise UserError(f"In `where=`: {error}") from None


def _filter_table(
    table: Table, condition: Expr, columns: tuple[str, ...], person: str | None
) -> Table:
    """For internal reports, by the kernel that the session's backend runs."""

    def read_columns(names: Sequence[str]) -> Iterator[pl.DataFrame]:
        required = [name for name in table.columns if name in (*names, *columns, person)]
        for batch in table.select(required).batches():
            [keyed] = normalize_batches([batch], person)
            rows = Partition.of(keyed.select(columns or keyed.columns[:1]), None)
            yield batch.select(names).filter(evaluate_numbers(condition, rows) > 0)

    return replace(table, batches=Projection(read_columns, table.columns), scan=None)
