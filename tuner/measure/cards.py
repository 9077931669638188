"""Finding the GPUs to measure on."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dispatch.backends.versions import current_versions
from dispatch.cuda import driver
from dispatch.cuda.driver import Card
from dispatch.errors import CudaError
from tuning_tables import InputError, device_slug

from .engines import installed_engines, installed_kernel_libraries
from .measurer import Environment


def usable_cards() -> list[Card]:
    """Return this machine's NVIDIA GPUs, if any. Raise CudaError if one is present but cannot be used."""
    try:
        driver.api()
    except CudaError as error:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if not hidden and _hardware_is_present():
            raise CudaError(f"an NVIDIA GPU is present but cannot be used: {error}") from None
    return driver.present_cards()


def _hardware_is_present() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or any(Path("/proc/driver/nvidia/gpus").glob("*"))


def choose_cards(cards: Sequence[Card], device: str | None, gpus: str | None = None) -> list[Card]:
    """Return GPUs of one kind: those that `gpus` names ("all", or a list of numbers), or else just one."""
    if not cards:
        raise InputError("this needs an NVIDIA GPU, and there is none here")
    everything = gpus is None or gpus.strip().lower() == "all"
    if not everything:
        numbers = str(gpus).replace(",", " ").split()
        if not numbers or not set(numbers) <= {str(card.index) for card in cards}:
            raise InputError(f"--gpus must be all, or numbers from 0 to {len(cards) - 1}")
        cards = [card for card in cards if str(card.index) in numbers]
    slug = device_slug(device) if device else cards[0].slug
    chosen = [card for card in cards if card.slug == slug]
    if not chosen or not (everything or len(chosen) == len(cards)):
        here = ", ".join(f"GPU {card.index} is {card.slug}" for card in cards)
        raise InputError(f"times for {slug} can be measured only on {slug} GPUs, and {here}")
    return chosen if gpus else chosen[:1]


def environment_of(card: Card) -> Environment:
    """Return the device, limits and library versions that times on this GPU are recorded with."""
    versions = current_versions() | installed_engines() | installed_kernel_libraries()
    return Environment(card.slug, card.limits, card.name, versions)


def crowding_warnings(cards: Sequence[Card]) -> list[str]:
    """Return a warning for each other process on these GPUs. Call it before our measuring processes start."""
    users = _ask_smi("compute-apps", "gpu_uuid", "pid")
    return [
        f"warning: process {pid} is using GPU {card.index}, which spoils timings"
        for card in cards
        for uuid, pid in users
        if uuid.endswith(card.uuid) and pid != str(os.getpid())
    ]


def spare_bytes(card: Card) -> int:
    """Return the GPU memory that further processes may take. That is none in an exclusive compute mode."""
    for uuid, mode, mebibytes in _ask_smi("gpu", "uuid", "compute_mode", "memory.free"):
        if uuid.endswith(card.uuid) and mode == "Default" and mebibytes.isdigit():
            return int(mebibytes) << 20
    return 0


def _ask_smi(subject: str, *fields: str) -> list[list[str]]:
    """Return the rows of an nvidia-smi query, or none if it cannot be run."""
    listed = ""
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", f"--query-{subject}={','.join(fields)}", "--format=csv,noheader,nounits"]
        listed = subprocess.run(query, capture_output=True, text=True, timeout=10, check=False).stdout
    lines = ([cell.strip() for cell in line.split(",")] for line in listed.splitlines())
    return [cells for cells in lines if len(cells) == len(fields)]
