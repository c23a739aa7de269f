"""Writes a release and its internal report, for one table or for related tables."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from incrowd import progress
from incrowd.commands.output import (
    PAGE_SIGNATURE,
    format_json,
    save_report,
    validate_output_directory,
    write_directory_atomically,
)
from incrowd.commands.runner import PrivateJob
from incrowd.errors import UserError
from incrowd.release.certificate import CERTIFICATE_FILE, Certificate, hash_file
from incrowd.release.readme import README_FILE, render_readme
from incrowd.release.serialization import GENERATOR_FILE, StoredDatabase, StoredGenerator
from incrowd.release.signoff import SIGNOFF_FILE, render_signoff_sheet
from incrowd.synthesis.pipeline import Synthesis

_FAILURE_PAGE = f"""<!doctype html><meta charset="utf-8">{PAGE_SIGNATURE}<title>No report</title>
<h1>The report could not be made</h1>
<p>The release is not affected. <code>report.json</code> has the cause, which may quote real data.
"""


class SharedRows(NamedTuple):
    certificate: Certificate
    report: Path | None
    get_rows: Callable[[], Any]  # a frame of the caller's kind, or a dict of them


@dataclass(frozen=True)
class Destination:
    """Where a release and its report go. Either directory is None if it is not written."""

    output_directory: Path | None
    internal_directory: Path | None
    format: str
    force: bool
    recipient: str | None
    purpose: str | None

    def validate(self, job: PrivateJob, inputs: list[object]) -> Destination:
        """Raise unless both can be written. There is no report where rows stay on a cluster."""
        internal = self.internal_directory if job.table.is_local else None
        if self.internal_directory and not (internal or self.output_directory):
            raise UserError("The report reads rows, so `dry_run=True` needs the local engine.")
        for path in filter(None, (self.output_directory, internal)):
            validate_output_directory(path, self.force, inputs)
        return replace(self, internal_directory=internal)

    def write_release(
        self,
        job: PrivateJob,
        stored: StoredGenerator | StoredDatabase,
        write_rows: Callable[[Path], Certificate],
    ) -> Certificate:
        """`write_rows` writes the data files to a directory, and certifies their rows."""
        assert self.output_directory is not None
        with write_directory_atomically(self.output_directory, self.force) as draft:
            certificate = write_rows(draft)
            (draft / GENERATOR_FILE).write_text(stored.to_json(), "utf-8")
            readme = render_readme(certificate, self.format)
            certificate = _add_file(certificate, draft / README_FILE, readme)
            total, details = job.entry.get_public_total(), (self.recipient, self.purpose)
            sheet = render_signoff_sheet(certificate, total, *details)
            certificate = _add_file(certificate, draft / SIGNOFF_FILE, sheet)
            content = format_json(certificate.to_dict()).encode()
            (draft / CERTIFICATE_FILE).write_bytes(content)
            job.entry.record_release(self.output_directory, content, *details)
        return certificate

    def write_report(self, render: Callable[[], tuple[str, dict[str, Any]]]) -> Path | None:
        """Whether the report works depends on real rows, so only the report itself may tell."""
        if self.internal_directory is None:
            return None
        progress.report_progress("Validating on a holdout, and writing the report")
        with progress.silence_output():
            try:
                report = render()
            except Exception, pl.exceptions.PanicException:
                report = _FAILURE_PAGE, {"error": traceback.format_exc()}
        with write_directory_atomically(self.internal_directory, self.force, True) as draft:
            save_report(draft, *report)
        return self.internal_directory / "report.html"


def get_internal_directory(release: Path) -> Path:
    release = release if release.name not in ("", "..") else release.resolve()
    return release.parent / f"{release.name}.internal"


def certify_synthesis(job: PrivateJob, synthesis: Synthesis[Any]) -> Certificate:
    guarantee, budget = job.get_guarantee().omit_total(), job.entry.budget
    return Certificate(guarantee, budget.order, tuple(budget.by_purpose()), synthesis)


def _add_file(certificate: Certificate, path: Path, text: str) -> Certificate:
    """Write `path`, and list each file of its directory that the certificate lacks."""
    path.write_text(text, "utf-8")
    new_files = (
        file for file in sorted(path.parent.iterdir()) if file.name not in certificate.files
    )
    return replace(
        certificate, files={**certificate.files, **{f.name: hash_file(f) for f in new_files}}
    )
