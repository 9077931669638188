"""Measuring on the GPUs of an existing Ray cluster. The search runs locally, and only races are sent out."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dispatch.backends import SPACE_SIZE, Candidate, get_backend
from tuning_tables import Bucket, Config, GemmDispatchError, InputError, Problem, Row, device_slug

from .builder import Builder
from .gpus import choose_gpus, crowding_warnings, environment_of, usable_gpus
from .live import LiveMeasurer
from .measurer import GpuLostError, Measurer, Outcome
from .rivals.precompile import RivalBuilder

_START_SECONDS = 90
_CALLS_AT_ONCE = 8

Opener = Callable[[], tuple[Measurer, list[str]]]
"""A function that runs on a worker, and returns the measurer for that worker's GPU and any warnings."""


def open_own_gpu() -> tuple[Measurer, list[str]]:
    """Return a measurer and warnings for the one GPU that Ray shows to this actor."""
    (gpu,) = choose_gpus(usable_gpus(), None)
    warnings = crowding_warnings([gpu])
    return LiveMeasurer(gpu.index, environment_of(gpu), Builder(gpu.limits), rival_builder=RivalBuilder(gpu)), warnings


class _Worker:
    """The Ray actor. It holds one whole GPU, so that Ray schedules nothing else there."""

    def open(self, opener: Opener) -> tuple[Any, ...]:
        self._measurer, warnings = opener()
        return self._measurer.environment, self._measurer.compiles, warnings

    def call(self, method: str, *arguments: Any) -> tuple[Any, GemmDispatchError | None]:
        try:
            return getattr(self._measurer, method)(*arguments), None
        except GemmDispatchError as error:
            return None, error


class RayMeasurer(Measurer):
    """A measurer that forwards its calls to a `_Worker`."""

    def __init__(self, ray: Any, actor: Any, opened: tuple[Any, ...]) -> None:
        self._ray, self._actor = ray, actor
        self.environment, self.compiles, self.warnings = opened

    def race(self, problem: Problem, configs: Sequence[Config], rounds: int) -> list[Outcome]:
        return list(self._call("race", problem, list(configs), rounds))

    def space(self, problem: Problem, backend: str, size: int = SPACE_SIZE) -> Sequence[Candidate]:
        if self.compiles and not get_backend(backend).space_needs_gpu():
            return super().space(problem, backend, size)
        return list(self._call("space", problem, backend, size))

    def knows(self, problem: Problem, config: Config | None = None) -> bool:
        return self.compiles or bool(self._call("knows", problem, config))

    def own_configs(self, problem: Problem, bucket: Bucket) -> Sequence[tuple[Bucket, Config]]:
        return list(self._call("own_configs", problem, bucket))

    def kernel_versions(self, problem: Problem, config: Config) -> Mapping[str, str]:
        return dict(self._call("kernel_versions", problem, config))

    def use_rows(self, rows: Sequence[Row]) -> None:
        self._call("use_rows", list(rows))

    def expect(self, problem: Problem, configs: Sequence[Config]) -> None:
        self._actor.call.remote("expect", problem, list(configs))

    def close(self) -> None:
        self._ray.kill(self._actor)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            value, error = self._ray.get(self._actor.call.remote(method, *arguments))
        except self._ray.exceptions.RayTaskError:
            raise  # a fault in our own code
        except self._ray.exceptions.RayError as loss:  # its process or its node is gone, or Ray ended it for its memory
            raise GpuLostError(f"a Ray worker was lost: {type(loss).__name__}") from None
        if error:
            raise error
        return value


def open_cluster(address: str, device: str | None, most: int, opener: Opener = open_own_gpu) -> list[RayMeasurer]:
    """Return up to `most` measurers on free GPUs of one kind and one set of versions, so that their times compare."""
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs Ray: pip install 'gemm-dispatch[ray]'") from None
    if address.strip().lower() in ("", "local"):
        raise InputError("--ray takes the address of a running cluster, or auto")
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False, ignore_reinit_error=True)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"no Ray cluster answers at {address}: {str(error).splitlines()[0]}") from None
    worker = ray.remote(num_gpus=1, num_cpus=0, max_concurrency=_CALLS_AT_ONCE)(_Worker)
    actors = [worker.remote() for _ in range(int(ray.available_resources().get("GPU", 0)))]
    openings = [actor.open.remote(opener) for actor in actors]
    ready = set(ray.wait(openings, num_returns=len(openings), timeout=_START_SECONDS)[0]) if actors else set()
    found, faults = [], []
    for actor, opening in zip(actors, openings, strict=True):
        try:
            found.append(RayMeasurer(ray, actor, ray.get(opening, timeout=None if opening in ready else 0)))
        except ray.exceptions.RayError as error:
            faults.append(str(error).strip().splitlines()[-1])
            ray.kill(actor)
    kinds = sorted({each.environment.device for each in found})
    wanted = [each for each in found if each.environment.device == (device_slug(device) if device else kinds[0])]
    prints = [each.environment.fingerprint for each in wanted]
    chosen = [each for each in wanted if each.environment.fingerprint == max(prints, key=prints.count)][:most]
    if not device and len(kinds) > 1:
        chosen = []
    for each in found:
        if each not in chosen:
            each.close()
    if not chosen:
        offer = f"its free GPUs are {', '.join(kinds)}; choose with --device" if kinds else "it has no free GPU"
        raise InputError("; ".join([f"the Ray cluster cannot run this sweep: {offer}", *faults[:1]]))
    return chosen
