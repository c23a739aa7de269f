"""`incrowd.mask`: k-anonymity, swapping, noise or a copula on chosen columns."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np
import polars as pl

from incrowd.arrays import Ints
from incrowd.blocks import Block, TextTable
from incrowd.commands.options import (
    Argument,
    Data,
    MaskOptions,
    OutputPath,
    RequiredFlag,
    ScopeOptions,
)
from incrowd.commands.output import validate_output_path, write_atomically
from incrowd.commands.results import WithRows
from incrowd.commands.runner import load_schema, parse_columns
from incrowd.commands.signatures import command
from incrowd.errors import UserError, require_choice, require_columns, require_seed
from incrowd.evaluation.column_store import ColumnStore
from incrowd.evaluation.exact import find_identifiers, infer_exact_formats, parse_frame
from incrowd.evaluation.exact_input import ExactInput
from incrowd.io.frames import convert_frame
from incrowd.io.person import normalize_person_keys
from incrowd.io.read import read_table
from incrowd.io.sample import sample_rows
from incrowd.io.table import Table
from incrowd.io.write import TEXT_FORMATS, validate_output_format, write_table
from incrowd.masking.loss import ColumnChange, EquivalenceClasses
from incrowd.methods import METHODS, Options, Task
from incrowd.spec.unit import resolve_unit

NO_GUARANTEE = (
    "A mask has no ε: it gives no differential privacy guarantee, and the other columns are "
    "unchanged. Measure its risk with `incrowd evaluate`, or use `incrowd share` for a guarantee."
)


@dataclass(frozen=True, repr=False)
class Masked(WithRows):
    rows: int
    method: str
    options: Options  # with k as a count
    changes: tuple[ColumnChange, ...]
    classes: EquivalenceClasses | None  # for k-anonymity
    notes: tuple[str, ...]
    dropped: tuple[str, ...]  # identifiers
    out: Path | None
    _rows: Callable[[], Any]

    @property
    def l1_distance(self) -> float:
        """The attribution paper's: a row's mean absolute change, summed over numbers and dates."""
        return sum(change.l1_distance or 0.0 for change in self.changes)

    def to_dict(self) -> dict[str, Any]:
        classes = self.classes and {
            "classes": self.classes.count,
            "discernibility": self.classes.count,
            "smallest_class": self.classes.smallest,
            "certainty_penalty": self.classes.certainty_penalty,
        }
        return {
            "method": self.method,
            **self.options,
            "epsilon": None,
            "guarantee": NO_GUARANTEE,
            "rows": self.rows,
            "l1_distance": self.l1_distance,
            **(classes or {}),
            "columns": [asdict(change) for change in self.changes],
            "dropped": self.dropped,
            "notes": self.notes,
            "out": self.out,
        }

    def blocks(self) -> list[Block]:
        destination = f" into {self.out}" if self.out else ""
        rows = [(c.column, 100 * c.changed, c.l1_distance) for c in self.changes]
        blocks: list[Block] = [
            f"Masked {self.rows:,} rows by {self.method}{destination}.",
            TextTable(("column", "% changed", "L1 distance"), rows),
        ]
        if classes := self.classes:
            blocks.append(
                f"Verified k = {self.options['k']:,}: the smallest class has {classes.smallest:,} "
                f"rows. Discernibility: {classes.count:,} classes. "
                f"Certainty penalty: {classes.certainty_penalty:.2%}."
            )
        if self.dropped:
            blocks.append(
                f"Dropped as identifiers (see `keep=`): {', '.join(map(repr, self.dropped))}."
            )
        return [*blocks, *self.notes, NO_GUARANTEE]


@command
def mask(
    data: Argument[Data],
    *,
    method: str,
    out: RequiredFlag[OutputPath] = None,
    shuffle: bool = False,
    force: bool = False,
    **options: Unpack[MaskOptions],
) -> Masked:
    """Mask columns by k-anonymity, swapping, noise or a copula. A mask has no ε.

    Identifiers are dropped, and the other columns pass through.

    Args:
        method: The mask: mondrian, swap, noise or copula.
        out: The file to write. Its extension sets the format.
        shuffle: Put the rows in random order.
    """
    if method in METHODS and METHODS[method].kind == "private":
        raise UserError(f"{method} is not a mask. Use `share` with `method={method!r}`.")
    require_choice(method, [name for name in METHODS if METHODS[name].kind == "mask"], "`method=`")
    setting = METHODS[method].setting(get_method_options(options))
    table = read_table(data, table=options.get("table"), encoding=options.get("encoding"))
    path = None if out is None else Path(out)
    if path:
        validate_output_format(path)
        validate_output_path(path, force, [*table.files, options.get("schema")])
    sensitive, has_classes = setting.options.get("sensitive"), "k" in setting.options
    source = read_exact_input(WeightedTable(table), options, None, sensitive, has_classes)
    report, store, masked = source.apply_mask(setting), source.store, source.template.columns
    names = [name for name in source.columns if name not in source.identifiers]
    order = source.template.rng.permutation(store.height) if shuffle else slice(None)
    for name in names if shuffle else ():
        store.put(store[name][order])
    unmasked = [name for name in names if name not in masked]
    convertible = (unmasked if report.options.get("ranges") else names) if table.name else []
    if path:
        if validate_output_format(path, store.height) not in TEXT_FORMATS:
            source.convert_text_columns(convertible)
        dates = {n: f for n, f in source.column_formats.items() if n in masked and f.is_temporal}
        with write_atomically(path, force) as temporary_path:
            write_table(store.table(names).batches(), temporary_path, dates)

    def build_frame() -> Any:
        source.convert_text_columns(convertible)
        frame = convert_frame(store.frame(names), table.frame_kind)
        return _restore_columns(frame, data, unmasked, order)

    result = Masked(store.height, method, *report, source.identifiers, path, build_frame)
    if not table.name:
        _ = result.data  # built eagerly, since the caller may modify `data` afterwards
    return result


class WeightedTable(NamedTuple):
    table: Table
    weight: float = 1.0  # the number of source rows that each row represents


def get_method_options(options: ScopeOptions) -> dict[str, object]:
    return {n: value for n, value in options.items() if n not in ScopeOptions.__annotations__}


def read_weighted_sample(data: Data, rows: int, scope: ScopeOptions) -> WeightedTable:
    if rows < 1:
        raise UserError(f"`rows=` must be at least 1, not {rows}.")
    table = read_table(data, table=scope.get("table"), encoding=scope.get("encoding"))
    person = scope.get("person")
    require_columns([person], table.columns, "`person=`")
    sample = sample_rows(table, rows, person)
    return WeightedTable(replace(Table.of(sample.rows), separator=table.separator), sample.weight)


def read_exact_input(
    source: WeightedTable,
    scope: ScopeOptions,
    target: str | None = None,
    unmasked_column: str | None = None,
    infers_person: bool = False,
) -> ExactInput:
    """Without `columns=`, a mask changes all columns but identifiers, `keep=` and `spared`.

    With `infers_person`, the default `person=` is that of a private job, if its values repeat.
    """
    (table, weight), person, seed = source, scope.get("person"), scope.get("seed")
    require_seed(seed)
    schema = replace(load_schema(scope.get("schema")), separator=table.separator)
    selected = parse_columns(scope.get("columns"), table.columns, "`columns=`")
    kept = parse_columns(scope.get("keep"), table.columns, "`keep=`")
    dropped = parse_columns(scope.get("drop"), table.columns, "`drop=`")
    targets = parse_columns(target and [target], table.columns, "`target=`")
    require_columns([person], table.columns, "`person=`")
    require_columns([unmasked_column], table.columns, "`sensitive=`")
    required = {*selected, *kept, *targets, unmasked_column}
    if conflicts := [name for name in dropped if name in required]:
        raise UserError(f"{conflicts[0]!r} is in `drop=`, but another option needs it.")
    if person in (*selected, *targets):
        raise UserError(f"{person!r} says whose row it is, so it cannot be masked or predicted.")
    inferred = None
    if infers_person and not person:
        with suppress(UserError):  # no column, or more than one, identifies the person
            candidates = [
                name for name in table.columns if name not in (*selected, unmasked_column)
            ]
            inferred = resolve_unit(candidates, schema, None, False).column
    names = [name for name in table.columns if name not in dropped or name == person]
    store = ColumnStore(table, [n for n in table.columns if n in names or n == inferred])
    if not store.height:
        raise UserError("The table has no rows.")
    if inferred and not normalize_person_keys(store[inferred]).drop_nulls().is_unique().all():
        person, names = inferred, [n for n in table.columns if n in names or n == inferred]
    column_formats = infer_exact_formats(store.table(names), schema)

    def is_identifier(name: str) -> bool:
        if name == person or schema[name].kind == "identifier":
            return True
        frame = parse_frame(store.frame([name]), {name: column_formats[name]})
        return bool(find_identifiers(frame, weight))

    identifiers = tuple(name for name in names if name not in required and is_identifier(name))
    columns = tuple(name for name in names if name not in identifiers or name == person)
    masked = selected or tuple(
        name for name in columns if name not in {person, *kept, unmasked_column}
    )
    if not masked:
        raise UserError("No column is left to protect. Name some in `columns=`.")
    template = Task(pl.DataFrame(), masked, np.random.default_rng(seed), person, targets, schema)
    return ExactInput(store, column_formats, columns, identifiers, template)


def _restore_columns(frame: Any, data: Data, names: Sequence[str], order: Ints | slice) -> Any:
    """Copy the columns in `names` from the caller's `data`, so that they keep their dtypes."""
    if isinstance(data, pl.DataFrame):
        return frame.with_columns(data[name][order] for name in names if name in data)
    if hasattr(data, "iloc") and data.columns.is_unique:
        for name in set(names) & set(data.columns):
            frame[name] = data[name].iloc[order].reset_index(drop=True)
    return frame
