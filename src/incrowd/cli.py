"""The `incrowd` command, derived from the signatures and docstrings of the public functions."""

import argparse
import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import incrowd
from incrowd.commands.signatures import Parameter, read_signature
from incrowd.signals import interrupt_on_termination
from incrowd.terminal import ERROR_HANDLER, hide_passwords, spell_flags

_MULTIPLE_PATHS = ("data", "real")  # related tables, or a glob that the shell has expanded
_TYPES = {"int": int, "float": float}
_METAVARS = {"int": "N", "float": "NUMBER", "Columns": "COLS", "OutputPath": "PATH", "Data": "FILE"}


class _StoreOnce(argparse.Action):
    """Only an option's last value would count: `--drop a --drop b` would release `a`."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        if hasattr(namespace, self.dest):
            parser.error(f"Give {flag} once, with commas between several values.")
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(hide_passwords(message))


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=ERROR_HANDLER)
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # or idle threads spin against ours
    atexit.register(gc.freeze)  # spares the interpreter's last collection
    try:
        with interrupt_on_termination():
            print(run_command(sys.argv[1:]), flush=True)
    except incrowd.UserError as error:
        print(f"incrowd: {spell_flags(str(error))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        sys.stdout = None  # or the interpreter's last flush would raise again
        sys.exit(141)


def run_command(arguments: Sequence[str]) -> str:
    """Call the function that `arguments` name, and return the text to print."""
    keywords = vars(build_parser(arguments[:1]).parse_args(arguments or ["--help"]))
    name, is_json = keywords.pop("command"), keywords.pop("json", False)
    for parameter in _MULTIPLE_PATHS:
        if len(keywords.get(parameter, ())) == 1:
            [keywords[parameter]] = keywords[parameter]
    result = _import_command(name)(**keywords)
    from incrowd.blocks import render_text
    from incrowd.commands.output import format_json

    if is_json:
        return format_json(result.to_dict(), True).rstrip()
    # Tables hold users' text, and only paragraphs name parameters.
    return render_text(spell_flags(b) if isinstance(b, str) else b for b in result.blocks())


def _import_command(name: str) -> Any:
    """Imports make no garbage, and looking for some takes a sixth of their time."""
    if f"incrowd.commands.{name}" not in sys.modules:
        gc.disable()
        getattr(incrowd, name)
        gc.freeze()
        gc.enable()
    return getattr(incrowd, name)


def build_parser(requested: Sequence[str] = ()) -> argparse.ArgumentParser:
    """The parser of the `requested` commands, or of all if it names none."""
    settings: dict[str, Any] = {"allow_abbrev": False, "suggest_on_error": True}
    parser = _Parser("incrowd", description=incrowd.__doc__, **settings)
    parser.add_argument("--version", action="version", version=f"incrowd {incrowd.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in [name for name in incrowd.COMMANDS if name in requested] or incrowd.COMMANDS:
        signature = read_signature(name)
        description = spell_flags(signature.description)
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            argument_default=argparse.SUPPRESS,  # the function's own defaults apply
            **settings,
        )
        for parameter in signature.parameters:
            if parameter.marker != "PythonOnly":
                _add_parameter(command, parameter)
        command.add_argument("--json", action="store_true", help="Print JSON alone.")
    return parser


def _add_parameter(parser: argparse.ArgumentParser, parameter: Parameter) -> None:
    name, default, type_name = parameter.name, parameter.default, parameter.type_name
    text, flag = spell_flags(parameter.description).replace("%", "%%"), spell_flags(f"`{name}=`")
    if parameter.marker == "Argument":
        count = "?" if parameter.has_default else None
        if name in _MULTIPLE_PATHS:
            count = "*" if parameter.has_default else "+"
        parser.add_argument(name, metavar=name.upper(), nargs=count, help=text)
    elif type_name == "Tables":
        parser.add_argument(flag, action="append", metavar="NAME", help=text)
    elif type_name == "bool":
        action = argparse.BooleanOptionalAction if default else "store_true"
        parser.add_argument(flag, action=action, help=text)
    else:
        parser.add_argument(
            flag,
            action=_StoreOnce,
            type=_TYPES.get(type_name, str),
            metavar=_METAVARS.get(type_name),
            required=parameter.marker is not None or not parameter.has_default,
            help=text if default is None else f"{text} Default: {default}.",
        )
