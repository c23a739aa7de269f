"""Noisy checks of related tables: which has one row a person, and which rows were left out."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from incrowd.inference.noisy_counts import SIGNIFICANT_Z
from incrowd.inference.session import Session
from incrowd.spec.expressions import call
from incrowd.spec.layout import EXCLUDED_TABLE, DatabaseLayout, get_count_column, read_integer
from incrowd.spec.queries import Axis, Count, UnitCount

_PURPOSE = "checks of the links"
_EXCLUSION_FRACTION, _ROOT_FRACTION = 0.004, 0.012  # of the budget


@dataclass(frozen=True)
class Exclusions:
    """Noisy counts, each 0 unless it stands out from the noise."""

    people: int  # who have a row with no parent, or with a repeated key
    rows_without_person: int

    def describe(self) -> tuple[str, ...]:
        note = (
            f"About {self.people:,} people have rows that were left out, because their parent row "
            "is missing or their key repeats an earlier row's."
        )
        return (note,) if self.people else ()


def estimate_exclusions(session: Session) -> Exclusions:
    query = UnitCount(table=EXCLUDED_TABLE)
    [noisy] = session.measure([(query, _EXCLUSION_FRACTION * session.budget.rho)], _PURPOSE)
    counts = np.array([noisy.values[:2].sum(), noisy.values[2]])
    thresholds = SIGNIFICANT_Z * noisy.sigma * np.sqrt([2, 1]) + 0.5
    return Exclusions(*(round(count) for count in np.where(counts > thresholds, counts, 0)))


def find_root(session: Session, layout: DatabaseLayout) -> str | None:
    """Where no name marks the table of people, the first in which each has exactly one row."""
    root = layout.root
    names = [table.name for table in layout.list_children(root.name) if not table.time]
    if not (root.is_implicit and names):
        return None
    counts = (call("minimum", read_integer(get_count_column(name)), 2) for name in names)
    rho = _ROOT_FRACTION * session.budget.rho / len(names)
    requests = [(Count((Axis(count, 3),), table=root.name), rho) for count in counts]
    for name, noisy in zip(names, session.measure(requests, _PURPOSE), strict=True):
        if (noisy.values > SIGNIFICANT_Z * noisy.sigma + 0.5).tolist() == [False, True, False]:
            return name
    return None


def add_identifier_columns(layout: DatabaseLayout, names: Collection[str]) -> DatabaseLayout:
    """The layout that also reads these columns, which may be keys, for the check of the unit."""
    tables = (
        replace(t, columns=tuple(n for n in t.source_columns if n in t.columns or n in names))
        for t in layout.tables
    )
    return replace(layout, tables=tuple(tables))


def promote_to_root(layout: DatabaseLayout, name: str) -> DatabaseLayout:
    """The layout in which the table `name` replaces the implicit root."""
    others = (
        replace(table, parent=name) if table.parent == layout.root.name else table
        for table in layout.tables[1:]
        if table.name != name
    )
    return replace(layout, tables=(replace(layout[name], parent=None, link=None), *others))
