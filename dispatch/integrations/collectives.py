"""Whether our kernels may overlap their neighbours in an engine that has several ranks.

That is safe only beside collectives whose use of programmatic dependent launch is known. docs/fusion.md lists those,
with what each assumes of the kernels around it. Any other turns off fusion and dependent launch in the whole worker.
Overlap with several ranks has not run on a GPU, so the user must also ask for it.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import torch

from .. import runtime
from .worker import WORKER, modules_of

_MODELS_WITH_OWN_COLLECTIVES = (
    "beam",
    "deepseek_v4",
    "dspark",
    "ergo",
    "glm5next",
    "inkling",
    "kimi_k3",
    "minimax",
    "muse_spark",
    "qwen4",
    "step5",
)
"""The starts of the names of the engines' Python modules whose models bring collective kernels of their own."""


def check_collectives(
    models: Iterable[torch.nn.Module], find_unknown: Callable[[], Iterable[str]], log: logging.Logger
) -> None:
    """Record whether a worker's collectives are known. `find_unknown` names those of its engine that are not."""
    if WORKER.is_single_rank:
        return
    if not ((settings := runtime.current().settings).fusion and "fusion" in settings.model_fields_set):
        log.info("gemm-dispatch leaves fusion and dependent launch off with several ranks, unless DISPATCH_FUSION=1")
        return
    try:
        unknown = {*find_unknown(), *_own_collectives(models)}
    except Exception as error:  # another release may differ in any way
        unknown = {f"this release's collectives ({error!r})"}
    WORKER.unknown_collectives = unknown | (WORKER.unknown_collectives or set())  # a draft model may load later
    if unknown:
        message = "gemm-dispatch turns off fusion and dependent launch, which are not known to be safe with %s"
        log.info(message, ", ".join(sorted(unknown)))


def unknown_communicators(group: object, package: str, known: Collection[str]) -> Iterator[str]:
    """Yield the class name of each communicator of a group that is not one of the `known` classes of `package`.

    Both engines keep each all-reduce that a group may choose in an attribute whose name ends in `_comm`.
    """
    for name, communicator in vars(group).items():
        if name.endswith("_comm") and communicator is not None:
            yield from unknown_class(communicator, package, known)


def unknown_class(communicator: object, package: str, known: Collection[str]) -> list[str]:
    """Return a list with the name of a communicator's class, or an empty one if that is `known` and in `package`."""
    kind = type(communicator)
    return [] if kind.__name__ in known and kind.__module__.startswith(f"{package}.") else [kind.__name__]


def options_in_use(options: Mapping[str, object]) -> list[str]:
    """Return the names of the options whose value is true."""
    return [name for name, value in options.items() if value]


def _own_collectives(models: Iterable[torch.nn.Module]) -> set[str]:
    parts = {part for kind in set(map(type, modules_of(models))) for part in kind.__module__.split(".")}
    return {f"the collectives of {part}" for part in parts if part.startswith(_MODELS_WITH_OWN_COLLECTIVES)}
