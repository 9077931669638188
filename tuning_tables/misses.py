"""Counts of calls that no row covered, as the miss file, the server and the tuner exchange them."""

import re
import shlex
from collections.abc import Iterable
from typing import Annotated, Any, Protocol, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from .buckets import Bucket, standard_bucket
from .configs.base import Flag
from .devices import DEFAULT_DEVICE, KNOWN_PEAKS, device_slug
from .keys import ENGINES, MAX_DIMENSIONS, WeightKey, dims_argument, dims_of
from .ops import TUNABLE_OPS, Op, Problem, dims_fault, shape_fault
from .rivals import engine_in
from .rows import Dimension, Text
from .workload import ops_to_tune

MAX_COUNT = 2**62
MAX_RIVALS = 8
_DERIVED = ("cost_us", "cure")
"""Fields that listings add to a miss. They are dropped when a listing is read back as misses."""
_UNRACED = re.compile(f"has not raced ({'|'.join(ENGINES)})'s kernel")
MISSES_TABLE = "misses"
"""The table that takes the rows which were tuned for misses."""


def sweep_command(weight: WeightKey) -> str:
    """Return the command that tunes a weight at every M. For a gated op it tunes the plain GEMM too."""
    dims = f" --dims {dims_argument(weight.dims)}" if weight.dims else ""
    return f"tuner sweep --weight {weight.n}x{weight.k} --op {','.join(ops_to_tune(Op(weight.op)))}{dims}"


def push_options(server: str, channel: str = "stable") -> str:
    """Return the options with which `tuner sweep` publishes its rows."""
    return f"--push --server {shlex.quote(server)}" + f" --channel {channel}" * (channel != "stable")


