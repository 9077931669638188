"""A model's estimate: the time of each of its layers, added up for each size of step."""

from collections.abc import Iterable, Sequence

from ..buckets import DECODE_UP_TO
from ..catalog import Entry
from ..devices import DEFAULT_DEVICE, KNOWN_LIMITS, KNOWN_PEAKS, device_slug
from ..errors import InputError
from ..ops import dims_fault
from ..plugin_support import as_served_by_default, fusion_applies
from ..workload import FEWER_EXPERTS, LATENT_KV, Shape, Workload, untunable_reason
from .forecast import Forecast, shipped_forecast
from .layer_times import LayerTimer
from .report import Estimate, LayerEstimate, Step, Timing
from .rest_of_step import DEFAULT_CONTEXT, rest_of_step_us, whole_step_us
from .summary import summary, summary_without_forecast
from .sweep_command import tuning_command
from .tuning_time import tuning_seconds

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
    context: int = DEFAULT_CONTEXT,
    forecast: Forecast | None = None,
) -> Estimate:
    """Return what our kernels would save on a workload once it is tuned. The workload must name its engine.

    `model_options` are the arguments that name the model to `tuner sweep`. With `fusion`, on Hopper and with a single
    rank, calls are chained and gate-up layers may run as gated ops, as in an engine. `context` is each request's
    tokens in the KV cache, and `forecast` replaces the shipped one.
    """
    if (device := device_slug(device)) not in KNOWN_PEAKS:
        raise InputError(f"the speed of {device} is not known; choose from {', '.join(KNOWN_PEAKS)}")
    if workload.engine is None or len(ms) > MAX_MS or len(workload.shapes) + len(workload.other_formats) > MAX_SHAPES:
        raise InputError(f"an estimate takes an engine, and at most {MAX_MS} values of M and {MAX_SHAPES} shapes")
    if not ms or context < 1:
        raise InputError("an estimate needs a value of M, and a context of 1 token or more")
    if fault := next(filter(None, (dims_fault(shape.op, shape.weight.dims) for shape in workload.shapes)), None):
        raise InputError(fault)
    ms, engine = sorted(set(ms)), workload.engine
    workload = as_served_by_default(workload, KNOWN_LIMITS[device])
    fusion = fusion and fusion_applies(KNOWN_LIMITS[device].arch, workload.tp == ep == 1 and not workload.data_parallel)
    forecast = forecast or shipped_forecast()
    has_forecast = forecast.applies_to(device)
    timer = LayerTimer(tuple(entries), device, engine, ep, fusion, forecast if has_forecast else None)
    ops_at = {(shape.n, shape.k, shape.m): shape.op for shape in workload.shapes if shape.m and not shape.experts}
    shapes = [shape for shape in workload.shapes if not shape.m]
    layers = [
        _layer(shape, [timer.time(shape, ops_at.get((shape.n, shape.k, m)), m) for m in ms if _runs(shape, m)])
        for shape in shapes
    ]
    served = list(zip(shapes, layers, strict=True))
    layers += (
        _layer(other.shape, [timer.time_other(other, m) for m in ms if _runs(other.shape, m)], other.name)
        for other in workload.other_formats
        if not other.shape.m
    )
    counted = [other.shape for other in workload.other_formats]
    causes = dict.fromkeys(filter(None, map(untunable_reason, (*workload.shapes, *counted))))
    steps = []
    for m in ms:
        calls = ((shape, layer.calls, each) for shape, layer in served for each in layer.timings if each.m == m)
        small_kernels_us = sum(count * timer.saved_by_fusion_us(shape, each) for shape, count, each in calls)
        has_gain = has_forecast and m <= DECODE_UP_TO
        rest_us = rest_of_step_us(workload, m, context, KNOWN_PEAKS[device]) if has_gain else None
        steps.append(_step(layers, m, small_kernels_us, rest_us))
    buckets = [weight for shape in shapes for weight in timer.untuned_buckets(shape)]
    seconds, command = tuning_seconds(buckets), tuning_command(layers, workload, engine, model_options)
    caveats = _forecast_notes(timer, served, forecast, device, workload.tp) if has_forecast else []
    return Estimate(
        summary=summary(steps, seconds if command else None) if has_forecast else summary_without_forecast(device),
        model=workload.name,
        engine=engine,
        device=device,
        layers=layers,
        steps=steps,
        skipped={cause: count for cause, count in workload.skipped.items() if cause not in causes},
        notes=[*workload.notes, *causes, *caveats],
        command=command,
        context=context,
        untuned_buckets=len(buckets),
        tuning_seconds=seconds if has_forecast else None,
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


def _step(layers: Sequence[LayerEstimate], m: int, small_kernels_us: float, rest_us: float | None) -> Step:
    """Add up one step. `rest_us` is its time outside the GEMMs, where that has a forecast."""
    calls = [(layer.calls, timing) for layer in layers for timing in layer.timings if timing.m == m]
    measured = [(count, each) for count, each in calls if each.measured]
    ours, saved_measured = sum(count * each.ours_us for count, each in calls), _saved_us(measured)
    parts = [round(each, 1) + 0.0 for each in (saved_measured, _saved_us(calls) - saved_measured, small_kernels_us)]
    rival = round(round(ours, 1) + sum(parts), 1)
    stock_us, tuned_us = (rest_us and whole_step_us(each + rest_us, m) for each in (rival, round(ours, 1)))
    return Step(
        m=m,
        phase="decode" if m <= DECODE_UP_TO else "prefill",
        calls=sum(count for count, _ in calls),
        hits=sum(count for count, each in calls if each.status == "hit"),
        rival_us=rival,
        ours_us=round(ours, 1),
        saved_us=round(sum(parts), 1),
        saved_measured_us=parts[0],
        saved_estimated_us=parts[1],
        saved_small_kernels_us=parts[2],
        measured_share=round(sum(count * each.rival_us for count, each in measured) / (rival or 1), 3),
        saved_forecast_us=round(_saved_us((count, each) for count, each in calls if each.forecast), 1),
        step_us=stock_us and round(stock_us, 1),
        gain=stock_us and tuned_us and round(stock_us / tuned_us, 3),
    )


def _saved_us(calls: Iterable[tuple[int, Timing]]) -> float:
    return sum(count * (each.rival_us - each.ours_us) for count, each in calls)


def _forecast_notes(
    timer: LayerTimer, served: Sequence[tuple[Shape, LayerEstimate]], forecast: Forecast, device: str, tp: int
) -> list[str]:
    """Return a note for each way in which the forecast reaches beyond what it was fitted to."""
    untuned = (shape for shape, layer in served if any(each.status == "untuned" for each in layer.timings))
    notes = list(dict.fromkeys(filter(None, map(timer.forecast_caveat, untuned))))
    if device != forecast.device:
        notes.append(f"the forecast was fitted on {forecast.device}, and is scaled to {device} by the rooflines")
    if tp > 1:
        notes.append("the gain assumes a time for the all-reduces, since no step has been timed on several GPUs")
    return notes
