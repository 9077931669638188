"""The options of `configure`. Each is also read from the environment, as DISPATCH_ and its name in capitals."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from tuning_tables import InputError
from tuning_tables.catalog import is_url, split_sources
from tuning_tables.codec import explain
from tuning_tables.files import expanded
from tuning_tables.policy import OnMiss

from .logs import warn_once

_AbsolutePath = Annotated[Path, AfterValidator(lambda path: expanded(path).absolute())]
_YES, _NO = ("1", "true", "on", "yes"), ("0", "false", "no")
_LOG_WORDS = dict.fromkeys(_YES, "info") | dict.fromkeys(_NO, "off") | {"warn": "warning"}
_SERVER_OPTIONS = {"switch", "token", "poll_seconds", "startup_seconds"}


def _as_word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _as_level(value: Any) -> Any:
    word = _as_word(str(value))
    return None if value is None else _LOG_WORDS.get(word, word)


def _as_sources(value: Any) -> Any:
    if isinstance(value, str):
        return split_sources(value)
    if isinstance(value, os.PathLike):
        value = [value]
    if not isinstance(value, list | tuple):
        return value
    return [os.fspath(each) if isinstance(each, os.PathLike) else each for each in value]


class _OffSwitch(BaseSettings):
    """The `disable` option alone, so that DISPATCH_DISABLE works even when another variable is invalid."""

    model_config = SettingsConfigDict(
        env_prefix="DISPATCH_", env_ignore_empty=True, enable_decoding=False, populate_by_name=True, frozen=True
    )

    disable: Annotated[bool, BeforeValidator(_as_word)] = False


class Settings(_OffSwitch):
    """The dispatcher's options. docs/dispatch.md gives the meaning of each."""

    tables: Annotated[tuple[str, ...], BeforeValidator(_as_sources)] = ()
    on_miss: Annotated[OnMiss, BeforeValidator(_as_word)] = "torch"
    batch_invariant: bool = False
    allow_replayed: bool = False
    background_compile: bool = False
    fusion: bool = True
    graph_tokens: Annotated[int, Field(ge=0, le=1 << 16)] | None = None
    stream_hold_ms: Annotated[float, Field(ge=0, le=1000)] = 50
    tune: Annotated[bool, BeforeValidator(_as_word)] = True
    tune_seconds: Annotated[float, Field(ge=10, le=3600)] | None = None
    rival: str | None = None
    model: str | None = None
    switch: Annotated[Literal["on", "off"] | None, BeforeValidator(_as_word)] = None
    log: Annotated[Literal["off", "error", "warning", "info", "debug"] | None, BeforeValidator(_as_level)] = None
    miss_file: _AbsolutePath | None = None
    cache_dir: _AbsolutePath | None = None
    token: SecretStr | None = Field(None, validation_alias=AliasChoices("DISPATCH_TOKEN", "TUNER_TOKEN"))
    poll_seconds: Annotated[float, Field(ge=0.05, le=86400)] = 30
    startup_seconds: Annotated[float, Field(ge=0, le=86400)] = 2

    @property
    def server_token(self) -> str | None:
        return self.token.get_secret_value() if self.token else None


def read_settings(options: Mapping[str, Any]) -> Settings:
    """Return the environment's settings, overridden by `options`. Raises InputError for an invalid one.

    The first GEMM call reads the environment, so an invalid variable for the table server only gives a warning.
    """
    if unknown := options.keys() - Settings.model_fields.keys():
        raise InputError(f"unknown option {min(unknown)!r}; choose from {', '.join(Settings.model_fields)}")
    try:
        settings = Settings(**options)
    except ValidationError as error:
        with suppress(ValidationError):
            if not options and _OffSwitch().disable:
                return Settings.model_construct(disable=True)
        place, _, cause = explain(error).partition(":")
        name = place.partition(".")[0].removeprefix("DISPATCH_").lower()
        if name in options:
            raise InputError(f"{name}:{cause}") from None
        if name not in _SERVER_OPTIONS:
            raise InputError(f"DISPATCH_{name.upper()}:{cause}") from None
        warn_once(f"DISPATCH_{name.upper()} is ignored:{cause}")
        return read_settings({**options, name: Settings.model_fields[name].default})
    if urls := list(filter(is_url, settings.tables)):
        from tuning_tables.remote import Address, check_token

        for url in urls if "tables" in options else ():
            Address.parse(url)
        if "token" in options and not settings.disable:
            check_token(settings.server_token or "")
    return settings
