"""Text that is safe to print on any terminal."""

import codecs
import re
import sys

_TRANSLITERATIONS = {"ε": "epsilon", "δ": "delta", "ρ": "rho", "σ": "sigma", "≠": "!=", "…": "..."}
ERROR_HANDLER = "incrowd.transliterate"


def _transliterate(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    character = error.object[error.start]
    return _TRANSLITERATIONS.get(character) or ascii(character)[1:-1], error.start + 1


codecs.register_error(ERROR_HANDLER, _transliterate)


def escape_controls(text: str, allowed: str = "") -> str:
    """A control character in a user's text must not act on the terminal."""
    return "".join(c if c.isprintable() or c in allowed else repr(c)[1:-1] for c in text)


def hide_passwords(text: str) -> str:
    """A message may quote an argument that is a URL or a connection string."""
    text = re.sub(r"(\w:/+[^\s:/]*:)(?!\d+(?:/[^\s@]*)?(?:\s|$)).*@", r"\1***@", text)
    return re.sub(r"(?i)(password ?= ?)(?:'[^']*'|[^\s&]+)", r"\1***", text)


def make_printable(text: str) -> str:
    """Lines of text that standard output can encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return escape_controls(text, "\n").encode(encoding, ERROR_HANDLER).decode(encoding)


def spell_flags(text: str) -> str:
    """Messages name parameters as Python does. `rows=5` becomes --rows 5, and `rows=` --rows."""

    def spell(match: re.Match[str]) -> str:
        flag, value = match[1].replace("_", "-"), re.sub(r"^'(\w+)'$", r"\1", match[2])
        suffix = "" if value in ("", "True", "False") else f" {value}"
        return f"--{'no-' * (value == 'False')}{flag}{suffix}"

    return re.sub(r"`([a-z_]+)=([^`]*)`", spell, text)
