"""Show the privacy spent on each data set, and set its cap."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from incrowd.blocks import Block, TextTable
from incrowd.commands.options import OutputPath
from incrowd.commands.output import (
    save_report,
    validate_output_directory,
    validate_output_path,
    write_atomically,
    write_directory_atomically,
)
from incrowd.commands.results import Result
from incrowd.commands.signatures import command
from incrowd.core.budget import DEFAULT_DELTA
from incrowd.core.ledger import Ledger, validate_dataset_name
from incrowd.errors import UserError, require_choice

Records = list[dict[str, Any]]
_HEADINGS = {"name": "data set", "dataset": "data set", "epsilon": "ε", "delta": "δ"}


@dataclass(frozen=True, repr=False)
class Spending(Result):
    path: str
    datasets: Records
    releases: Records | None = None
    changes: Records | None = None
    page: Path | None = None

    def to_dict(self) -> dict[str, Any]:
        parts = {"datasets": self.datasets, "releases": self.releases, "changes": self.changes}
        return {name: records for name, records in parts.items() if records is not None}

    def blocks(self) -> list[Block]:
        blocks = _format_section(f"Privacy spent, in {self.path}", self.datasets)
        if any(dataset["unit"] == "mixed" for dataset in self.datasets):
            blocks.append("A total over mixed units holds only for people who have a single row.")
        if self.releases is not None:
            blocks += _format_section("Releases", self.releases)
        if self.changes is not None:
            blocks += _format_section("Changes of cap", self.changes)
        return [*blocks, f"Wrote {self.page}."] if self.page else blocks


@command
def ledger(
    dataset: str | None = None,
    *,
    cap: float | None = None,
    delta: float | None = None,
    unit: str | None = None,
    person: str | None = None,
    remove_cap: bool = False,
    reason: str | None = None,
    releases: bool = False,
    changes: bool = False,
    out: OutputPath = None,
    force: bool = False,
) -> Spending:
    """Show the privacy spent on each data set, list releases, or set a cap.

    Args:
        dataset: The one data set to show or to cap.
        cap: The maximum ε that the data set may spend.
        delta: The cap's δ. By default, that of the total so far.
        unit: The unit that the cap requires: person or row. By default, the first job's.
        person: The only person column that the cap allows.
        remove_cap: Remove the cap.
        reason: The reason for the change of cap, for the log.
        releases: List every charged job.
        changes: List every change of cap.
        out: Write a page of spending against caps over time: an .html file, or else a directory
            for report.html and report.json.
    """
    store, path = Ledger(), Path(out) if out else None
    if path:
        (validate_output_path if _is_page(path) else validate_output_directory)(path, force)
    name = None if dataset is None else store.match_name(validate_dataset_name(dataset))
    if cap is None and (delta is not None or unit or person or (reason and not remove_cap)):
        raise UserError(
            "`delta=`, `unit=`, `person=` and `reason=` describe a cap. Add `cap=EPSILON`."
        )
    if cap is not None or remove_cap:
        if name is None or (cap is not None and remove_cap):
            raise UserError(
                "Name the data set with `dataset=`, and give `cap=` or `remove_cap=True`."
            )
        if cap is None:
            store.remove_cap(name, reason)
        else:
            _set_cap(store, name, cap, delta, unit, person, reason)

    totals = [account.total() for account in store.accounts()]
    if name is not None:
        require_choice(name, [total["name"] for total in totals] or ["(none yet)"], "`dataset=`")

    spending = Spending(
        str(store.path),
        _filter_records(totals, name, "name"),
        _filter_records(store.jobs(), name),
        _filter_records(store.cap_changes(), name),
    )
    return replace(
        spending,
        releases=spending.releases if releases else None,
        changes=spending.changes if changes else None,
        page=path and _write_page(store, spending, path, force),
    )


def _is_page(path: Path) -> bool:
    return path.suffix.lower() in (".html", ".htm")


def _filter_records(records: Records | None, name: str | None, key: str = "dataset") -> Records:
    return [record for record in records or () if name in (None, record[key])]


def _write_page(store: Ledger, spending: Spending, path: Path, force: bool) -> Path:
    from incrowd.reporting.ledger import MAX_POINTS, build_dataset_section, render_ledger_page

    sections = []
    for total in spending.datasets:
        name = total["name"]
        jobs, changes = (_filter_records(r, name) for r in (spending.releases, spending.changes))
        tables = _format_section("Releases", jobs) + _format_section("Changes of cap", changes)
        caps = [(change["time"], change["cap"]) for change in changes]
        spent = store.compute_running_totals(name, MAX_POINTS)
        sections.append(build_dataset_section(total, spent, caps, tables))
    page = render_ledger_page(sections)
    if _is_page(path):
        with write_atomically(path, force) as draft:
            draft.write_text(page, "utf-8")
        return path
    with write_directory_atomically(path, force) as draft:
        save_report(draft, page, spending.to_dict())
    return path / "report.html"


def _set_cap(
    store: Ledger,
    name: str,
    epsilon: float,
    delta: float | None,
    unit: str | None,
    person: str | None,
    reason: str | None,
) -> None:
    """What is not given stays as the data set's total is stated now."""
    unit = unit or ("person" if person else None)
    if unit:
        require_choice(unit, ("person",) if person else ("person", "row"), "`unit=`")
    account = next((account for account in store.accounts() if account.name == name), None)
    if delta is None:
        delta = (account and account.delta) or DEFAULT_DELTA
    if account and account.cap and not unit:
        unit, person = account.cap.unit, account.cap.person
    store.set_cap(name, epsilon, delta, unit, person, reason)


def _format_section(title: str, records: Records) -> list[Block]:
    if not records:
        return [f"{title}: nothing yet."]
    used = [key for key in records[0] if any(record[key] is not None for record in records)]
    keys = [key for key in used if key != "certificate"]
    rows = [[record[key] for key in keys] for record in records]
    return [f"{title}:", TextTable([_HEADINGS.get(key, key) for key in keys], rows)]
