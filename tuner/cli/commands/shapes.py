"""`tuner shapes`: listing a workload's GEMMs."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from tuning_tables.workload import Shape, untunable_reason

from .. import options
from ..output import JsonFlag, note_skipped, op_text, print_grid, print_json


def command(
    files: Annotated[list[Path] | None, typer.Argument(help="Shape lists, logs or folders of them.")] = None,
    model: options.Model = None,
    tp: options.Tp = None,
    ep: options.Ep = None,
    redundant_experts: options.RedundantExperts = 0,
    quantization: options.Quantization = None,
    engine: options.Engine = None,
    unfused: options.Unfused = False,
    op: options.Ops = None,
    format: options.ListFormat = None,
    lora_rank: options.LoraRank = None,
    loras: options.Loras = None,
    lora: options.LoraFolders = None,
    as_json: JsonFlag = False,
) -> None:
    """List the GEMMs of a model or of files. For a model, a sweep adds the rows that the plugins use.

    A file's format is told from its content. --format names it instead: csv (with the columns M, N and K, as AITER's
    lists), json, jsonl, parquet, tunableop, hipblaslt, cublaslt-log, profiler, vllm-config, engine-log or misses.

    \b
    Examples:
      tuner shapes --model llama-405b-fp8 --op fp8_row
      tuner shapes --model Qwen/Qwen3-32B --tp 2 --json
      tuner shapes --model Qwen/Qwen3-235B-A22B-FP8 --tp 8 --ep 8 --engine vllm
      tuner shapes gemms.csv --op bf16
      tuner shapes tunableop_untuned*.csv traces/
    """
    from ..workload_options import WorkloadOptions

    workload = WorkloadOptions.among(locals() | {"shapes": files}).load()
    if as_json:
        print_json([shape.to_json() for shape in workload.shapes])
    else:
        cells = ((op_text(each.weight), each.m, each.n, each.k, each.count, _layers(each)) for each in workload.shapes)
        print_grid(("op", "M", "N", "K", "count", "layers"), cells)
    unserved = (Counter({cause: shape.count}) for shape in workload.shapes if (cause := untunable_reason(shape)))
    note_skipped(sum(unserved, Counter(workload.skipped)))


def _layers(shape: Shape) -> str:
    return f"{shape.label} ({shape.experts} experts, top {shape.top_k or '?'})" if shape.is_one_expert else shape.label
