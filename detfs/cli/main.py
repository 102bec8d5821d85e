"""The `detfs` command. Subcommands defer slow imports to `run`, so that --help is fast."""

import argparse
import io
import logging
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from detfs.errors import DetfsError
from detfs.files import is_stdout
from detfs.redaction import RedactingFormatter, redact_passwords
from detfs.version import get_version

log = logging.getLogger(__name__)

COMMANDS = (
    *("demo", "ui", "learn", "adapt", "predict", "eval", "curve", "suggest", "label", "search"),
    *("calibrate", "classes", "info", "serve", "distill", "export", "classify", "retrieve"),
    *("train", "inspect", "convert"),
)


class _StoreOnceAction(argparse.Action):
    """Like "store", which would discard all values of a repeated option but the last."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        if parser.stored_values.setdefault(self.dest, values) != values:
            raise argparse.ArgumentError(self, "repeated with different values; pass it once")
        setattr(namespace, self.dest, values)


class _AppendUniqueKeyAction(argparse.Action):
    """Like "append", but rejects two (key, value) pairs that a dict could not both hold."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        if isinstance(values, tuple):
            key = self.dest, values[0]
            if parser.stored_values.setdefault(key, values) != values:
                raise argparse.ArgumentError(self, f"{values[0]!r} has two values; pass one")
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or ()), values])


class _Parser(argparse.ArgumentParser):
    """Rejects conflicting repeats of an option, and redacts passwords. Subparsers inherit both."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.stored_values: dict[object, object] = {}
        for action_name in (None, "store"):
            self.register("action", action_name, _StoreOnceAction)
        self.register("action", "append", _AppendUniqueKeyAction)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.stored_values.clear()
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        super().error(redact_passwords(message))


class _FlagFormatter(RedactingFormatter):
    def __init__(self, flags: Mapping[str, str]) -> None:
        super().__init__()
        self._flags = flags

    def format(self, record: logging.LogRecord) -> str:
        return _replace_parameters(super().format(record), self._flags)


def _collect_flags(parser: argparse.ArgumentParser) -> dict[str, str]:
    """Map Python parameters to flags: `fail_on` to --fail-on, and `force=True` to --force."""
    flags = {}
    for action in parser._actions:
        if action.option_strings:
            flags[action.dest] = action.option_strings[0]
            if isinstance(action.const, bool):
                flags[f"{action.dest}={action.const}"] = action.option_strings[0]
    if "data_format" in flags:  # `read_dataset` calls it `format`.
        flags["format"] = flags["data_format"]
    return flags


def _replace_parameters(message: str, flags: Mapping[str, str]) -> str:
    """Library messages name Python parameters in backticks. Replace those that have a flag."""
    return re.sub(r"`([\w=]+)`", lambda match: flags.get(match[1], match[0]), message)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="detfs", description="Learn to detect objects from a few boxes.")
    parser.add_argument("--version", action="version", version=f"detfs {get_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"detfs.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run, flags=_collect_flags(command))
    return parser


def run_with_error_handling(
    function: Callable[[], int], flags: Mapping[str, str] | None = None
) -> int:
    """Run `function` with its errors and log on stderr, and return the exit status.

    `flags` maps each Python parameter that a message may name to its command-line flag.
    """
    flags = flags or {}
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a class name's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("detfs")
    handler = logging.StreamHandler()
    handler.setFormatter(_FlagFormatter(flags))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        return function()
    except BrokenPipeError:  # The reader of stdout, such as `head`, has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (DetfsError, OSError) as error:
        print(_replace_parameters(redact_passwords(f"detfs: {error}"), flags), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("detfs: interrupted", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    return run_with_error_handling(lambda: _run_command(arguments), arguments.flags)


def _run_command(arguments: argparse.Namespace) -> int:
    """If an output is stdout, redirect the command's other text to stderr."""
    _warn_of_replaced_overrides(getattr(arguments, "overrides", ()))
    paths = [value for value in vars(arguments).values() if isinstance(value, Path)]
    with redirect_stdout(sys.stderr) if any(map(is_stdout, paths)) else nullcontext():
        return int(arguments.run(arguments))


def _warn_of_replaced_overrides(overrides: Sequence[str]) -> None:
    """As in Hydra, the last override of a key applies."""
    last_overrides = {override.partition("=")[0]: override for override in overrides}
    for override in overrides:
        if (last_override := last_overrides[override.partition("=")[0]]) != override:
            log.warning("--set %s replaces --set %s.", last_override, override)
