"""Opening a sweep's measurers: local GPUs, a Ray cluster, or recorded trials."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from dispatch.backends import BACKEND_NAMES, get_backend
from tuning_tables import DeviceLimits, InputError, OriginKind, device_slug
from tuning_tables.devices import DEFAULT_DEVICE, known_limits
from tuning_tables.files import data_dir, user_tables_dir

from ..measure import Environment, Measurer
from ..measure.builder import Builder
from ..measure.gpus import choose_gpus, crowding_warnings, environment_of, usable_gpus
from ..measure.live import LiveMeasurer
from ..measure.measurer import USUAL_RACES, RaceOptions
from ..measure.rivals.precompile import RivalBuilder, build_bucket
from ..measure.worker import open_racer


@dataclass(frozen=True)
class Hardware:
    """The measurers of one sweep. All have the same device and versions."""

    measurers: Sequence[Measurer]
    notes: Sequence[str] = ()
    """Messages to print before the sweep starts."""
    emulated: bool = False

    @property
    def environment(self) -> Environment:
        return self.measurers[0].environment

    @property
    def replayed(self) -> bool:
        return self.environment.kind is OriginKind.REPLAYED

    @property
    def default_folder(self) -> Path:
        """The folder for the sweep's table. Replayed and emulated rows go where dispatch does not read them."""
        if self.replayed:
            return data_dir() / "replayed"
        return data_dir() / "emulated" if self.emulated else user_tables_dir()


@contextmanager
def open_hardware(
    device: str | None,
    *,
    gpus: str | None = None,
    ray: str | None = None,
    emulate: str | None = None,
    jobs: int = 1,
    races: RaceOptions = USUAL_RACES,
) -> Iterator[Hardware]:
    """Yield measurers for up to `jobs` GPUs, and close them on exit. `races` applies to local GPUs."""
    with ExitStack() as stack:
        hardware = _here(stack, device, gpus, emulate, jobs, races) if ray is None else _on_cluster(ray, device, jobs)
        for measurer in hardware.measurers:
            stack.enter_context(closing(measurer))
        yield hardware


def choose_backends(names: Sequence[str], limits: DeviceLimits) -> tuple[str, ...]:
    """Return the named backends, or else those that suit the GPU. Torch races in either case."""
    for name in names:
        get_backend(name)
    return tuple(sorted(set(names))) or tuple(name for name in BACKEND_NAMES if get_backend(name).preferred_on(limits))


def _on_cluster(address: str, device: str | None, jobs: int) -> Hardware:
    from ..measure.cluster import open_cluster

    measurers = open_cluster(address, device, jobs)
    notes = [f"Measuring on {len(measurers)} x {measurers[0].environment.card} through Ray."]
    return Hardware(measurers, notes + [warning for each in measurers for warning in each.warnings])


def _here(
    stack: ExitStack, device: str | None, gpus: str | None, emulate: str | None, jobs: int, races: RaceOptions
) -> Hardware:
    if not (present := usable_gpus()) and gpus is None and emulate is None:
        from ..measure.replay import ReplayMeasurer

        recording = ReplayMeasurer.shipped(device_slug(device or DEFAULT_DEVICE))
        notice = (
            f"No NVIDIA GPU was found, so this sweep replays trials recorded on an {recording.environment.card}. "
            "Nothing is measured here, and its rows are marked replayed."
        )
        return Hardware([recording], [notice])
    chosen = choose_gpus(present, device, gpus)[:jobs]
    environment = environment_of(chosen[0])
    notes = [f"Measuring on {len(chosen)} x {environment.card}.", *crowding_warnings(chosen)]
    if emulate:
        limits, slug = known_limits(emulate), device_slug(emulate)
        if limits.arch > environment.limits.arch or limits.shared_bytes > environment.limits.shared_bytes:
            raise InputError(f"{environment.device} cannot run what is built for {slug}")
        limits = limits.model_copy(update={"host_arch": environment.limits.arch})
        environment = replace(environment, device=f"{slug}-on-{environment.device}", limits=limits)
        notes.append(f"Kernels are built within the limits of {slug}. The times say nothing of that GPU.")
    builder = stack.enter_context(closing(Builder(environment.limits)))
    rivals = stack.enter_context(closing(RivalBuilder(chosen[0], partial(build_bucket, options=races))))
    factory = partial(open_racer, options=races)
    measurers = [LiveMeasurer(gpu.index, environment, builder, factory=factory, rival_builder=rivals) for gpu in chosen]
    return Hardware(measurers, notes, bool(emulate))
