"""Turning the options of `shapes`, `sweep`, `renew`, `bench` and `estimate` into a workload."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from tuning_tables import InputError, Op
from tuning_tables.families import Adapters
from tuning_tables.lora_workload import with_adapters
from tuning_tables.models.serving import as_called_by
from tuning_tables.workload import Shape, Workload

from ..workloads import from_files, from_model
from ..workloads.peft import lora_targets, named_adapters
from .options import dimension, dims_for, parse_ops, words
from .output import note

_ONE_WORKLOAD = "name one workload, such as --model llama-8b-fp8 or a shape list; see --help"


@dataclass
class WorkloadOptions:
    """The options that name a workload. Each field has the name of the commands' parameter that sets it."""

    model: str | None = None
    tp: int | None = None
    ep: int | None = None
    redundant_experts: int = 0
    quantization: str | None = None
    unfused: bool = False
    engine: str | None = None
    shapes: Sequence[Path] | None = None
    format: str | None = None
    weight: Sequence[str] | None = None
    dims: str | None = None
    op: Sequence[str] | None = None
    lora_rank: int | None = None
    loras: int | None = None
    lora: Sequence[Path] | None = None

    @classmethod
    def among(cls, parameters: Mapping[str, Any]) -> Self:
        """Pick the options out of a command's parameters. Those that the command lacks keep their defaults."""
        return cls(**{each.name: parameters[each.name] for each in fields(cls) if each.name in parameters})

    @cached_property
    def ops(self) -> list[Op]:
        return parse_ops(self.op)

    @cached_property
    def adapters(self) -> Adapters | None:
        return named_adapters(self.lora_rank, self.loras, self.lora, self.engine)

    @property
    def names_weights(self) -> bool:
        """Whether any option was given that says which weights to use."""
        return any((self.model, self.shapes, self.format, self.weight, self.dims, self._splits_a_model))

    @property
    def _splits_a_model(self) -> bool:
        return (self.tp, self.ep, self.quantization) != (None,) * 3 or self.unfused or bool(self.redundant_experts)

    def load(self, *, quiet: bool = False) -> Workload:
        """Return the workload, and print its notes unless `quiet`. Raise InputError if the options conflict."""
        adapters, workload = self.adapters, self._read()
        if self.engine and not workload.engine:
            workload = as_called_by(self.engine, workload)
        if adapters:
            workload = with_adapters(workload, adapters)
        if not quiet:
            note(*workload.notes)
        return workload

    def _read(self) -> Workload:
        model, files, ops = self.model, self.shapes, self.ops
        if (model is not None or bool(files)) == bool(self.weight):
            raise InputError(_ONE_WORKLOAD)
        if (model is None or files) and self._splits_a_model:
            others = ", and not with a shape list" * bool(files)
            raise InputError(f"--quantization, --tp, --ep, --redundant-experts and --unfused go with --model{others}")
        if self.dims is not None and not self.weight:
            raise InputError("--dims goes with --weight")
        if self.format is not None and not files:
            raise InputError("--format goes with a shape list")
        if files:
            workload = from_files(files, ops=ops, format=self.format, model=model, engine=self.engine)
            if model is not None and not any(shape.engine for shape in workload.shapes):
                raise InputError(f"{_ONE_WORKLOAD}. --model goes with a list only if that names an engine's MoE files")
            return workload
        if model is not None:
            passed_on = ("tp", "ep", "unfused", "engine", "quantization", "redundant_experts")
            serving = {name: getattr(self, name) for name in passed_on}
            return from_model(model, ops=ops, lora_targets=lora_targets(self.lora, self.engine), **serving)
        if not ops:
            raise InputError("--weight needs --op, such as --op fp8_row")
        sizes = (word.lower().partition("x")[::2] for word in words(self.weight, "--weight"))
        pairs = [(dimension(n, "N in --weight NxK"), dimension(k, "K in --weight NxK")) for n, k in sizes]
        shapes = (Shape(op, n, k, **dict(dims_for(op, self.dims))) for n, k in pairs for op in ops)
        return Workload("weights", tuple(shapes))
