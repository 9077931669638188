"""`tuner lookup`: explaining which row serves one problem."""

from typing import Annotated

import typer

from tuning_tables import Index, WeightKey, load_catalog, parse_op, policy
from tuning_tables.catalog import find_tables
from tuning_tables.fallback_rows import versions_with
from tuning_tables.gains import gain_text

from .. import options
from ..output import JsonFlag, note, print_json, say


def command(
    m: Annotated[int, typer.Argument(help="Tokens.")],
    n: Annotated[int, typer.Argument(help="Output features.")],
    k: Annotated[int, typer.Argument(help="Input features.")],
    op: Annotated[str, typer.Option(help="The op.")] = "fp8_row",
    dims: options.DimsText = None,
    device: Annotated[str | None, typer.Option(help="By default the GPU here, or else h100-sxm.")] = None,
    table: Annotated[str | None, typer.Option(metavar="NAME_OR_FILE", help="Search only this table.")] = None,
    batch_invariant: Annotated[bool, typer.Option("--batch-invariant", help="Use batch-invariant rows.")] = False,
    engine: options.Engine = None,
    cublaslt: Annotated[
        str | None,
        typer.Option(metavar="RELEASE", help="Answer for this cuBLASLt, such as 13.1.1, not the loaded one."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Say which row dispatch would use for a problem, and why. A miss is an answer too, and exits with 0.

    \b
    Examples:
      tuner lookup 16 4096 4096 --op fp8_row --device h100
      tuner lookup 16 768 2048 --op moe_fp8_block --dims experts=128,top_k=8
      tuner lookup 300 2304 16384 --op fp8_tensor --device h100 --table max_llama_405b_fp8 --json
    """
    from dispatch.backends.staleness import kernel_changes
    from dispatch.backends.versions import current_versions
    from dispatch.cuda.driver import present_gpus

    m, n, k = (options.dimension(size, what) for size, what in zip((m, n, k), "MNK", strict=True))
    known_op, gpus = parse_op(op), present_gpus()
    known_dims, slug = options.dims_for(known_op, dims), options.default_device(device)
    if table is None:
        catalog = load_catalog(fetch=options.fetch_tables)
        entries = catalog.entries
        for fault in catalog.faults:
            note(f"left out: {fault}")
    else:
        entries = find_tables(table, fetch=options.fetch_tables)
    gpu = next((gpu for gpu in gpus if gpu.slug == slug), None)
    limits, versions = (gpu.limits, current_versions()) if gpu else (None, {})
    versions |= versions_with(cublaslt)
    index = Index(entries, slug, limits, versions, rival=engine, kernel_changes=kernel_changes if gpu else None)
    decision = policy.look_up(index, WeightKey(known_op, n, k, batch_invariant, known_dims), m)
    if as_json:
        print_json(decision.to_json())
        return
    say(f"{decision.status}: {decision.reason}")
    if row := decision.row:
        say(row.config.summary())
        if row.speedup:
            gains = gain_text(row, decision.matches[0].entry.table.limits.arch, engine)
            say(f"{gains}; {row.time_us:.2f} µs at M={row.origin.m or row.m}")
