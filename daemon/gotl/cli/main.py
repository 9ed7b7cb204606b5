"""The entry point: loads the one command that was asked for and turns errors into single lines."""

import io
import os
import signal
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from gotl.cli.commands import COMMANDS, GROUPS
from gotl.runtime.environment import prepare_environment
from gotl_protocol.errors import GotlError, SettingsError, UsageError

_EXTRA_OF = dict.fromkeys(
    ("cma", "gymnasium", "jax", "matplotlib", "numba", "onnx", "optax", "polars", "rosbags", "scipy"), "train"
) | {"dask": "cluster", "distributed": "cluster", "zenoh": "peers"}


def main() -> None:
    prepare_environment()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # For users' names, on a terminal that lacks their letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run()
    except SystemExit as end:
        # The command has cleaned up by now. Python would still wait for its threads, which may be compiling.
        interrupted = end.code in (128 + signal.SIGINT, 128 + signal.SIGTERM)
        if interrupted and sum(not thread.daemon for thread in threading.enumerate()) > 1:
            sys.stdout.flush()
            os._exit(int(end.code or 0))
        raise


def _run() -> None:
    words = sys.argv[1:]
    if not words or (len(words) == 1 and words[0] in GROUPS):
        words.append("--help")
    # A terminated command unwinds like an interrupted one, so it stops its children and drops partial files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(_app(words)(words, prog_name="gotl", standalone_mode=False))
    except typer.TyperException as error:
        _fail(f"{error.format_message()} See --help.", error.exit_code)
    except SettingsError as error:
        _fail(str(error), os.EX_CONFIG)
    except GotlError as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except ModuleNotFoundError as error:
        extra = _EXTRA_OF.get((error.name or "").partition(".")[0])
        if extra is None:
            raise
        _fail(f"this needs the '{extra}' extra; in a gotl checkout, run: pip install '.[{extra}]'", 1)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)


def _app(words: list[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    groups = {"": app}
    for group, summary in GROUPS.items():
        groups[group] = typer.Typer(help=summary)
        app.add_typer(groups[group], name=group)
    for name, (target, summary) in COMMANDS.items():
        path = name.split()
        group, _, leaf = name.rpartition(" ")
        function = _load(target) if words[: len(path)] == path else lambda: None
        groups[group].command(leaf, short_help=summary)(function)
    return app


def _load(target: str) -> Callable[..., None]:
    module, _, name = target.partition(":")
    function: Callable[..., None] = getattr(import_module(module), name)
    return function


def _print_version(wanted: bool) -> None:
    if wanted:
        print("gotl", import_module("importlib.metadata").version("gotl"))
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Goal-oriented transport for control loops on congested wireless links."""


def _fail(message: str, code: int) -> NoReturn:
    print("gotl:", " ".join(message.splitlines()), file=sys.stderr)
    sys.exit(code)
