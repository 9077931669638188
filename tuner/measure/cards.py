"""Finding the cards to measure on."""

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
    """None on a machine with no NVIDIA card. One that is there but cannot be used is an error."""
    try:
        driver.api()
    except CudaError as error:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if not hidden and _hardware_is_present():
            raise CudaError(f"an NVIDIA card is present but cannot be used: {error}") from None
    return driver.present_cards()


def _hardware_is_present() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or any(Path("/proc/driver/nvidia/gpus").glob("*"))


def choose_cards(cards: Sequence[Card], device: str | None, gpus: str | None = None) -> list[Card]:
    """Cards of one kind. `gpus` is "all" or a list of numbers; without it, one card."""
    if not cards:
        raise InputError("this needs an NVIDIA card, and there is none here")
    everything = gpus is None or gpus.strip().lower() == "all"
    if not everything:
        numbers = str(gpus).replace(",", " ").split()
        if not numbers or not set(numbers) <= {str(card.index) for card in cards}:
            raise InputError(f"--gpus must be all, or numbers from 0 to {len(cards) - 1}")
        cards = [card for card in cards if str(card.index) in numbers]
    slug = device_slug(device) if device else cards[0].slug
    chosen = [card for card in cards if card.slug == slug]
    if not chosen or not (everything or len(chosen) == len(cards)):
        here = ", ".join(f"card {card.index} is {card.slug}" for card in cards)
        raise InputError(f"times for {slug} can be measured only on {slug} cards, and {here}")
    return chosen if gpus else chosen[:1]


def environment_of(card: Card) -> Environment:
    versions = current_versions() | installed_engines() | installed_kernel_libraries()
    return Environment(card.slug, card.limits, card.name, versions)


def crowding_warnings(cards: Sequence[Card]) -> list[str]:
    """Ask before measuring starts, since our own process would be listed too."""
    users = _ask_smi("compute-apps", "gpu_uuid", "pid")
    return [
        f"warning: process {pid} is using card {card.index}, which spoils timings"
        for card in cards
        for uuid, pid in users
        if uuid.endswith(card.uuid) and pid != str(os.getpid())
    ]


def spare_bytes(card: Card) -> int:
    """The memory that further processes may take. A card in an exclusive mode allows only one process."""
    for uuid, mode, mebibytes in _ask_smi("gpu", "uuid", "compute_mode", "memory.free"):
        if uuid.endswith(card.uuid) and mode == "Default" and mebibytes.isdigit():
            return int(mebibytes) << 20
    return 0


def _ask_smi(subject: str, *fields: str) -> list[list[str]]:
    listed = ""
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", f"--query-{subject}={','.join(fields)}", "--format=csv,noheader,nounits"]
        listed = subprocess.run(query, capture_output=True, text=True, timeout=10, check=False).stdout
    lines = ([cell.strip() for cell in line.split(",")] for line in listed.splitlines())
    return [cells for cells in lines if len(cells) == len(fields)]
