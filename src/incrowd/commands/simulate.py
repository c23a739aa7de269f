"""`simulate`: simulated data with a known truth, to try the other jobs on."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np
import polars as pl

from incrowd import progress
from incrowd.blocks import Block
from incrowd.commands.options import Argument, OutputPath, RequiredFlag
from incrowd.commands.output import format_json, validate_output_path, write_atomically
from incrowd.commands.results import WithRows
from incrowd.commands.signatures import command
from incrowd.commands.table_files import concatenate_tables, save_tables
from incrowd.errors import UserError, require_choice, require_range, require_seed
from incrowd.io.write import CountedBatches, validate_output_format, write_table
from incrowd.simulation.customers import simulate_customers
from incrowd.simulation.journeys import simulate_journeys
from incrowd.simulation.panel import simulate_panel
from incrowd.simulation.shop import TABLE_NAMES, simulate_shop

MAX_PEOPLE = 1_000_000_000
_SIMULATORS: dict[str, Callable[..., Iterator[tuple[Any, dict[str, Any]]]]] = {
    "customers": simulate_customers,
    "journeys": simulate_journeys,
    "panel": simulate_panel,
    "shop": simulate_shop,
}


class SimulationOptions(TypedDict, total=False):
    """The options of individual simulators.

    Args:
        periods: The days of journeys (default 30), or the weeks of a panel (default 52).
        channels: The number of channels in journeys (default 2); in Python, effects by name too.
        confounded: In journeys, likely buyers also see more advertising.
        rhythms: Give journeys daily and weekly cycles, and a campaign.
        impressions: In journeys, the mean number of touches a person (default 8).
        base_rate: In journeys, the probability of converting without touches (default 0.15).
    """

    periods: int | None
    channels: int | Mapping[str, float] | None
    confounded: bool | None
    rhythms: bool | None
    impressions: float | None
    base_rate: float | None


@dataclass(frozen=True, repr=False)
class Simulation(WithRows):
    rows: int
    truth: dict[str, Any]
    path: Path | None
    _rows: Callable[[], pl.DataFrame | dict[str, pl.DataFrame]]

    def to_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "out": self.path and str(self.path), "truth": self.truth}

    def blocks(self) -> list[Block]:
        if not self.path:
            return [f"{self.rows:,} simulated rows."]
        truth_path = _get_truth_path(self.path)
        return [
            f"{self.rows:,} simulated rows, written to {self.path}; the truth is in {truth_path}."
        ]


@command
def simulate(
    world: Argument[str],
    out: RequiredFlag[OutputPath] = None,
    *,
    people: int = 10_000,
    format: str | None = None,
    seed: int | None = None,
    force: bool = False,
    **options: Unpack[SimulationOptions],
) -> Simulation:
    """Simulate data with a known truth.

    Args:
        world: customers, journeys, panel, or shop, which is three related tables.
        out: The file to write, or the directory for a shop. The truth is written beside it.
        format: The format of a shop's files: csv (the default) or parquet.
        people: The number of people.
    """
    require_choice(world, _SIMULATORS, "What to simulate")
    require_range(people, 1, MAX_PEOPLE, "`people=`")
    require_seed(seed)
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - signature(_SIMULATORS[world]).parameters.keys():
        raise UserError(f"`{name}=` does not apply to simulated {world}.")
    entropy, truth = np.random.SeedSequence(seed), {}

    def batches() -> Iterator[Any]:
        for rows, cumulative_truth in _SIMULATORS[world](
            people, np.random.default_rng(entropy), **given
        ):
            truth.update(cumulative_truth)
            yield rows

    if world == "shop":
        return _save_shop(batches, truth, Path(out) if out else None, format, force)
    if format:
        raise UserError(f"`format=` does not apply to simulated {world}. End `out=` in .{format}.")
    if not out:
        frame = pl.concat(batches(), rechunk=True)
        return Simulation(frame.height, truth, None, lambda: frame)
    path, counted = Path(out), CountedBatches(batches())
    validate_output_format(path)
    validate_output_path(path, force)
    validate_output_path(_get_truth_path(path), force)
    with (
        write_atomically(_get_truth_path(path), force) as temporary_truth_path,
        write_atomically(path, force) as temporary_path,
        progress.show_progress(),
    ):
        write_table(counted, temporary_path)
        temporary_truth_path.write_text(format_json(truth), "utf-8")
    return Simulation(counted.rows, dict(truth), path, lambda: pl.concat(batches()))


def _save_shop(
    batches: Callable[[], Iterator[dict[str, pl.DataFrame]]],
    truth: dict[str, Any],
    directory: Path | None,
    format: str | None,
    force: bool,
) -> Simulation:
    if directory is None:
        tables = concatenate_tables(batches())
        return Simulation(sum(map(len, tables.values())), truth, None, lambda: tables)
    truth_path = _get_truth_path(directory)
    validate_output_path(truth_path, force)
    with write_atomically(truth_path, force) as draft:
        row_count = sum(save_tables(batches(), TABLE_NAMES, directory, format, force).values())
        draft.write_text(format_json(truth), "utf-8")
    return Simulation(row_count, dict(truth), directory, lambda: concatenate_tables(batches()))


def _get_truth_path(path: Path) -> Path:
    path = path.resolve() if path.name in ("", "..") else path
    return path.with_name(Path(path.name.removesuffix(".gz")).stem + ".truth.json")
