"""The overview's form that asks which row serves a problem."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from tuning_tables import KNOWN_LIMITS, Decision, InputError, Op, WeightKey, device_slug, parse_op, policy
from tuning_tables.keys import DIMENSIONS, ENGINES, canonical_dims, parse_dims
from tuning_tables.misses import Miss
from tuning_tables.ops import MAX_DIMENSION, dims_fault

from ..channel_view import ChannelView
from ..schemas import CHANNELS, Number
from ..service import Service

FIELDS = [name for name, kind in DIMENSIONS.items() if kind is int and name != "fallback"]
"""The dimensions that the form has a field for. It shows those that the chosen op takes, and ignores the others."""
BLANK = dict.fromkeys(("m", "n", "k", "engine", *FIELDS), "")
BLANK |= {"op": "fp8_row", "device": "h100-sxm", "channel": "stable"}
_SIZE = TypeAdapter[int](Number)


class LookupResult(NamedTuple):
    """The answer to the form."""

    decision: Decision
    view: ChannelView
    miss: Miss
    """The problem that was asked about, as a miss, which knows the command that would tune it."""


@cache
def fields_of(op: Op) -> list[str]:
    """Return the fields that an op takes: those that it accepts beside the ones that it needs."""
    needed = dict(parse_dims(op.family.example_dims))

    def accepts(name: str) -> bool:
        return any(not dims_fault(op, canonical_dims({name: value} | needed)) for value in (1, 32, 1024))

    return [name for name in FIELDS if name in op.dimensions and accepts(name)]


def devices(service: Service) -> list[str]:
    return list(dict.fromkeys([*KNOWN_LIMITS, *(info.device for info in service.views["canary"].listing)]))


def look_up(service: Service, form: Mapping[str, str]) -> LookupResult:
    op = parse_op(form["op"])
    sizes = {name: _size(form, name) for name in ("m", "n", "k")}
    dims = canonical_dims({name: _size(form, name) for name in fields_of(op) if form[name].strip()})
    if fault := dims_fault(op, dims):
        raise InputError(fault)
    if form["channel"] not in CHANNELS or form["engine"] not in ("", *ENGINES):
        raise InputError(f"the channel must be {' or '.join(CHANNELS)}, and any engine {' or '.join(ENGINES)}")
    if (device := device_slug(form["device"])) not in (known := devices(service)):
        raise InputError(f"there is no device {device}; the known devices are {', '.join(known[:100])}")
    view, weight = service.views[form["channel"]], WeightKey(op.value, sizes["n"], sizes["k"], dims=dims)
    choice = policy.choose_in_engine(view.index(device, engine=form["engine"] or None), weight, sizes["m"])
    return LookupResult(choice.decision, view, Miss.of(choice.weight, device=device, m=sizes["m"]))


def _size(form: Mapping[str, str], name: str) -> int:
    try:
        return _SIZE.validate_python(form[name])
    except ValidationError:
        what = "M, N and K must be whole numbers" if len(name) == 1 else f"{name} must be a whole number"
        raise InputError(f"{what} from 1 to {MAX_DIMENSION}") from None
