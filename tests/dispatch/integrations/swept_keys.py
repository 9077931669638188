"""The keys that `tuner sweep --model` plans, and those that a plugin asks the tables for."""

from dispatch.runtime import state
from tests.builders import H100
from tests.dispatch.integrations.rows import tune
from tuner.cli.sweep_plan import SweepPlan
from tuner.cli.workload_options import WorkloadOptions
from tuning_tables import Op
from tuning_tables.workload import Shape, untunable_reason


def planned_keys(folder, installed=(), fusion=None, **options):
    source = WorkloadOptions(str(folder), **options)
    return {shape.weight for shape in SweepPlan(source, source.load(), fusion).on(H100, installed).shapes}


def tune_adapters(keys, engine):
    """A plugin takes a LoRA layer over only if it has a row."""
    for key in keys:
        if Op(key.op).is_lora:
            tune([(key.op, key.n, key.k)], engine, dims=key.dims)


def watch_lookups(monkeypatch):
    """Return a set that gains the key of each later call which a row could serve. An engine's own config is no call."""
    asked, choose = set(), state.Runtime.choose

    def watched(runtime, device, weight, m):
        dims = dict(weight.dims)
        if "engine" not in dims and not untunable_reason(Shape(Op(weight.op), weight.n, weight.k, **dims)):
            asked.add(weight)
        return choose(runtime, device, weight, m)

    monkeypatch.setattr(state.Runtime, "choose", watched)
    return asked
