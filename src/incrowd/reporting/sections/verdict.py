"""The verdict that opens a report."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from incrowd.blocks import TextTable
from incrowd.reporting import document
from incrowd.reporting.document import Finding, Grade, Section, find_worst_grade
from incrowd.reporting.inputs import ReportInput

_PRIVACY_TOPICS = ("Guarantee", "Privacy risk", "Identifiers")
_GUARANTEED: Mapping[Grade, str] = {
    "good": "This table is safe to share: it has a proved guarantee, and no attack succeeded.",
    "unknown": "This table is safe to share: it has a proved guarantee, which holds although the "
    "attacks were inconclusive.",
}
_REMEDY = "Noise falls with fewer columns, public facts in a schema, more people or a larger ε."
_PRIVACY: Mapping[Grade, str] = {
    "good": "No attack on this table succeeded, though that is no guarantee.",
    "unknown": "This table's risk could not be fully measured.",
    "fair": "Share this table only with care: see {}.",
    "poor": "Do not share this table as it is: see {}.",
}
_UTILITY: Mapping[Grade, str] = {
    "good": "Its figures follow the real ones closely.",
    "unknown": "Its figures follow the real ones closely, though {} could not be judged.",
    "fair": "It is useful, but read {} before relying on it.",
    "poor": "It departs far from the real data in {}.",
}


def build_verdict_section(sections: Sequence[Section], inputs: ReportInput) -> Section:
    findings = [finding for section in sections for finding in section.findings]
    is_private = any(finding.topic == "Guarantee" for finding in findings)
    privacy, warning = _summarize([f for f in findings if f.topic in _PRIVACY_TOPICS], _PRIVACY)
    usefulness, advice = _summarize(
        [f for f in findings if f.topic not in _PRIVACY_TOPICS], _UTILITY
    )
    if is_private and privacy in _GUARANTEED:  # a proof does not depend on the attacks' power
        privacy, warning = "good", _GUARANTEED[privacy]
    summary, overall = f"{warning} {advice}", find_worst_grade(privacy, usefulness)
    remedy = f" {_REMEDY}" if is_private and usefulness in ("fair", "poor") else ""
    rows = [(f.topic, document.render_badge(f.grade), f.text) for f in findings]
    scope = _describe_scope(inputs)
    html = document.join_blocks(
        document.render_callout(warning, privacy),
        document.render_callout(advice + remedy, usefulness),
        TextTable(["Check", "Result", "Why"], rows),
        document.render_note(scope),
    )
    verdict = {"grade": overall, "privacy": privacy, "usefulness": usefulness, "summary": summary}
    data = {
        "verdict": verdict | {"findings": list(map(asdict, findings)), "scope": scope},
        "rows_compared": {"real": inputs.real.height, "protected": inputs.protected.height},
    }
    return Section("Verdict", html, data)


def _summarize(findings: Sequence[Finding], sentences: Mapping[Grade, str]) -> tuple[Grade, str]:
    worst = find_worst_grade("good", *(finding.grade for finding in findings))
    *others, last = [f"“{f.topic}”" for f in findings if f.grade == worst] or [""]
    return worst, sentences[worst].format(f"{', '.join(others)} and {last}" if others else last)


def _describe_scope(inputs: ReportInput) -> str:
    sample = "a sample of " * (inputs.weights[0] > 1)
    sentences = [
        f"Compares {sample}{inputs.real.height:,} real rows with {inputs.protected.height:,} "
        f"{inputs.label.lower()} ones.",
        "Each grade follows fixed thresholds, which its section states.",
        split if isinstance(split := inputs.wait_for_split(), str) else split.origin,
        "" if inputs.config.targets else "Name a `target=` to see how well it is predicted.",
    ]
    return " ".join(filter(None, sentences))
