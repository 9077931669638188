"""What the tables would save on a model in an engine, with no card."""

import shlex
from collections.abc import Iterable, Sequence
from typing import Literal

from pydantic import BaseModel, Field

from .buckets import DECODE_UP_TO
from .catalog import Entry
from .devices import DEFAULT_DEVICE, KNOWN_LIMITS, KNOWN_PEAKS, Peaks, device_slug
from .errors import InputError
from .keys import dims_argument, is_chained
from .lookup import Index, Match
from .models.quantisation import format_of
from .ops import Op, Problem, dims_fault, gated_op
from .plugin_support import as_served_by_default
from .policy import as_called, choose_in_engine, stays_with_engine
from .rivals import TORCH_OPS, rival_us, speedup_over
from .rows import OriginKind
from .small_kernels import saved_before_us
from .workload import FEWER_EXPERTS, HEAD, LATENT_KV, OtherFormat, Shape, Workload, untunable_reason

DEFAULT_MS = (1, 16, 64, 2048)
MAX_MS = 32
MAX_SHAPES = 200
_ROOFLINE_SHARE, _LAUNCH_US = 0.85, 3.0
"""A product that was never timed is taken to reach this share of its roofline, after this much to start."""

Status = Literal["hit", "slower", "untuned", "not served"]


class Timing(BaseModel):
    """One call of a layer in one step."""

    m: int = Field(description="Of the step.")
    status: Status = Field(description="With `slower`, our best row lost to the engine's kernel, which stays in use.")
    measured: bool = Field(description="Whether both times come from a race on this device at this M.")
    rival_us: float
    ours_us: float
    table: str | None = None
    fused: bool = Field(False, description="The times are of fusion's rows, and so include small kernels beside it.")


class Layer(BaseModel):
    label: str
    op: Op
    n: int
    k: int
    dims: dict[str, int] = Field(
        {}, description="For a layer of experts: experts, top_k and global_experts. For LoRA, its adapters."
    )
    calls: int = Field(description="In each step of the first rank. All of a layer's experts are one call.")
    timings: list[Timing]
    format: str | None = Field(None, description="The weight's number format, where no op has it. `op` is then bf16.")


class Step(BaseModel):
    """The sums over a step's products. Attention and communication are not in them."""

    m: int
    phase: Literal["decode", "prefill"]
    calls: int
    hits: int
    rival_us: float = Field(description="With `saved_small_kernels_us`, which the engine spends and we do not.")
    ours_us: float
    saved_us: float = Field(description="`rival_us` less `ours_us`, and the sum of the three parts that follow.")
    saved_measured_us: float
    saved_estimated_us: float
    saved_small_kernels_us: float = Field(description="Between the products, by fusion. It is always estimated.")
    measured_share: float = Field(description="Of `rival_us`.")

    def whole_microseconds(self) -> tuple[int, ...]:
        """Return the six times in the order of their fields, rounded so that they still add up."""
        parts = [round(each) for each in (self.saved_measured_us, self.saved_estimated_us, self.saved_small_kernels_us)]
        return round(self.ours_us) + sum(parts), round(self.ours_us), sum(parts), *parts


class Estimate(BaseModel):
    model: str
    engine: str
    device: str
    layers: list[Layer]
    steps: list[Step]
    skipped: dict[str, int] = Field(description="Layers that are in no sum, by cause.")
    notes: list[str]
    command: str | None = Field(description="Tunes what is untuned.")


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
    """For a workload that names its engine. `model_options` are the words that name it to `tuner sweep`.

    With `fusion`, Hopper and one rank, chained and gated rows come first, as they do in an engine.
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
    timer = _Timer(tuple(entries), device, engine, ep, fusion)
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
        command=_command(layers, workload, engine, model_options),
    )


def _layer(shape: Shape, timings: list[Timing], number_format: str | None = None) -> Layer:
    calls = shape.count // (shape.experts or 1) if shape.is_one_expert else shape.count
    return Layer(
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
    """In decode, engines fold latent attention's up-projection into the attention itself."""
    return shape.label != LATENT_KV or m > DECODE_UP_TO


def _problem(shape: Shape, op: Op, m: int) -> Problem:
    """In prefill, the head sees only the last token."""
    return Problem(op, 1 if shape.label == HEAD and m > DECODE_UP_TO else m, shape.n, shape.k, shape.weight.dims)


