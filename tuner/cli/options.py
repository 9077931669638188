"""The options that several commands share, and their parsing."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuning_tables import Entry, InputError, Op, device_slug, find_tables, parse_op
from tuning_tables.devices import DEFAULT_DEVICE
from tuning_tables.keys import Dims, WeightKey, canonical_dims, parse_dims
from tuning_tables.layering import Served
from tuning_tables.models.serving import parse_engine
from tuning_tables.ops import MAX_DIMENSION, dims_fault

from .output import note

if TYPE_CHECKING:
    from tuning_tables.remote import Client


def _engine(name: str | None) -> str | None:
    return None if name is None else parse_engine(name)


def engine_option(text: str) -> Any:
    """Return the option --engine, with this help text."""
    return typer.Option(callback=_engine, metavar="vllm|sglang", help=text)


Model = Annotated[
    str | None, typer.Option(help="A preset such as llama-8b-fp8, a config.json, a model folder or a Hugging Face id.")
]
Tp = Annotated[int | None, typer.Option(help="Tensor-parallel ranks. The shapes are those of one rank.")]
Ep = Annotated[int | None, typer.Option(help="Expert-parallel ranks, each of which holds some of the experts.")]
RedundantExperts = Annotated[
    int, typer.Option(show_default=False, help="Copies of experts that the engine's load balancer adds to each layer.")
]
Engine = Annotated[str | None, engine_option("The ops that this serving engine calls.")]
Quantization = Annotated[
    str | None, typer.Option(metavar="fp8", help="As the engines' flag: quantise a 16-bit checkpoint as it loads.")
]
Unfused = Annotated[bool, typer.Option("--unfused", help="Keep q, k, v, gate and up apart, as transformers does.")]
Ops = Annotated[list[str] | None, typer.Option("--op", help="Ops, such as fp8_row or bf16. Repeat it or use commas.")]
Ms = Annotated[list[str] | None, typer.Option("--m", help="Values of M, such as 1,16,128, in place of the workload's.")]
Weights = Annotated[list[str] | None, typer.Option("--weight", help="A weight as NxK. Needs --op. May be repeated.")]
DimsText = Annotated[
    str | None,
    typer.Option(
        "--dims",
        help="Such as experts=8,top_k=2, with global_experts for EP; or loras=8,lora_rank=16.",
    ),
]
LoraRank = Annotated[int | None, typer.Option(help="With LoRA adapters: their rank, as --max-lora-rank in an engine.")]
Loras = Annotated[int | None, typer.Option(help="With LoRA adapters: how many are in use, as vLLM's --max-loras.")]
LoraFolders = Annotated[
    list[Path] | None, typer.Option("--lora", help="A PEFT adapter's folder, in place of those two. May be repeated.")
]
ShapesFile = Annotated[
    list[Path] | None,
    typer.Option(
        "--shapes", help="A shape list, a log or a folder of them; see `tuner shapes --help`. May be repeated."
    ),
]
ListFormat = Annotated[str | None, typer.Option("--format", help="The shape lists' format, where the guess is wrong.")]
Device = Annotated[str | None, typer.Option(help="A device, such as h100, h200 or l40s.")]
TableName = Annotated[str, typer.Argument(metavar="NAME_OR_FILE", help="A table's name, or its file.")]
Server = Annotated[
    str,
    typer.Option("--server", "--url", envvar="TUNER_SERVER", help="The server's URL, such as http://127.0.0.1:8642."),
]
Force = Annotated[
    bool, typer.Option("--force", help="Go ahead even if an engine gets slower, or a waiting canary is displaced.")
]
Budget = Annotated[str | None, typer.Option(help="A limit on the time, such as 90s or 5m.")]
Channel = Annotated[str | None, typer.Option(help="stable or canary.")]

_MAX_VALUES = 1000


def words(texts: Sequence[str] | None, option: str) -> list[str]:
    """Return the distinct values of a repeatable option, split at commas, semicolons and spaces."""
    found = list(dict.fromkeys(word for text in texts or () for word in re.split(r"[,;\s]+", text) if word))
    if (texts and not found) or len(found) > _MAX_VALUES:
        raise InputError(f"{option} takes 1 to {_MAX_VALUES} values")
    return found


def parse_ops(texts: Sequence[str] | None) -> list[Op]:
    return list(dict.fromkeys(parse_op(word) for word in words(texts, "--op")))


def parse_ms(texts: Sequence[str] | None, option: str = "--m") -> list[int]:
    return [dimension(word, f"each value of {option}") for word in words(texts, option)]


def dims_for(op: Op, text: str | None) -> Dims:
    """Parse --dims, and raise InputError unless they are the dimensions that the op takes."""
    dims = parse_dims(text or "")
    if unknown := WeightKey(op, 1, 1, dims=dims).unknown_dims:
        raise InputError(f"--dims takes whole numbers for all but engine, and only known names; check {unknown[0]:.40}")
    if engine := dict(dims).get("engine"):
        dims = canonical_dims(dict(dims) | {"engine": parse_engine(engine)})
    if fault := dims_fault(op, dims):
        advice = f"give such as --dims {op.family.example_dims}" if op.family.example_dims else "leave --dims out"
        raise InputError(f"{fault}; {advice}")
    return dims


def dimension(text: str | int, what: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", str(text)) or not 1 <= int(text) <= MAX_DIMENSION:
        raise InputError(f"{what} must be a whole number from 1 to {MAX_DIMENSION}, not {str(text)[:40]!r}")
    return int(text)


def on_channel(url: str, channel: str | None) -> str:
    """Return a server's URL with this channel in place of its own. With no channel, return it as it is."""
    return url if channel is None else f"{url}{'&' if '?' in url else '?'}channel={channel.strip().lower()}"


def connect(url: str, channel: str | None = None) -> "Client":
    from tuning_tables.remote import Client

    return Client(on_channel(url, channel), os.environ.get("TUNER_TOKEN") or os.environ.get("DISPATCH_TOKEN"))


def fetch_tables(url: str) -> list[Served]:
    return connect(url).tables()


def device_on_server(client: "Client", name: str, device: str | None) -> str:
    """Return the named device, or else the only one for which the client's channel has a table of this name."""
    if device is not None:
        return device
    devices = sorted({each.device for each in client.revisions() if each.name == name})
    if len(devices) != 1:
        raise InputError(f"choose --device from {', '.join(devices)}" if devices else f"the server has no table {name}")
    return devices[0]


def default_device(device: str | None) -> str:
    """Return the slug of the named device, or else of this machine's GPU, or else of the H100."""
    from dispatch.cuda.driver import present_gpus

    if device is not None:
        return device_slug(device)
    return next((gpu.slug for gpu in present_gpus()), DEFAULT_DEVICE)


def open_tables(name_or_file: str, device: str | None) -> list[Entry]:
    """Return every table of that name for one device, in search order. With no `device`, prefer the default one."""
    found = find_tables(name_or_file, device, fetch_tables)
    devices = [entry.table.device for entry in found]
    liked = (default_device(device), DEFAULT_DEVICE) if len(set(devices)) > 1 else ()
    chosen = next((slug for slug in liked if slug in devices), devices[0])
    return [entry for entry in found if entry.table.device == chosen]


def open_table(name_or_file: str, device: str | None) -> Entry:
    """Return the first table of that name in search order.

    Print a note of any others, which serve the rows it lacks.
    """
    first, *others = open_tables(name_or_file, device)
    if others:
        rest = " and ".join(entry.location for entry in others)
        note(f"Using {first.location}. The same name is also in {rest}; give a file to choose that.")
    return first
