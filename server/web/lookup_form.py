"""The overview's form that asks which row serves a problem."""

from collections.abc import Mapping
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from tuning_tables import KNOWN_LIMITS, Decision, InputError, device_slug, parse_op, policy
from tuning_tables.keys import parse_dims
from tuning_tables.misses import Miss
from tuning_tables.ops import MAX_DIMENSION

from ..channel_view import ChannelView
from ..schemas import CHANNELS, Number
from ..service import Service

BLANK = {"m": "", "n": "", "k": "", "op": "fp8_row", "device": "h100-sxm", "dims": "", "channel": "stable"}
_SIZE = TypeAdapter[int](Number)


class LookupResult(NamedTuple):
    """The answer to the form."""

    decision: Decision
    view: ChannelView
    miss: Miss
    """The problem that was asked about, as a miss, which knows the command that would tune it."""


def devices(service: Service) -> list[str]:
    return list(dict.fromkeys([*KNOWN_LIMITS, *(info.device for info in service.views["canary"].listing)]))


def look_up(service: Service, form: Mapping[str, str]) -> LookupResult:
    try:
        m, n, k = (_SIZE.validate_python(form[name]) for name in "mnk")
    except ValidationError:
        raise InputError(f"M, N and K must be whole numbers from 1 to {MAX_DIMENSION}") from None
    if form["channel"] not in CHANNELS:
        raise InputError(f"the channel must be {' or '.join(CHANNELS)}")
    if (device := device_slug(form["device"])) not in (known := devices(service)):
        raise InputError(f"there is no device {device}; the known devices are {', '.join(known[:100])}")
    problem = {"device": device, "op": parse_op(form["op"]).value, "m": m, "n": n, "k": k}
    dims = parse_dims(form["dims"])
    if taken := [name for name, _ in dims if name in Miss.model_fields]:
        raise InputError(f"{taken[0]} is no further dimension")
    miss, view = Miss.model_validate(problem | dict(dims)), service.views[form["channel"]]
    return LookupResult(policy.look_up(view.index(device), miss.weight, m), view, miss)
