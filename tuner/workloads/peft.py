"""The adapters that a command's options name, by their numbers or by PEFT's folders."""

import json
from collections.abc import Sequence
from pathlib import Path

from tuning_tables import InputError
from tuning_tables.adapters import MAX_RANK, Adapters
from tuning_tables.files import expanded

CONFIG = "adapter_config.json"


def named_adapters(rank: int | None, loras: int | None, folders: Sequence[Path] | None) -> Adapters | None:
    """Folders give the number of adapters, and the least of vLLM's ranks that holds them all. The numbers win."""
    if folders:
        needed = max(map(_rank_in, folders))
        if needed > (rank or MAX_RANK):
            raise InputError(f"an adapter has rank {needed}, which is above {'--lora-rank' if rank else MAX_RANK}")
        rank = max(8, 1 << (needed - 1).bit_length()) if rank is None else rank
        loras = len(folders) if loras is None else loras
    if rank is None and loras is None:
        return None
    if rank is None or loras is None:
        raise InputError("--lora-rank and --loras go together; or give an adapter's folder with --lora")
    if fault := Adapters(loras, rank).fault:
        raise InputError(f"--{fault.replace('_', '-')}")
    return Adapters(loras, rank)


def _rank_in(folder: Path) -> int:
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
    return int(max(ranks))
