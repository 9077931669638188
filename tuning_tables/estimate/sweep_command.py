"""The `tuner sweep` command that tunes what an estimate found untuned."""

import shlex
from collections.abc import Sequence

from ..keys import dims_argument
from ..models.quantisation import format_for_op
from ..workload import Workload
from .report import LayerEstimate


def tuning_command(
    layers: Sequence[LayerEstimate], workload: Workload, engine: str, model_options: Sequence[str]
) -> str | None:
    """Return the command that tunes the untuned layers, or None if there are none.

    It names weights one by one where that spares the sweep some work, or where the model has no name.
    """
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
        shape.m or (shape.op.is_fp8 and format_for_op(shape.op).ops(engine) != (shape.op,)) for shape in workload.shapes
    )
    if model_options and ((special and dense) or len(ops) * len(weights) + len(sweeps_of_experts) >= served):
        return shlex.join(["tuner", "sweep", *model_options, "--engine", engine])
    named = (("tuner", "sweep", *words, "--name", workload.name) for words in (*sweeps, *sweeps_of_experts))
    return " && ".join(shlex.join([*words, "--engine", engine]) for words in named)
