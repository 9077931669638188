"""The `tuner` entry point. It registers the commands, and turns our errors into one line and an exit status."""

import os
import pkgutil
import sys
from collections import Counter
from importlib import import_module
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import dispatch.formats  # noqa: F401 (it registers the weight formats in its folders, so that --op knows them)
from tuning_tables import GemmDispatchError, InputError

from . import commands
from .output import note

_BAD_INPUT_STATUSES = (400, 401, 403, 404, 409, 413, 422)
"""The HTTP statuses that mean bad input."""

app = typer.Typer(
    name="tuner",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gemm-dispatch {version('gemm-dispatch')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Tune GEMMs for your GPU, and look after the tables that dispatch reads.

    \b
    Examples:
      tuner sweep --model llama-8b-fp8
      tuner lookup 16 4096 4096 --op fp8_row --device h100
    """


class _Command(TyperCommand):
    """A command that refuses a repeated single-valued option, where the parser would silently keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter(given).items():
            if times > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise InputError(f"{option.opts[0]} takes one value, but is given {times} times")
        return super().parse_args(ctx, args)


for _module in pkgutil.iter_modules(commands.__path__):
    app.command(_module.name.rstrip("_"), cls=_Command)(import_module(f"{commands.__name__}.{_module.name}").command)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input exits with 2, and any other failure of ours with 1."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the search's matrices are small, and the cores are compiling
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # standard output is for the report
    sys.setswitchinterval(0.0005)  # or the GPU idles while a thread with its answer waits for its turn
    try:
        app(arguments, prog_name="tuner")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 2)
    except GemmDispatchError as error:
        _fail(
            str(error), 2 if isinstance(error, InputError) or getattr(error, "status", 0) in _BAD_INPUT_STATUSES else 1
        )


def _fail(message: str, status: int) -> None:
    note(f"error: {message}")
    sys.exit(status)
