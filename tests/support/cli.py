"""Runs the command in the test's process."""

import shlex

from incrowd import cli


def run_command(line):
    """The printed text. `line` is a string, or a list of arguments."""
    return cli.run_command(shlex.split(line, comments=True) if isinstance(line, str) else line)
