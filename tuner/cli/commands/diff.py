"""`tuner diff`: what a change of one table does to each engine, and to the table's rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import typer

from tuning_tables import Entry, Index, InputError, WeightKey, load_catalog
from tuning_tables.buckets import Bucket
from tuning_tables.diff import NOISE, compare
from tuning_tables.keys import dims_of
from tuning_tables.review import Side, caller_name, count_phrases, counts, review

from .. import options
from ..output import JsonFlag, op_text, print_grid, print_json, say


def command(
    old: Annotated[str, typer.Argument(help="A table's name or file. With --server, the name of a table there.")],
    new: Annotated[str | None, typer.Argument(help="The table to put in its place.")] = None,
    device: options.Device = None,
    server: Annotated[
        str | None, typer.Option(envvar="TUNER_SERVER", help="With one name: compare this server's canary with stable.")
    ] = None,
    noise: Annotated[float, typer.Option(help="The relative change in speed-up that counts as noise.")] = NOISE,
    rows: Annotated[bool, typer.Option("--rows", help="List the stored rows that differ, too.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="List the noise too.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Say what each engine will run if one table replaces another, given all other tables. Regressions come first.

    \b
    Examples:
      tuner diff before/h100-sxm/mine.json after/h100-sxm/mine.json --json
      tuner diff llama_8b_fp8 --device h100 --server http://127.0.0.1:8642
      tuner diff tuning_tables/shipped/h100-sxm/llama_8b_fp8.json tuning_tables/shipped/h200/llama_8b_fp8.json
    """
    if not 0 <= noise <= 1:
        raise InputError("--noise must be a share from 0 to 1, such as 0.03")
    cells = []
    if new is not None:
        before, after = (options.open_table(name, device) for name in (old, new))
        changes, kinds, header = compare(before.table, after.table, noise)
        found: dict[str, Any] = {"engines": _engines(before, after, noise), "header": header, "counts": kinds}
        found["changes"] = [change.to_json() for change in changes]
        listed = (each for each in changes if (rows or not found["engines"]) and (everything or each.kind != "noise"))
        cells = [[op_text(c.key), *c.key.shape, c.bucket, c.kind, c.ratio, *c.configs()] for c in listed]
    elif server is None or rows or noise != NOISE:
        raise InputError("name two tables; or one and --server, which goes with neither --rows nor --noise")
    else:
        client = options.connect(server, "canary")
        found = client.diff(options.device_on_server(client, old, device), old)
    if as_json:
        return print_json(found)
    for caller, effects in found["engines"].items():
        _print_effects(caller, effects, everything)
    if cells:
        print_grid(("op", "N", "K", "M", "change", "ratio", "old", "new"), cells)
    stored = ", ".join(f"{count} {kind}" for kind, count in found["counts"].items())
    say(f"Stored rows, against their baselines: {stored}" if stored else "The tables have the same rows.")
    for change in found["header"]:
        say(f"The table's {change}.")
    return None


def _engines(old: Entry, new: Entry, noise: float) -> dict[str, Any]:
    """Review two versions of a table among all tables of other names. Tables of two devices serve no common host."""
    if (device := new.table.device) != old.table.device:
        return {}
    entries = load_catalog(fetch=options.fetch_tables).entries
    compared = {(device, old.table.name), (device, new.table.name)}
    others = [entry for entry in entries if (entry.table.device, entry.table.name) not in compared]
    place = next((each for each in entries if each.location in (old.location, new.location)), None)
    place = place or replace(old, position=-1, named=False)  # a file from elsewhere comes first
    before, after = (
        Side(Index([replace(place, table=each.table), *others], device, allow_replayed=True), [each.table])
        for each in (old, new)
    )
    return {
        caller: {"counts": counts(effects), "changes": [effect.to_json() for effect in effects]}
        for caller, effects in review(before, after, noise).items()
    }


def _print_effects(caller: str, effects: Mapping[str, Any], everything: bool) -> None:
    tally = "; ".join(phrase for _, phrase in count_phrases(effects["counts"]))
    say(f"{caller_name(caller)}: {tally or 'no change'}.")
    cells = [
        [
            op_text(WeightKey(each["op"], each["n"], each["k"], each["batch_invariant"], dims_of(each))),
            *(each["n"], each["k"], Bucket(each["m_min"], each["m"]), each["kind"], each["ratio"]),
            *(_runs(each["old"]), _runs(each["new"]), each["why"]),
        ]
        for each in effects["changes"]
        if everything or each["kind"] != "noise"
    ]
    if cells:
        print_grid(("op", "N", "K", "M", "change", "speed", "before", "after", "why"), cells)
        say()


def _runs(side: Mapping[str, Any]) -> str:
    gain = f"{side['gain']:.2f}x, " if side["table"] and side["gain"] else ""
    return f"{gain}{side['runs']}" + (f", from {side['table']}" if side["table"] else "")