class _Timer:
    def __init__(self, entries: Sequence[Entry], device: str, engine: str, ep: int, fusion: bool) -> None:
        self._serving, self._any = Index(entries, device, rival=engine), Index(entries, device)
        self._device, self._engine, self._ep, self._peaks = device, engine, ep, KNOWN_PEAKS[device]
        self._fusion, self._arch = fusion, KNOWN_LIMITS[device].arch

    def time(self, shape: Shape, own_op: Op | None, m: int) -> Timing:
        """`own_op` is that of a dense layer at this M, where it is not the usual one."""
        op = shape.op if shape.experts else own_op or shape.op
        problem = _problem(shape, op, m)
        timing = self._by_roofline(shape, problem, m, self._peaks)
        if shape.is_one_expert or untunable_reason(shape):
            return timing
        gemm = self._by_rows(problem, timing)
        gated = gated_op(op) if self._fusion and shape.is_gate_up else None
        return self._with_gate(problem._replace(op=gated), gemm) if gated else gemm

    def time_other(self, other: OtherFormat, m: int) -> Timing:
        """Time a weight that has no op as a 16-bit GEMM that moves fewer bytes, in proportion to its bits."""
        peaks = self._peaks._replace(bytes_per_us=self._peaks.bytes_per_us * 16 / other.bits)
        return self._by_roofline(other.shape, _problem(other.shape, other.shape.op, m), m, peaks)

    def _by_roofline(self, shape: Shape, problem: Problem, m: int, peaks: Peaks) -> Timing:
        floor = self._experts_floor(shape, problem, peaks) if shape.is_one_expert else peaks.floor_us(problem)
        modelled = round(floor / _ROOFLINE_SHARE + _LAUNCH_US, 2)
        return Timing(m=m, status="not served", measured=False, rival_us=modelled, ours_us=modelled)

    def _with_gate(self, gated: Problem, product: Timing) -> Timing:
        """A 16-bit gated row has raced our own product and not the engine's, so its gain adds to that product's."""
        whole = self._by_rows(gated, product)
        if whole.status != "hit":
            return product
        whole.fused = True
        if gated.op in TORCH_OPS:
            whole.rival_us = round(whole.rival_us + product.rival_us - product.ours_us, 2)
            whole.measured &= product.measured
        return whole

    def _by_rows(self, problem: Problem, modelled: Timing) -> Timing:
        choice = choose_in_engine(self._serving, as_called(problem.weight, chained=self._fusion), problem.m)
        decision = choice.decision
        timing = modelled.model_copy(update={"fused": is_chained(choice.weight.dims), "table": decision.table})
        timing.status = "slower" if stays_with_engine(self._serving, choice) else "hit" if decision.hit else "untuned"
        matches = decision.matches or self._any.decide(choice.weight, problem.m).matches
        if raced := next((match for match in matches if speedup_over(match.row, self._engine, self._arch)), None):
            theirs, ours, timing.measured = self._from_race(raced, problem)
            timing.rival_us, timing.ours_us = round(theirs, 2), round(ours if timing.status == "hit" else theirs, 2)
        return timing

    def _from_race(self, match: Match, problem: Problem) -> tuple[float, float, bool]:
        """A race at another M, or on another card, is scaled by the rooflines."""
        row, device = match.row, match.entry.table.device
        raced = row.problem._replace(n=problem.n, k=problem.k)
        scale = self._peaks.floor_us(problem) / KNOWN_PEAKS.get(device, self._peaks).floor_us(raced)
        ours = (row.time_us or 0) * scale
        exact = raced.m == problem.m and device == self._device and not row.is_wildcard
        real = row.origin.kind is OriginKind.MEASURED and rival_us(row, self._engine, self._arch) is not None
        return ours * (speedup_over(row, self._engine, self._arch) or 1), ours, exact and real

    def _experts_floor(self, shape: Shape, problem: Problem, peaks: Peaks) -> float:
        """Tokens are taken to go to all experts alike."""
        held = shape.experts or 1
        chance = min((shape.top_k or 1) / (held * self._ep), 1)
        used = held * (1 - (1 - chance) ** problem.m)
        return used and used * peaks.floor_us(problem._replace(m=round(problem.m * chance * held / used)))


def _step(layers: Sequence[Layer], m: int, peaks: Peaks, fuses_small_kernels: bool) -> Step:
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


def _command(layers: Sequence[Layer], workload: Workload, engine: str, model_options: Sequence[str]) -> str | None:
    """Weights are named one by one where that spares the sweep some work, or where the model has no name."""
    untuned = [layer for layer in layers if any(timing.status == "untuned" for timing in layer.timings)]
    if not untuned:
        return None
    dense = [layer for layer in untuned if not layer.dims]
    ops, weights = dict.fromkeys(each.op for each in dense), dict.fromkeys(f"{each.n}x{each.k}" for each in dense)
    sweeps = [("--weight", ",".join(weights), "--op", ",".join(ops))] if dense else []
    sweeps_of_experts = [
        ("--weight", f"{each.n}x{each.k}", "--op", each.op, "--dims", dims_argument(tuple(each.dims.items())))
        for each in untuned
        if each.dims
    ]
    served = sum(any(timing.status != "not served" for timing in layer.timings) for layer in layers)
    # With --weight, the engine would be taken to call another op for these.
    special = any(
        shape.m or (shape.op.is_fp8 and format_of(shape.op).ops(engine) != (shape.op,)) for shape in workload.shapes
    )
    if model_options and ((special and dense) or len(ops) * len(weights) + len(sweeps_of_experts) >= served):
        return shlex.join(["tuner", "sweep", *model_options, "--engine", engine])
    named = (("tuner", "sweep", *words, "--name", workload.name) for words in (*sweeps, *sweeps_of_experts))
    return " && ".join(shlex.join([*words, "--engine", engine]) for words in named)
