"""How a server is set up, and the limits that it states."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, SecretStr, model_validator

from tuning_tables import InputError, codec

MAX_TABLE_BYTES = codec.MAX_BYTES
MAX_BODY_BYTES = 8 << 20
MAX_BATCH = 10_000
MAX_PAGE = 1000


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    data: Path
    database: SecretStr | None = None
    """A PostgreSQL URL. Without one, SQLite in `data`."""
    token: SecretStr | None = None
    """Lets its holder publish. With none, nobody can."""
    host_token: SecretStr | None = None
    """Lets its holder read and report."""
    private_reads: bool = False
    allow_replayed: bool = False
    reads_per_second: int = Field(20_000, ge=1)
    writes_per_second: int = Field(1000, ge=1)
    """Both are for each client address, in each worker."""
    max_misses: int = Field(50_000, ge=1)
    max_hosts: int = Field(20_000, ge=1)

    @model_validator(mode="after")
    def _has_a_way_in(self) -> Self:
        if self.private_reads and not (self.token or self.host_token):
            raise InputError("private reads need TUNER_TOKEN or TUNER_HOST_TOKEN")
        if self.token and self.token == self.host_token:
            raise InputError("TUNER_HOST_TOKEN must differ from TUNER_TOKEN, or hosts could publish")
        return self
