"""The one-page sheet that a privacy officer signs. It holds only public and private output."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from markupsafe import Markup

from incrowd.blocks import TextTable, render_html
from incrowd.release.certificate import Certificate
from incrowd.release.guarantee import NOT_PROTECTED, Guarantee, describe_total

SIGNOFF_FILE = "signoff.html"

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Release sign-off</title>
<style>
@page {{ size: A4; margin: 14mm }}
body {{ font: 8.5pt/1.3 system-ui, sans-serif; max-width: 180mm; margin: 1em auto; padding: 0 1em }}
h1 {{ font-size: 15pt; margin: 0 }}
table {{ border-collapse: collapse; width: 100% }}
td {{ border-top: 1px solid #bbb; padding: .3em .5em .3em 0; text-align: left; vertical-align: top }}
thead {{ display: none }}
td:first-child {{ width: 10em; font-weight: bold }}
td {{ overflow-wrap: anywhere }}
footer {{ display: flex; gap: 2em; margin-top: 3.5em }}
footer span {{ flex: 1; border-top: 1px solid }}
</style>
</head>
<body>
<h1>Release sign-off</h1>
<p>Issued on {issued}. This sheet holds no exact figure from the real data.</p>
{table}
<footer><span>Approved by</span><span>Date</span><span>Signature</span></footer>
</body>
</html>
"""  # noqa: E501
_UNSTATED = "not stated"
_EPSILON_MEANING = (
    "ε limits how much the release can reveal about any one individual: smaller is more private."
)
_MAX_LINE_LENGTH = 1000  # so that a wide table still fits one page
_SYNTHETIC_CONTENT = (
    "{:,} synthetic rows, drawn from a differentially private model of the real data, and that "
    "model. No row is anyone's record. The command `incrowd verify` checks the files."
)


@dataclass(frozen=True, kw_only=True)
class SignoffSheet:
    content: str  # what the files hold
    guarantee: Guarantee
    total: Mapping[str, Any]  # the data set's in the ledger
    columns: Sequence[str]
    options: Mapping[str, Any]
    schema: Mapping[str, Any]
    files: Mapping[str, str]  # SHA-256 digests by name
    recipient: str | None
    purpose: str | None

    def render_html(self) -> str:
        guarantee = self.guarantee
        person = f", as identified by {guarantee.person}" if guarantee.person else ""
        facts: dict[str, Iterable[str]] = {
            "What is released": [self.content],
            "Recipient": [self.recipient or _UNSTATED],
            "Purpose": [self.purpose or _UNSTATED],
            "Unit": [f"each {guarantee.unit}{person}"],
            "This release": [f"ε = {guarantee.epsilon:g}, δ = {guarantee.delta:g}"],
            "What ε means": [f"{_EPSILON_MEANING} {' '.join(guarantee.explain_epsilon())}"],
            "Total so far": [describe_total(self.total)],
            "Columns kept": [_format_inline(self.columns)],
            **({"Rows used": [f"those where {guarantee.where}"]} if guarantee.where else {}),
            "Declared public": [
                "layout: the file's format and the names of the columns kept",
                f"options: {_format_inline(self.options)}",
                f"schema: {_format_inline(self.schema)}",
            ],
            "Files (SHA-256)": [f"{name}: {digest}" for name, digest in self.files.items()],
            "Not protected": NOT_PROTECTED,
        }
        rows = [
            (title, Markup("<br>").join(map(_truncate_line, lines)) or "none")
            for title, lines in facts.items()
        ]
        table = render_html([TextTable(["Item", "Statement"], rows)])
        return _PAGE.format(issued=get_issue_date(), table=table)


def render_signoff_sheet(
    certificate: Certificate, total: Mapping[str, Any], recipient: str | None, purpose: str | None
) -> str:
    """The sheet of a synthetic release."""
    content = certificate.to_dict()
    return SignoffSheet(
        content=_SYNTHETIC_CONTENT.format(content["rows"]),
        guarantee=certificate.guarantee,
        total=total,
        columns=content["columns"]["kept"],
        options={**content["public"]["options"], "columns": None},  # listed once, above
        schema=content["public"]["schema"],
        files=certificate.files,
        recipient=recipient,
        purpose=purpose,
    ).render_html()


def get_issue_date() -> date:
    return date.today()


def _truncate_line(line: str) -> str:
    if len(line) <= _MAX_LINE_LENGTH:
        return line
    return f"{line[:_MAX_LINE_LENGTH]}… (truncated)"


def _format_inline(value: Any) -> str:
    """Nested plain data on one line."""
    if isinstance(value, Mapping):
        parts = [
            f"{key} ({_format_inline(v)})"
            if isinstance(v, Mapping)
            else f"{key} {_format_inline(v)}"
            for key, v in value.items()
            if v not in (None, [], (), {})
        ]
        return "; ".join(parts) or "none"
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_inline, value)) or "none"
    return "none" if value is None else str(value)
