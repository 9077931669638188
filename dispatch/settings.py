"""The options of `configure`. Each is also read from the environment, as DISPATCH_ and its name in capitals."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError, field_validator

from tuning_tables import InputError, Row
from tuning_tables.catalog import is_url, split_sources
from tuning_tables.codec import explain

_Seconds = Annotated[float, Field(ge=0, le=86400)]
_YES, _NO = ("1", "true", "on", "yes"), ("0", "false", "no")
_LOG_WORDS = dict.fromkeys(_YES, "info") | dict.fromkeys(_NO, "off") | {"warn": "warning"}


class Settings(BaseModel):
    """See docs/dispatch.md for the meaning of each option."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    tables: tuple[str, ...] = ()
    disable: bool = False
    on_miss: Literal["torch", "heuristic", "error"] = "torch"
    batch_invariant: bool = False
    allow_replayed: bool = False
    background_compile: bool = False
    rival: str | None = None
    log: Literal["off", "error", "warning", "info", "debug"] | None = None
    miss_file: Path | None = None
    cache_dir: Path | None = None
    token: SecretStr | None = None
    poll_seconds: Annotated[float, Field(ge=0.05, le=86400)] = 30
    startup_seconds: _Seconds = 2

    @property
    def server_token(self) -> str | None:
        return self.token.get_secret_value() if self.token else os.environ.get("TUNER_TOKEN")

    def outraced(self, row: Row | None) -> str | None:
        """Where an engine's own kernel is the fallback, a row that was slower than it is not used."""
        theirs = row.origin.rivals_us.get(self.rival) if row and self.rival else None
        lost = theirs and row and theirs <= (row.time_us or 0)
        return f"its row was slower than {self.rival}'s kernel" if lost else None

    @field_validator("tables", mode="before")
    @classmethod
    def _as_sources(cls, value: Any) -> Any:
        if isinstance(value, str):
            return split_sources(value)
        if isinstance(value, os.PathLike):
            value = [value]
        if not isinstance(value, list | tuple):
            return value
        return [os.fspath(each) if isinstance(each, os.PathLike) else each for each in value]

    @field_validator("tables")
    @classmethod
    def _with_sound_urls(cls, sources: tuple[str, ...]) -> tuple[str, ...]:
        for url in filter(is_url, sources):
            from tuning_tables.remote import Address

            Address.parse(url)
        return sources

    @field_validator("on_miss", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("log", mode="before")
    @classmethod
    def _as_level(cls, value: Any) -> Any:
        word = str(value).strip().lower()
        return None if value is None else _LOG_WORDS.get(word, word)

    @field_validator("miss_file", "cache_dir")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()


def read_settings(options: Mapping[str, Any]) -> Settings:
    """The environment's settings, with `options` over them."""
    if unknown := options.keys() - Settings.model_fields.keys():
        raise InputError(f"unknown option {min(unknown)!r}; choose from {', '.join(Settings.model_fields)}")
    found = {name: text for name in Settings.model_fields if (text := os.environ.get(f"DISPATCH_{name.upper()}"))}
    try:
        settings = Settings.model_validate(found | dict(options))
    except ValidationError as error:
        if not options and found.get("disable", "").strip().lower() in _YES:
            return Settings(disable=True)  # the off switch works whatever else is mistyped
        name, _, cause = explain(error).partition(":")
        raise InputError(f"{name if name in options else f'DISPATCH_{name.upper()}'}:{cause}") from None
    if any(map(is_url, settings.tables)) and not settings.disable:
        from tuning_tables.remote import check_token

        check_token(settings.server_token or "")
    return settings
