"""The LoRA adapters that a command's options name, by count and rank or by PEFT folders."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tuning_tables import InputError
from tuning_tables.families import Adapters
from tuning_tables.families.lora import MAX_RANK
from tuning_tables.files import expanded

CONFIG = "adapter_config.json"
_SGLANG_POOL = 8
"""The number of adapter slots that SGLang has by default, however many adapters it loads."""


class _Adapter(NamedTuple):
    rank: int
    targets: list[str] | None
    """The modules that it adapts, or None where its config does not list them."""


def named_adapters(
    rank: int | None, loras: int | None, folders: Sequence[Path] | None, engine: str | None = None
) -> Adapters | None:
    """Return the pool of adapters that the options name. `rank` and `loras` override what the folders give.

    For SGLang, folders give its default pool, with the largest of their ranks. Otherwise they give a slot for each, and
    the least of vLLM's ranks that holds them all.
    """
    if folders:
        needed = max(_read(folder).rank for folder in folders)
        if needed > (rank or MAX_RANK):
            raise InputError(f"an adapter has rank {needed}, which is above {'--lora-rank' if rank else MAX_RANK}")
        if engine == "sglang":
            usual = Adapters(_SGLANG_POOL, needed + -needed % 8)
        else:
            usual = Adapters(len(folders), max(8, 1 << (needed - 1).bit_length()))
        rank, loras = usual.lora_rank if rank is None else rank, usual.loras if loras is None else loras
    if rank is None and loras is None:
        return None
    if rank is None or loras is None:
        raise InputError("--lora-rank and --loras go together; or give an adapter's folder with --lora")
    if fault := Adapters(loras, rank).fault:
        raise InputError(f"--{fault.replace('_', '-')}")
    return Adapters(loras, rank)


def lora_targets(folders: Sequence[Path] | None, engine: str | None) -> set[str] | None:
    """Return the modules that the engine gives LoRA slots, or None for all.

    SGLang takes them from the adapters that it starts with. vLLM gives slots to every layer.
    """
    lists = [_read(folder).targets for folder in folders or ()] if engine == "sglang" else []
    return {name for names in lists for name in names or ()} if lists and all(lists) else None


def _read(folder: Path) -> _Adapter:
    try:
        config = json.loads((expanded(folder) / CONFIG).read_bytes())
        kind, ranks = config.get("peft_type", "LORA"), [config.get("r"), *(config.get("rank_pattern") or {}).values()]
    except OSError as error:
        raise InputError(f"{folder} is not a PEFT adapter's folder: {CONFIG}: {error.strerror}") from None
    except (ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{folder / CONFIG} is not a PEFT config: {error}") from None
    if kind != "LORA" or config.get("use_dora"):
        cause = "use_dora is set" if kind == "LORA" else f"peft_type is {kind!r:.40}"
        raise InputError(f"{folder} is not a plain LoRA adapter: {cause}")
    if bad := [each for each in ranks if type(each) is not int or each < 1]:
        raise InputError(f"{folder / CONFIG}: r and rank_pattern need whole numbers from 1, not {bad[0]!r:.40}")
    targets = config.get("target_modules")
    return _Adapter(max(ranks), list(map(str, targets)) if isinstance(targets, list) else None)
