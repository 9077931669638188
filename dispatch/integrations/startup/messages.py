"""What an engine's worker and the tuner's process tell each other, as one line of JSON each time."""

from pydantic import BaseModel

from tuning_tables.misses import Miss

TABLE = "startup"
"""The user's table that takes the rows."""
LONGEST_RIVAL_BUILD_SECONDS = 900
"""How long an engine's own kernel may take to compile at its first use. That time is outside the budget."""


class Request(BaseModel):
    """The work for the tuner."""

    gpu: int
    deadline: float
    """The `time.monotonic()` at which the tuner's process is killed. All processes of a host share that clock."""
    misses: list[Miss]
    """The buckets to tune, with the costliest weight first. Each names the engine's kernels to race."""


class Event(BaseModel):
    """One step of the tuner's progress."""

    finished: Miss | None = None
    """A bucket whose rows are now on disk, or which failed."""
    fault: str | None = None
    """Why that bucket has no rows, or with no bucket, why the tuner has stopped."""
    deadline: float | None = None
    """A new deadline, which leaves out the time that an engine's kernel takes to compile."""
    note: str | None = None
    """A line for the engine's log."""
    is_last: bool = False
