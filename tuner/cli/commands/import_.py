"""`tuner import`: reading tables from another format."""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from tuning_tables import InputError, WeightKey
from tuning_tables.file_formats import import_tables
from tuning_tables.file_formats.engine_moe.names import FileName
from tuning_tables.table import check_name

from .. import options, table_folder
from ..output import JsonFlag, note, print_json, say

_MOST_CAUSES = 5


def command(
    file: Annotated[
        Path, typer.Argument(help="A file from `tuner export`, MAX's page or source, or an engine's MoE config file.")
    ],
    op: options.Ops = None,
    device: options.Device = None,
    out: table_folder.Out = None,
    name: Annotated[str | None, typer.Option(help="Another name, where the file holds one table.")] = None,
    skip_illegal: Annotated[bool, typer.Option("--skip-illegal", help="Leave out rows that cannot run.")] = False,
    replace: table_folder.Replace = False,
    as_json: JsonFlag = False,
    model: Annotated[str | None, typer.Option(help="For an engine's MoE config file: the model.")] = None,
    engine: options.Engine = None,
) -> None:
    """Read tables from another format, and merge them into a folder.

    MAX's FP8 rows become fp8_tensor and fp8_row rows for h100-sxm, unless --op and --device say otherwise. They
    are used only when DISPATCH_TABLES names their table. An engine's MoE configs become starting points for sweeps.

    \b
    Examples:
      tuner import dispatch.mojo --out tables
      tuner import llama_8b_fp8.parquet
      tuner import 'E=8,N=7168,device_name=NVIDIA_L40S.json' --model mistralai/Mixtral-8x7B-v0.1 --engine vllm
    """
    from ...workloads.expert_files import ExpertCounts, MoeLayerFinder

    ops = options.parse_ops(op)

    def find_layer(file_name: FileName) -> WeightKey:
        key, doubts = MoeLayerFinder(engine, ops).find(file_name, model or "", ExpertCounts())
        note(*doubts)
        return key

    finder = None if model is None else find_layer
    tables, left_out = import_tables(file, ops=ops, device=device, skip_illegal=skip_illegal, find_layer=finder)
    if name is not None:
        if len(tables) > 1:
            raise InputError(f"--name needs one table, and the file holds {', '.join(each.name for each in tables)}")
        tables = (dataclasses.replace(tables[0], name=check_name(name)),)
    written = [
        {"name": table.name, "device": table.device, "rows": len(table.rows), "path": str(path)}
        for table, path in zip(tables, table_folder.store_tables(tables, out, replace), strict=True)
    ]
    for each in left_out:
        note(f"left out: {each}")
    for table in tables:
        for cause, count in Counter(row.unknown for row in table.foreign_rows).most_common(_MOST_CAUSES):
            note(f"{table.name} keeps {count} rows that this release cannot use: unknown {cause}")
    if as_json:
        print_json(written)
    else:
        verb = "written to" if replace else "merged into"
        say("\n".join(f"{each['rows']} rows {verb} {each['path']}" for each in written))
