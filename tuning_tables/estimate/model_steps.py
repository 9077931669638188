"""A model's estimate: the time of each of its layers, added up for each size of step."""

from collections.abc import Iterable, Sequence

from ..buckets import DECODE_UP_TO
from ..catalog import Entry
from ..devices import DEFAULT_DEVICE, KNOWN_LIMITS, KNOWN_PEAKS, Peaks, device_slug
from ..errors import InputError
from ..ops import dims_fault
from ..plugin_support import as_served_by_default
from ..workload import FEWER_EXPERTS, HEAD, LATENT_KV, Shape, Workload, untunable_reason
from .layer_times import LayerTimer
from .report import Estimate, LayerEstimate, Step, Timing
from .small_kernels import saved_before_us
from .sweep_command import tuning_command

DEFAULT_MS = (1, 16, 64, 2048)
MAX_MS = 32
MAX_SHAPES = 200


def estimate(
    workload: Workload,
    entries: Iterable[Entry],
    device: str = DEFAULT_DEVICE,
    ms: Sequence[int] = DEFAULT_MS,
    *,
    ep: int = 1,
    model_options: Sequence[str] = (),
    fusion: bool = True,
) -> Estimate:
    """Return what the tables would save on a workload, which must name its engine.

    `model_options` are the arguments that name the model to `tuner sweep`. With `fusion`, Hopper and one rank, calls
    are chained and gate-up layers may run as gated ops, as in an engine.
    """
    if (device := device_slug(device)) not in KNOWN_PEAKS:
        raise InputError(f"the speed of {device} is not known; choose from {', '.join(KNOWN_PEAKS)}")
    if workload.engine is None or len(ms) > MAX_MS or len(workload.shapes) + len(workload.other_formats) > MAX_SHAPES:
        raise InputError(f"an estimate takes an engine, and at most {MAX_MS} values of M and {MAX_SHAPES} shapes")
    if fault := next(filter(None, (dims_fault(shape.op, shape.weight.dims) for shape in workload.shapes)), None):
        raise InputError(fault)
    ms, engine = sorted(set(ms)), workload.engine
    workload = as_served_by_default(workload, KNOWN_LIMITS[device])
    fusion = fusion and workload.tp == ep == 1 and KNOWN_LIMITS[device].arch == 90
    timer = LayerTimer(tuple(entries), device, engine, ep, fusion)
    fuses_small_kernels = fusion and engine == "vllm"
    ops_at = {(shape.n, shape.k, shape.m): shape.op for shape in workload.shapes if shape.m and not shape.experts}
    layers = [
        _layer(shape, [timer.time(shape, ops_at.get((shape.n, shape.k, m)), m) for m in ms if _runs(shape, m)])
        for shape in workload.shapes
        if not shape.m
    ]
    layers += (
        _layer(other.shape, [timer.time_other(other, m) for m in ms if _runs(other.shape, m)], other.name)
        for other in workload.other_formats
        if not other.shape.m
    )
    counted = [other.shape for other in workload.other_formats]
    causes = dict.fromkeys(filter(None, map(untunable_reason, (*workload.shapes, *counted))))
    return Estimate(
        model=workload.name,
        engine=engine,
        device=device,
        layers=layers,
        steps=[_step(layers, m, KNOWN_PEAKS[device], fuses_small_kernels) for m in ms],
        skipped={cause: count for cause, count in workload.skipped.items() if cause not in causes},
        notes=[*workload.notes, *causes],
        command=tuning_command(layers, workload, engine, model_options),
    )


def _layer(shape: Shape, timings: list[Timing], number_format: str | None = None) -> LayerEstimate:
    calls = shape.count // (shape.experts or 1) if shape.is_one_expert else shape.count
    return LayerEstimate(
        label=shape.label,
        op=shape.op,
        n=shape.n,
        k=shape.k,
        dims=dict(shape.weight.dims),
        calls=0 if shape.label == FEWER_EXPERTS else calls,
        timings=timings,
        format=number_format,
    )


def _runs(shape: Shape, m: int) -> bool:
    """Return whether a layer runs in a step. In decode, engines fold latent attention's up-projection away."""
    return shape.label != LATENT_KV or m > DECODE_UP_TO


def _step(layers: Sequence[LayerEstimate], m: int, peaks: Peaks, fuses_small_kernels: bool) -> Step:
    calls = [(layer, timing) for layer in layers for timing in layer.timings if timing.m == m]
    rival, ours = (sum(layer.calls * getattr(each, side) for layer, each in calls) for side in ("rival_us", "ours_us"))
    measured = [(layer.calls, each) for layer, each in calls if each.measured]
    saved_measured = sum(count * (each.rival_us - each.ours_us) for count, each in measured)
    hits = [layer for layer, each in calls if each.status == "hit"]
    fused = [layer for layer in hits if fuses_small_kernels and not layer.dims and layer.label != HEAD]
    small_kernels_us = sum(layer.calls * saved_before_us(layer.op, m, layer.k, peaks) for layer in fused)
    parts = [round(each, 1) + 0.0 for each in (saved_measured, rival - ours - saved_measured, small_kernels_us)]
    return Step(
        m=m,
        phase="decode" if m <= DECODE_UP_TO else "prefill",
        calls=sum(layer.calls for layer, _ in calls),
        hits=sum(layer.calls for layer in hits),
        rival_us=round(round(ours, 1) + sum(parts), 1),
        ours_us=round(ours, 1),
        saved_us=round(sum(parts), 1),
        saved_measured_us=parts[0],
        saved_estimated_us=parts[1],
        saved_small_kernels_us=parts[2],
        measured_share=round(
            sum(count * each.rival_us for count, each in measured) / (rival + small_kernels_us or 1), 3
        ),
    )
