"""The segments and bounds of a summary, as the `design` of its JSON."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from incrowd.aggregation.refresh import PeriodSpan, SummaryDesign
from incrowd.errors import UserError
from incrowd.release.serialization import deserialize_value, serialize_value

FORMAT_VERSION = 1


def serialize_design(design: SummaryDesign) -> dict[str, Any]:
    parts: dict[str, Mapping[str, object]] = {
        "source_formats": design.source_formats,
        "formats": design.formats,
        "encodings": design.encodings,
        "periods": design.periods,
        "bounds": design.bounds,
    }
    content = {
        key: {name: serialize_value(value) for name, value in part.items()}
        for key, part in parts.items()
    }
    return {"format_version": FORMAT_VERSION, **content, "sha256": _compute_digest(content)}


def load_design(source: str | Path | Mapping[str, Any]) -> SummaryDesign:
    """From the JSON of a summary, a file of it, or the summary's output directory."""
    try:
        if not isinstance(source, Mapping):
            path = Path(source, "report.json") if Path(source).is_dir() else Path(source)
            source = json.loads(path.read_bytes())
        return _deserialize_design(source["design"])
    except OSError as error:
        raise UserError(f"`refresh=` cannot read {error.filename}: {error.strerror}.") from None
    except ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError:
        raise UserError(
            "`refresh=` takes an earlier result of `summarize`: its output directory or its JSON. "
            f"This one has no unedited design of format_version {FORMAT_VERSION}."
        ) from None


def _deserialize_design(stored: Mapping[str, Any]) -> SummaryDesign:
    def read_part(key: str) -> dict[str, Any]:
        return {name: deserialize_value(value) for name, value in stored[key].items()}

    content = {k: v for k, v in stored.items() if k not in ("format_version", "sha256")}
    if (stored["format_version"], stored["sha256"]) != (FORMAT_VERSION, _compute_digest(content)):
        raise ValueError("the design was edited, or has another format_version")
    return SummaryDesign(
        read_part("source_formats"),
        read_part("formats"),
        read_part("encodings"),
        {name: PeriodSpan(*span) for name, span in read_part("periods").items()},
        read_part("bounds"),
    )


def _compute_digest(content: Mapping[str, Any]) -> str:
    """It detects damage, and is the same for 1 and 1.0, which JSON tools interchange."""
    normalized = json.loads(json.dumps(content), parse_int=float)
    return hashlib.sha256(json.dumps(normalized, sort_keys=True).encode()).hexdigest()
