"""The base class of all configs, and the field types that they share."""

from collections.abc import Collection, Mapping, Set
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from ..devices import DeviceLimits
from ..families import Family
from ..ops import Op, OpSet
from ..weight_formats import WeightFormat

Count = Annotated[int, Field(strict=True, ge=1, le=1 << 20)]
Natural = Annotated[int, Field(strict=True, ge=0, lt=1 << 63)]
Flag = Annotated[bool, Field(strict=True)]


def kernel_ops(backend: str, families: Collection[Family], formats: Collection[WeightFormat]) -> OpSet:
    """Return a backend's ops: those of these families, in these formats or in any format that names the backend."""
    names = {each.name for each in formats}
    return OpSet(
        lambda op: op.family in families and (op.weight_format.name in names or backend in op.weight_format.backends)
    )


class Config(BaseModel):
    """How one backend runs a problem. It holds only numbers, booleans and enumerations."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    backend: ClassVar[str]
    ops: ClassVar[Set[Op]] = frozenset()
    """The ops that its backend has kernels for, usually from `kernel_ops`. Every other op is refused."""
    always_stored: ClassVar[frozenset[str]] = frozenset()
    """Fields that are written even at their default. Others are then left out, so that older hosts can run the row."""

    def illegal_reason(self, op: Op, limits: DeviceLimits, n: int | None = None, k: int | None = None) -> str | None:
        """Return why this config cannot run, or None. The search, imports, the server and the dispatcher all ask.

        `n` and `k` are None for a wildcard row.
        """
        if op not in self.ops:
            return f"the {self.backend} backend has no kernel for {op}"
        return self._fault(op, limits, n, k)

    def _fault(self, op: Op, limits: DeviceLimits, n: int | None, k: int | None) -> str | None:
        """Return why the backend's own rules refuse this config for one of its `ops`, or None."""
        return None

    def version_fault(self, versions: Mapping[str, str]) -> str | None:
        """Return why this config cannot run on a host with these versions, or None. Most run under any."""
        return None

    def summary(self) -> str:
        """Return the config as one short line for people."""
        return self.backend

    def summation_order(self) -> tuple[object, ...] | None:
        """Return a value that is equal for configs whose outputs have the same bits at any M. None promises nothing."""
        return None

    def summing_like(self, other: "Config") -> "Config":
        """Return the nearest config to this one that may have the summation order of `other`."""
        if type(other) is type(self) and "splits" in type(self).model_fields:
            return self.model_copy(update={"splits": vars(other)["splits"]})
        return self

    def to_json(self) -> dict[str, Any]:
        """Return the config's stored form."""
        fields = type(self).model_fields
        return {"backend": self.backend} | {
            name: value
            for name, value in self.model_dump(mode="json").items()
            if name in self.always_stored or getattr(self, name) != fields[name].default
        }
