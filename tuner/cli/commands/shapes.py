"""`tuner shapes`."""

from pathlib import Path
from typing import Annotated

import typer

from .. import options
from ..output import JsonFlag, note_skipped, print_grid, print_json


def command(
    file: Annotated[Path | None, typer.Argument(help="A shape list or a log.")] = None,
    model: options.Model = None,
    tp: options.Tp = None,
    unfused: options.Unfused = False,
    op: options.Ops = None,
    as_json: JsonFlag = False,
) -> None:
    """List the products of a model or a file, as a sweep would tune them.

    A file may be a table of M, N and K (CSV, TSV, JSON or Parquet), a TunableOp file, an AITER list, a vLLM config,
    a cuBLASLt log or a miss file.

    \b
    Examples:
      tuner shapes --model llama-405b-fp8 --op fp8_row
      tuner shapes --model Qwen/Qwen3-32B --tp 2 --json
      tuner shapes gemms.csv --op bf16
    """
    workload = options.load_workload(model=model, tp=tp, unfused=unfused, file=file, ops=options.parse_ops(op))
    if as_json:
        print_json([shape.to_json() for shape in workload.shapes])
    else:
        cells = ((each.op, each.m, each.n, each.k, each.count, each.label) for each in workload.shapes)
        print_grid(("op", "M", "N", "K", "count", "layers"), cells)
    note_skipped(workload.skipped)
