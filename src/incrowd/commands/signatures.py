"""The parameters of the public functions, read from their source.

Importing a command loads NumPy and Polars, which `incrowd --help` must not wait for.
"""

import ast
import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from incrowd.commands.options import SHARED_DESCRIPTIONS

_MARKERS = ("Argument", "RequiredFlag", "Required", "PythonOnly")


@dataclass(frozen=True)
class Parameter:
    name: str
    type_name: str  # the first member of its annotation
    marker: str | None
    has_default: bool
    default: Any
    description: str


@dataclass(frozen=True)
class Signature:
    description: str
    parameters: tuple[Parameter, ...]


@cache
def read_signature(command: str) -> Signature:
    """The function's own parameters, then those of the `TypedDict` that it unpacks."""
    function = _parse_module(command)[command]
    arguments = function.args
    positional = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    pairs = zip(
        arguments.args + arguments.kwonlyargs, positional + arguments.kw_defaults, strict=True
    )
    parameters = [_make_parameter(function, a.arg, a.annotation, default) for a, default in pairs]
    if arguments.kwarg:
        parameters += _read_fields(command, arguments.kwarg.annotation.slice.id)
    return Signature(_split_docstring(function)[0], tuple(parameters))


def command[F: Callable[..., Any]](function: F) -> F:
    """Make `help(function)` document every parameter, the shared ones included."""
    signature = read_signature(function.__name__)
    entries = (
        textwrap.fill(f"    {p.name}: {p.description}", 92, subsequent_indent=" " * 8)
        for p in signature.parameters
    )
    function.__doc__ = "\n".join([signature.description, "", "Args:", *entries])
    return function


@cache
def _parse_module(name: str) -> dict[str, Any]:
    module = ast.parse(files(__package__).joinpath(f"{name}.py").read_text("utf-8"))
    return {
        node.name: node for node in module.body if hasattr(node, "body") and hasattr(node, "name")
    }


def _read_fields(command: str, class_name: str) -> Iterator[Parameter]:
    if node := (_parse_module("options") | _parse_module(command)).get(class_name):
        for field in node.body[1:]:
            yield _make_parameter(node, field.target.id, field.annotation, ast.Constant(None))
        yield from _read_fields(command, node.bases[0].id)


def _make_parameter(owner: Any, name: str, annotation: Any, default: Any) -> Parameter:
    words = re.findall(r"\w+", ast.unparse(annotation))
    marker = words.pop(0) if words[0] in _MARKERS else None
    description = (SHARED_DESCRIPTIONS | _split_docstring(owner)[1])[name]
    value = default and ast.literal_eval(default)
    return Parameter(name, words[0], marker, default is not None, value, description)


@cache
def _split_docstring(node: Any) -> tuple[str, dict[str, str]]:
    description, _, arguments = (ast.get_docstring(node) or "").partition("\n\nArgs:")
    entries = re.findall(r"\n {4}(\w+): (.*(?:\n {8}.*)*)", arguments)
    return description, {name: " ".join(text.split()) for name, text in entries}
