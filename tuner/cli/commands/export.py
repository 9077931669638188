"""`tuner export`: writing a table in another format."""

from pathlib import Path
from typing import Annotated

import typer

from tuning_tables import InputError
from tuning_tables.file_formats import export_table
from tuning_tables.file_formats.engine_moe import ENGINE_FORMATS, engine_files
from tuning_tables.files import expanded, write_atomically

from .. import options
from ..engine_files import write_engine_files
from ..output import note, say

_HINT = "`tuner sweep --max-compatible` searches only what MAX can express."
_FORMATS = "mojo, parquet, csv, json, vllm-moe or sglang-moe; by default as --out ends."


def command(
    table: options.TableName,
    out: Annotated[Path, typer.Option(help="The file to write; for an engine's format, the folder.")],
    format: Annotated[str | None, typer.Option(help=_FORMATS)] = None,
    device: options.Device = None,
    op: options.Ops = None,
) -> None:
    """Write a table in another format. Mojo leaves some rows out, and names each.

    vllm-moe and sglang-moe write the files from which that engine reads the configs of its own MoE kernel.

    \b
    Examples:
      tuner export llama_8b_fp8 --format parquet --out llama_8b_fp8.parquet
      tuner export max_llama_405b_fp8 --format mojo --out rows.mojo
      tuner export qwen3_30b_a3b_fp8 --format vllm-moe --out moe_configs
    """
    entry, ops = options.open_table(table, device), options.parse_ops(op)
    chosen, out = entry.table.only(ops), expanded(out)
    if ops and not chosen.rows:
        raise InputError(f"{chosen.name} has no rows for {', '.join(ops)}")
    if engine := ENGINE_FORMATS.get((format or "").strip().lower().replace("_", "-")):
        write_engine_files(engine_files(chosen, engine), out)
        return
    if out.resolve() == Path(entry.location).resolve():
        raise InputError("--out is the table's own file")
    content, left_out = export_table(chosen, format or out.suffix.removeprefix("."))
    written = len(chosen.rows) + len(chosen.foreign_rows) - len(left_out)
    if left_out and not written:
        raise InputError(f"MAX can express none of its rows ({left_out[0]}). {_HINT}")
    write_atomically(out, content)
    if left_out:
        note(*(f"left out: {each}" for each in left_out), _HINT)
    (say if out.is_file() else note)(f"{written} rows written to {out}")
