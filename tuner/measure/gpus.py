"""Finding the GPUs to measure on."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dispatch.backends.versions import current_versions
from dispatch.cuda import driver
from dispatch.cuda.driver import Gpu
from dispatch.errors import CudaError
from tuning_tables import InputError, device_slug

from .measurer import Environment
from .rivals.installed import installed_engines, installed_kernel_libraries


def usable_gpus() -> list[Gpu]:
    """Return this machine's NVIDIA GPUs, if any. Raise CudaError if one is present but cannot be used."""
    try:
        driver.api()
    except CudaError as error:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if not hidden and _hardware_is_present():
            raise CudaError(f"an NVIDIA GPU is present but cannot be used: {error}") from None
    return driver.present_gpus()


def _hardware_is_present() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or any(Path("/proc/driver/nvidia/gpus").glob("*"))


def choose_gpus(gpus: Sequence[Gpu], device: str | None, wanted: str | None = None) -> list[Gpu]:
    """Return GPUs of one kind: those that `wanted` names ("all", or a list of numbers), or else just one."""
    if not gpus:
        raise InputError("this needs an NVIDIA GPU, and there is none here")
    everything = wanted is None or wanted.strip().lower() == "all"
    if not everything:
        numbers = str(wanted).replace(",", " ").split()
        if not numbers or not set(numbers) <= {str(gpu.index) for gpu in gpus}:
            raise InputError(f"--gpus must be all, or numbers from 0 to {len(gpus) - 1}")
        gpus = [gpu for gpu in gpus if str(gpu.index) in numbers]
    slug = device_slug(device) if device else gpus[0].slug
    chosen = [gpu for gpu in gpus if gpu.slug == slug]
    if not chosen or not (everything or len(chosen) == len(gpus)):
        here = ", ".join(f"GPU {gpu.index} is {gpu.slug}" for gpu in gpus)
        raise InputError(f"times for {slug} can be measured only on {slug} GPUs, and {here}")
    return chosen if wanted else chosen[:1]


def environment_of(gpu: Gpu) -> Environment:
    """Return the device, limits and library versions that times on this GPU are recorded with."""
    versions = current_versions() | installed_engines() | installed_kernel_libraries()
    return Environment(gpu.slug, gpu.limits, gpu.name, versions)


def crowding_warnings(gpus: Sequence[Gpu]) -> list[str]:
    """Return a warning for each other process on these GPUs. Call it before our measuring processes start."""
    users = _ask_smi("compute-apps", "gpu_uuid", "pid")
    return [
        f"warning: process {pid} is using GPU {gpu.index}, which spoils timings"
        for gpu in gpus
        for uuid, pid in users
        if uuid.endswith(gpu.uuid) and pid != str(os.getpid())
    ]


def spare_bytes(gpu: Gpu) -> int:
    """Return the GPU memory that further processes may take. That is none in an exclusive compute mode."""
    for uuid, mode, mebibytes in _ask_smi("gpu", "uuid", "compute_mode", "memory.free"):
        if uuid.endswith(gpu.uuid) and mode == "Default" and mebibytes.isdigit():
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
