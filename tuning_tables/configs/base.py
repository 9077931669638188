"""What all configs have in common."""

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
    """Fields written even at their default. The rest are left out then, so that older hosts can run the row."""

    def illegal_reason(self, op: Op, limits: DeviceLimits, n: int | None, k: int | None) -> str | None:
        """Why this config cannot run, or None. `n` and `k` are None where a wildcard row leaves them open."""
        if op not in self.ops:
            return f"the {self.backend} backend has no kernel for {op}"
        return self._fault(op, limits, n, k)

    def _fault(self, op: Op, limits: DeviceLimits, n: int | None, k: int | None) -> str | None:
        """The backend's own rules, for one of its `ops`."""
        return None

    def version_fault(self, versions: Mapping[str, str]) -> str | None:
        """Why it cannot run on a host with these versions, or None. Most configs run under any."""
        return None

    def summary(self) -> str:
        """One short line for people."""
        return self.backend

    def summation_order(self) -> tuple[object, ...] | None:
        """Equal for two configs that give each output the same bits at any M; None where that is not promised."""
        return None

    def summing_like(self, other: "Config") -> "Config":
        """The nearest config that may have `other`'s order of summation."""
        if type(other) is type(self) and "splits" in type(self).model_fields:
            return self.model_copy(update={"splits": vars(other)["splits"]})
        return self

    def to_json(self) -> dict[str, Any]:
        """The stored form."""
        fields = type(self).model_fields
        return {"backend": self.backend} | {
            name: value
            for name, value in self.model_dump(mode="json").items()
            if name in self.always_stored or getattr(self, name) != fields[name].default
        }
