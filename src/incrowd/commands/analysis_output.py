"""The output directory of a private analysis: its table, its page and its sign-off sheet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from incrowd.commands.output import save_report, write_directory_atomically
from incrowd.commands.runner import PrivateJob
from incrowd.io.write import write_table
from incrowd.release.certificate import hash_file, redact_schema
from incrowd.release.signoff import SIGNOFF_FILE, SignoffSheet


@dataclass(frozen=True, kw_only=True)
class AnalysisOutput:
    description: str  # of the figures, for the sign-off sheet
    columns: Sequence[str]  # that the figures are computed from
    options: Mapping[str, Any]
    table_file: str
    table: pl.DataFrame
    page: str
    report: Mapping[str, Any]

    def write(
        self, job: PrivateJob, path: Path, force: bool, recipient: str | None, purpose: str | None
    ) -> None:
        """Write the directory atomically, and record it in the ledger."""
        unused = {*job.table.columns, *job.schema.columns} - {*self.columns}
        with write_directory_atomically(path, force) as draft:
            write_table(self.table, draft / self.table_file)
            save_report(draft, self.page, self.report)
            sheet = SignoffSheet(
                content=f"{self.description} The figures include privacy noise; there are no rows "
                "about individuals, real or synthetic.",
                guarantee=job.get_guarantee(),
                total=job.entry.get_public_total(),
                columns=self.columns,
                options=self.options,
                schema=redact_schema(dict(job.schema.document), unused),
                files={file.name: hash_file(file) for file in sorted(draft.iterdir())},
                recipient=recipient,
                purpose=purpose,
            ).render_html()
            (draft / SIGNOFF_FILE).write_text(sheet, "utf-8")
            job.entry.record_release(path, sheet.encode(), recipient, purpose)
