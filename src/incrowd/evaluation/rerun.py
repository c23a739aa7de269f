"""Reruns of a protection method on subsets of the people, for `audit`, `compare` and `plan`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from joblib import Parallel, cpu_count, delayed

from incrowd import progress
from incrowd.arrays import Ints
from incrowd.errors import UserError
from incrowd.evaluation.align import align_frame
from incrowd.evaluation.splits import rank_people
from incrowd.methods import Setting, Task
from incrowd.spec.column_formats import ColumnFormat


class Population:
    """A frame whose people are numbered from 0, in a fixed random order."""

    def __init__(self, frame: pl.DataFrame, person: str | None, min_size: int, job: str) -> None:
        self.frame, self.person_ids = frame, rank_people(frame, person)
        self.size = int(self.person_ids.max(initial=-1)) + 1
        if self.size < min_size:
            raise UserError(f"{job} needs at least {min_size} people, not {self.size}.")

    def select_rows(self, person_ids: Ints) -> pl.DataFrame:
        return self.frame.filter(np.isin(self.person_ids, person_ids))


class AuditContext(Population):
    """A population, and the task that each method is rerun on."""

    def __init__(
        self, task: Task, column_formats: Mapping[str, ColumnFormat], min_size: int, job: str
    ) -> None:
        super().__init__(task.frame, task.person, min_size, job)
        self.task, self._column_formats = task, column_formats

    def protect(
        self, setting: Setting, frame: pl.DataFrame, rng: np.random.Generator
    ) -> pl.DataFrame:
        """The protected table, with any ranges parsed as `evaluate` parses them."""
        task = replace(self.task, frame=frame, rng=rng)
        protected = setting.protect(task)
        has_ranges = setting.options.get("ranges")
        return align_frame(protected, task.facts, self._column_formats) if has_ranges else protected


def run_in_parallel[T](calls: Sequence[Callable[[], T]], jobs: int | None, label: str) -> list[T]:
    """The results of `calls`, in order. With one job, they run in this process."""
    if jobs is not None and jobs < 1:
        raise UserError(f"`jobs=` must be at least 1, not {jobs}.")
    pool = Parallel(min(jobs or cpu_count(), len(calls)), return_as="generator", batch_size=1)
    results = []
    for result in pool(delayed(_run_without_progress)(call) for call in calls):
        results.append(result)
        progress.report_progress(f"{label}: {len(results)} of {len(calls)}")
    return results


def _run_without_progress[T](call: Callable[[], T]) -> T:
    with progress.listen_to_progress(lambda message: None):
        return call()
