"""The server's settings, and its limits on requests."""

from ipaddress import ip_address
from pathlib import Path
from typing import Self

from pydantic import Field, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from tuning_tables import InputError

MAX_TABLE_BYTES = 128 << 20
MAX_TABLE_ROWS = 100_000
"""The limits on an uploaded table. One that is already stored may be as large as any table file."""
MAX_BODY_BYTES = 8 << 20
MAX_BODY_VALUES = 250_000
MAX_BATCH = 10_000
MAX_PAGE = 1000
MAX_WAITING_ESTIMATES = 8


class Settings(BaseSettings):
    """The server's settings. One that is not given is read from the environment, as TUNER_ and its name in capitals."""

    model_config = SettingsConfigDict(env_prefix="TUNER_", env_ignore_empty=True, frozen=True)

    data: Path
    database: SecretStr | None = None
    """A PostgreSQL URL. Without one, the server keeps a SQLite file in `data`."""
    token: SecretStr | None = None
    """The token that allows publishing. With none, nobody can publish."""
    host_token: SecretStr | None = None
    """The token that allows reading and reporting."""
    private_reads: bool | None = None
    """Whether reading needs a token. By default it does if there is one, and the server listens beyond loopback."""
    allow_replayed: bool = False
    reads_per_second: int = Field(20_000, ge=1)
    writes_per_second: int = Field(1000, ge=1)
    """The rate limits for each client address, in each worker."""
    max_misses: int = Field(50_000, ge=1)
    max_hosts: int = Field(20_000, ge=1)

    @field_validator("token", "host_token", mode="before")
    @classmethod
    def _without_spaces(cls, token: object) -> object:
        return token.strip() or None if isinstance(token, str) else token

    def listening_on(self, address: str) -> Self:
        """Return these settings with `private_reads` decided for the IP address that the server is bound to."""
        if self.private_reads is not None:
            return self
        is_exposed = not ip_address(address).is_loopback
        return self.model_copy(update={"private_reads": is_exposed and bool(self.token or self.host_token)})

    def to_environment(self) -> dict[str, str]:
        """Return the environment variables from which a worker process reads these same settings."""
        plain = {name: value.get_secret_value() if isinstance(value, SecretStr) else value for name, value in self}
        return {f"TUNER_{name.upper()}": "" if value is None else str(value) for name, value in plain.items()}

    @model_validator(mode="after")
    def _has_a_way_in(self) -> Self:
        if self.private_reads and not (self.token or self.host_token):
            raise InputError("private reads need TUNER_TOKEN or TUNER_HOST_TOKEN")
        if self.token and self.token == self.host_token:
            raise InputError("TUNER_HOST_TOKEN must differ from TUNER_TOKEN, or hosts could publish")
        return self
