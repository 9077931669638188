"""`tuner misses`: ranking the calls that no row covered."""

import os
from typing import Annotated

import typer

from tuning_tables import InputError, device_slug
from tuning_tables.catalog import is_url
from tuning_tables.miss_file import read_misses
from tuning_tables.misses import ranked

from .. import options
from ..output import JsonFlag, note, op_text, print_grid, print_json, say

_BEYOND_TOP = 900
"""How many misses to fetch from a server beyond --top, since they may add up with another source's."""


def command(
    sources: Annotated[
        list[str] | None, typer.Argument(metavar="FILE_OR_URL", help="By default DISPATCH_MISS_FILE.")
    ] = None,
    device: options.Device = None,
    engine: Annotated[str | None, options.engine_option("Only this serving engine's misses.")] = None,
    top: Annotated[int, typer.Option(min=1, help="How many to list.")] = 50,
    as_json: JsonFlag = False,
) -> None:
    """Rank misses by the GPU time that their calls take at the roofline.

    In vLLM and SGLang each replay of a CUDA graph counts. The calls made during its capture are listed apart.

    \b
    Examples:
      tuner misses misses.jsonl
      tuner misses http://127.0.0.1:8642 --device h100 --engine vllm --json
    """
    from tuning_tables.remote import Address

    if not (sources := sources or list(filter(None, [os.environ.get("DISPATCH_MISS_FILE")]))):
        raise InputError("name a miss file or a server, or set DISPATCH_MISS_FILE")
    found = []
    for source in sources:
        misses, torn = (
            (options.connect(source).misses(device, top + _BEYOND_TOP), 0) if is_url(source) else read_misses(source)
        )
        of_device = (miss for miss in misses if device is None or miss.device == device_slug(device))
        found += [miss for miss in of_device if engine in (None, miss.caller)]
        if torn:
            note(f"{source}: {torn} unfinished lines were passed over")
    eager, captured = (ranked(miss for miss in found if miss.captured == kind) for kind in (False, True))
    if eager[top:] or captured[top:]:
        note(f"Only the costliest {top} are listed; raise --top to see more.")
    eager, captured = eager[:top], captured[:top]
    server = next((Address.parse(source).base for source in sources if is_url(source)), None)
    if as_json:
        print_json(
            [miss.to_json() | {"cost_us": miss.cost_us, "cure": miss.cure_on(server)} for miss in eager + captured]
        )
        return
    for title, group in (
        ("Calls that ran, with the replays of the engines' CUDA graphs", eager),
        ("Met during graph capture", captured),
    ):
        if group:
            say(title)
            cells = (
                (
                    each.device,
                    each.caller,
                    op_text(each.weight),
                    each.bucket,
                    each.n,
                    each.k,
                    each.count,
                    each.cost_us / 1e3,
                    each.cure_on(server) or each.obstacle,
                )
                for each in group
            )
            print_grid(("device", "engine", "op", "M", "N", "K", "calls", "ms", "cure, or why there is none"), cells)
    if not found:
        say("There are no misses.")