class Miss(BaseModel):
    """The missed calls of one weight in one standard bucket of M.

    Any further field with a whole number, a flag or a short text is a dimension of the weight, even one from a later
    release. Fields of any other kind are dropped.
    """

    model_config = ConfigDict(frozen=True, extra="allow")

    device: Annotated[Text, AfterValidator(device_slug)]
    op: Text
    """An op's name, or for a call that has none, its dtype."""
    m: Dimension
    """The largest M that was seen."""
    m_min: Dimension | None = None
    """The smallest M that was seen, if it differs from `m`."""
    n: Dimension
    k: Dimension
    count: Annotated[int, Field(strict=True, ge=1, le=MAX_COUNT)] = 1
    reason: Text = ""
    curable: Flag = True
    """False if no row could help, as with an unsupported layout or dtype. Such misses are never swept."""
    captured: Flag = False
    """Whether it happened during CUDA graph capture, so that one count stands for any number of replays."""
    batch_invariant: Flag = False
    rivals: Annotated[tuple[Text, ...], Field(max_length=MAX_RIVALS)] = ()
    """In an engine, the kernels that ran these calls, such as "sglang/cutlass". Only a row that raced them cures it.

    It is a list because release 0.2.0 drops an unknown list, where it would take a text for a dimension.
    """

    @model_validator(mode="after")
    def _keep_only_dimensions(self) -> Self:
        if extra := self.__pydantic_extra__:
            if len(extra) > MAX_DIMENSIONS:
                raise ValueError(f"more unknown fields than the limit of {MAX_DIMENSIONS}")
            for name in [name for name, value in extra.items() if not _is_dimension(name, value)]:
                del extra[name]
        return self

    @classmethod
    def of(cls, weight: WeightKey, **fields: Any) -> Self:
        named = weight._asdict()
        return cls(**dict(named.pop("dims")), **named, **fields)

    @property
    def weight(self) -> WeightKey:
        extra = self.__pydantic_extra__
        return WeightKey(self.op, self.n, self.k, self.batch_invariant, dims_of(extra, extra) if extra else ())

    @property
    def caller(self) -> str | None:
        """The engine that made the calls, or None. A host of release 0.2.0 names it only in some reasons."""
        if self.rivals:
            return engine_in(self.rivals[0])
        return unraced[1] if (unraced := _UNRACED.search(self.reason)) else None

    @property
    def bucket(self) -> Bucket:
        return standard_bucket(self.m)

    @property
    def seen(self) -> Bucket:
        """The part of the bucket that rows must cover to cure this miss."""
        return Bucket(max(self.bucket.m_min, min(self.m_min or self.m, self.m)), self.m)

    @property
    def key(self) -> tuple[object, ...]:
        """What misses are added up by. The server stores it, so new parts may only be added at its end."""
        return (
            self.device,
            self.op,
            self.n,
            self.k,
            self.bucket.m_min,
            self.curable,
            self.captured,
            self.batch_invariant,
            *self.weight.dims,
            *self.rivals,
        )

    @property
    def tunable(self) -> bool:
        return self.curable and self.op in TUNABLE_OPS and not self.weight.unknown_dims

    @property
    def cost_us(self) -> float:
        """The GPU time of these calls at the roofline. Misses are ranked by it."""
        problem = Problem(Op(self.op) if self.op in TUNABLE_OPS else Op.BF16, self.m, self.n, self.k)
        weight = self.weight.with_dim("engine", None)
        if not weight.unknown_dims and not dims_fault(problem.op, weight.dims):
            problem = problem._replace(dims=weight.dims)
        return self.count * KNOWN_PEAKS.get(self.device, KNOWN_PEAKS[DEFAULT_DEVICE]).floor_us(problem)

    @property
    def obstacle(self) -> str | None:
        """Why no sweep can cure this miss, or None."""
        if unknown := self.weight.unknown_dims:
            return f"this release does not know {unknown[0]}"
        if not self.tunable:
            return self.reason or "no row can cover it"
        return dims_fault(Op(self.op), self.weight.dims) or shape_fault(Op(self.op), self.n, self.k)

    @property
    def cure(self) -> str | None:
        """The command that tunes this miss, if one can. An engine must be installed where it runs, to be raced."""
        if self.obstacle:
            return None
        flag = " --batch-invariant" * self.batch_invariant
        return f"{sweep_command(self.weight)} --m {self.m}{flag}"

    def cure_on(self, server: str | None, channel: str = "stable") -> str | None:
        """Return `cure` with the options that publish its rows to a server. With no server, return it as it is."""
        if not (server and (cure := self.cure)):
            return self.cure
        return f"{cure} --name {MISSES_TABLE} {push_options(server, channel)}"

    def widened(self, other: Self) -> Self:
        """Return this miss with its range of M widened to include that of `other`."""
        low, high = min(self.seen.m_min, other.seen.m_min), max(self.m, other.m)
        return self.model_copy(update={"m": high, "m_min": low if low < high else None})

    def plus(self, other: Self) -> Self:
        """Return the sum of two misses with one key. It has the later one's reason."""
        return other.widened(self).model_copy(update={"count": min(self.count + other.count, MAX_COUNT)})

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True, exclude=None if self.rivals else {"rivals"})


def _is_dimension(name: str, value: object) -> bool:
    """Return whether an unknown field is kept as a dimension. Only plain words are, since they get printed."""
    plain = isinstance(value, int) and abs(value) <= MAX_COUNT
    plain = plain or (isinstance(value, str) and 0 < len(value) <= 200 and value.isprintable())
    return plain and name not in _DERIVED and len(name) <= 60 and name.isidentifier()


class Rankable(Protocol):
    """What `ranked` needs of a miss. The server has a form that keeps both properties once they are worked out."""

    @property
    def key(self) -> tuple[object, ...]: ...

    @property
    def cost_us(self) -> float: ...

    def plus(self, other: Self) -> Self: ...


_Ranked = TypeVar("_Ranked", bound=Rankable)


def ranked(misses: Iterable[_Ranked]) -> list[_Ranked]:
    """Return the misses added up by key, costliest first."""
    totals: dict[tuple[object, ...], _Ranked] = {}
    for miss in misses:
        key = miss.key
        totals[key] = totals[key].plus(miss) if key in totals else miss
    return sorted(totals.values(), key=lambda miss: -miss.cost_us)
