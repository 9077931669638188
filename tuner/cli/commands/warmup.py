"""`tuner warmup`: filling the kernel cache."""

import threading
from dataclasses import asdict
from typing import Annotated

import typer

from tuning_tables import InputError
from tuning_tables.devices import known_limits

from .. import options
from ..output import JsonFlag, note, print_json, say

_PATIENCE_SECONDS = 10
_STILL_BUILDING = "Still building. Each new kernel takes about a second of one core; --table and --op narrow the set."


def command(
    device: Annotated[str | None, typer.Option(help="A device, which need not be here. By default the GPU.")] = None,
    table: Annotated[list[str] | None, typer.Option(help="Only the rows of these tables, by name.")] = None,
    op: options.Ops = None,
    fp16_out: Annotated[bool, typer.Option("--fp16-out", help="Build the FP8 kernels for fp16 output.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Fill the kernel cache for a device's tables. No GPU is needed, and the cache may then be read-only.

    \b
    Examples:
      tuner warmup
      DISPATCH_CACHE_DIR=/opt/kernels tuner warmup --device h100 --table llama_8b_fp8 --op fp8_row
    """
    import dispatch
    from dispatch.cuda.cache import kernel_folder
    from dispatch.cuda.driver import present_gpus

    if device is None and not present_gpus():
        raise InputError("there is no GPU here, so name one with --device, such as --device h100")
    reassurance = threading.Timer(_PATIENCE_SECONDS, note, [_STILL_BUILDING])
    reassurance.start()
    try:
        warmed = dispatch.warmup(
            device=device, tables=options.words(table, "--table"), ops=options.parse_ops(op), fp16_out=fp16_out
        )
    finally:
        reassurance.cancel()
    if not warmed.kernels and device and warmed.device not in [gpu.slug for gpu in present_gpus()]:
        known_limits(device)
    if as_json:
        print_json(asdict(warmed) | {"cache": str(kernel_folder())})
    elif warmed.kernels:
        say(f"{warmed.kernels} kernels for {warmed.device}, {warmed.compiled} of them new, in {warmed.seconds:.1f} s.")
        say(f"The cache is {kernel_folder()}")
    else:
        say(f"No row for {warmed.device} needs a kernel. `tuner sweep` makes a table for it.")
    raise typer.Exit(1 if warmed.failures else 0)
