"""The bodies of requests and responses."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    StringConstraints,
    Tag,
    model_validator,
)

from tuning_tables import DeviceLimits, Op, device_slug
from tuning_tables.keys import DIMENSIONS, dims_argument, dims_of
from tuning_tables.misses import MAX_COUNT, Miss
from tuning_tables.ops import MAX_DIMENSION
from tuning_tables.rows import Dimension, Text
from tuning_tables.table import check_name

from .settings import MAX_BATCH

Channel = Literal["stable", "canary"]
CHANNELS: tuple[Channel, ...] = ("stable", "canary")
Engine = Literal["vllm", "sglang"]
Device = Annotated[str, StringConstraints(max_length=100), AfterValidator(device_slug), Field(examples=["h100-sxm"])]
Name = Annotated[str, AfterValidator(check_name), Field(examples=["llama_8b_fp8"])]
Number = Annotated[int, Field(ge=1, le=MAX_DIMENSION)]
DimsText = Annotated[str, Field(max_length=1000, description="Further dimensions, such as experts=8,top_k=2.")]
FORCE = "Go ahead even if an engine gets slower, or a waiting canary is displaced."
Count = Annotated[int, Field(strict=True, ge=0, le=MAX_COUNT)]


def _at_most(limit: int) -> BeforeValidator:
    """Return a validator that limits a list's length before its items are checked, as pydantic's own does not."""

    def check(items: object) -> object:
        if isinstance(items, list | dict) and len(items) > limit:
            raise ValueError(f"more than the limit of {limit} items")
        return items

    return BeforeValidator(check)


def _form(body: object) -> str:
    """Tell a list body from an object body, so that only the intended form is validated."""
    return "[list]" if isinstance(body, list) else "[object]"


class Refusal(BaseModel):
    detail: str


class RevisionInfo(BaseModel):
    device: str
    name: str
    revision: int
    digest: str = Field(description="The digest of the stored JSON, which is also the table's ETag.")
    rows: int
    opt_in: bool
    shipped: bool
    created: float = Field(description="Seconds since 1970.")
    channels: list[Channel]
    message: str = ""
    publisher: str = Field("", description="The name that the publisher gave, or else its address.")
    base: int = Field(0, description="The shipped revision that it was made from, or 0. Other rows are the users'.")
    upgrade: bool = Field(False, description="Whether the server made it, to offer a new release's shipped rows.")

    @property
    def path(self) -> str:
        return f"{self.device}/{self.name}"


class StoredTable(BaseModel):
    """A table as it is stored; docs/tables.md has the whole format."""

    model_config = ConfigDict(extra="allow")

    format: int
    name: str
    device: str
    limits: DeviceLimits
    rows: list[dict[str, Any]]


class Promotion(BaseModel):
    channel: Channel = "stable"
    revision: Dimension | None = Field(None, description="By default the one on canary.")
    force: bool = Field(False, description=FORCE)


class Rollback(BaseModel):
    channel: Channel = "stable"


class Effects(BaseModel):
    counts: dict[str, int]
    changes: list[dict[str, Any]] = Field(description="What runs before and after, in each range of M. Worst first.")


class Difference(BaseModel):
    engines: dict[str, Effects] = Field(description="For vllm, sglang and direct calls, across all tables on stable.")
    counts: dict[str, int] = Field(description="Of the stored rows that differ, each judged against its baseline.")
    header: list[str] = Field(description="Changes to the table's own settings.")
    changes: list[dict[str, Any]] = Field(description="Regressions first, then rows that are lost.")


class LookupProblem(BaseModel):
    """One problem in a batch of lookups."""

    m: Dimension
    n: Dimension
    k: Dimension
    op: Op = Op.FP8_ROW
    device: Annotated[str, StringConstraints(max_length=100)] = "h100-sxm"
    batch_invariant: bool = False
    dims: DimsText = ""

    @model_validator(mode="before")
    @classmethod
    def _with_named_dimensions(cls, fields: object) -> object:
        """Accept dimensions as fields of their own, as rows, misses and listed shapes have them."""
        if not isinstance(fields, dict) or DIMENSIONS.keys().isdisjoint(fields):
            return fields
        return fields | {"dims": f"{fields.get('dims', '')} {dims_argument(dims_of(fields))}"}


LookupProblems = Annotated[list[LookupProblem], Field(fail_fast=True), _at_most(MAX_BATCH)]


class Batch(BaseModel):
    problems: LookupProblems


BatchBody = Annotated[
    Annotated[Batch, Tag("[object]")] | Annotated[LookupProblems, Tag("[list]")], Discriminator(_form)
]


class Answer(BaseModel):
    status: Literal["hit", "miss"]
    table: str | None
    row: dict[str, Any] | None
    reason: str
    speedup_over: dict[str, float] = Field(description="The row's speed-up over each engine's kernel that it raced.")


class Hits(BaseModel):
    device: Device
    op: Text
    count: Count
    saved_seconds: Annotated[float, Field(ge=0, le=1e15, description="The GPU time that they saved.")] = 0


Revisions = Annotated[dict[Text, Dimension], _at_most(10_000)]
Misses = Annotated[list[Miss], Field(fail_fast=True), _at_most(MAX_BATCH)]


class HostState(BaseModel):
    """What a dispatcher reports about itself. Revisions are keyed by DEVICE/NAME."""

    name: Text = ""
    model: Text = ""
    engine: Text | None = Field(None, description="Empty outside an engine. A host of release 0.2.0 sends none.")
    channel: Channel = "stable"
    devices: Annotated[list[Device], _at_most(64)] = []
    versions: Annotated[dict[Text, Text], _at_most(32)] = {}
    revisions: Revisions = {}
    graph_revisions: Revisions | None = Field(None, description="The revisions when it last captured a CUDA graph.")
    dropped: Count = 0


class Report(BaseModel):
    host: Text | None = Field(None, description="Unique to one process. With it, a repeated sequence counts once.")
    sequence: Count = 0
    state: HostState = HostState()
    misses: Misses = []
    hits: Annotated[list[Hits], Field(fail_fast=True), _at_most(1000)] = []


ReportBody = Annotated[Annotated[Report, Tag("[object]")] | Annotated[Misses, Tag("[list]")], Discriminator(_form)]


class Receipt(BaseModel):
    accepted: bool = Field(description="False for a report that was counted before.")


class RankedMiss(Miss):
    model_config = ConfigDict(populate_by_name=True)

    cost: float = Field(alias="cost_us", description="The calls' GPU time at the roofline.")
    command: str | None = Field(alias="cure")


class Host(HostState):
    id: str
    last_seen: float
    behind: list[str] = Field(
        [], description="Tables that its devices use or borrow, whose channel has another revision."
    )
    graphs_behind: list[str] = Field([], description="As `behind`, for the CUDA graphs that it last captured.")
    hits: float = Field(0, description="This and the next two count from when its revisions last changed.")
    misses: float = 0
    saved_seconds: float = 0


class Traffic(BaseModel):
    """The calls of the hosts that have one model, engine, kind of GPU and channel, under their present revisions."""

    model: str
    engine: str
    device: str
    channel: Channel
    hosts: int
    hits: float
    misses: float
    hit_rate: float
    saved_seconds: float = Field(description="GPU time, estimated from the rows' races.")
    saved_us_per_call: float


class SwitchChange(BaseModel):
    on: bool = Field(strict=True, description="False makes each host start without gemm-dispatch.")
    message: Text = ""
    publisher: Annotated[Text, Field(max_length=100)] = ""


class Switch(SwitchChange):
    changed: float | None = Field(None, description="Seconds since 1970.")


class Access(BaseModel):
    read: bool
    report: bool
    publish: bool
