"""Updates the shipped rows' source digests after an edit to the kernels: `python tools/restamp.py`. It needs no GPU.

A row whose machine code and launch are unchanged gets the digest of today's source, so that nobody else has to compile
its kernel to find that out. The other rows are counted: they need `tuner verify --fix --renew` on a GPU.
"""

from collections import Counter
from dataclasses import replace

from dispatch.backends.staleness import CODE, job_of, kernel_versions, stale_rows
from dispatch.cuda import nvrtc
from tuning_tables import Entry, Match, Row, codec, read_table
from tuning_tables.files import SHIPPED_TABLES, write_atomically


def restamped(match: Match) -> Row:
    """Return a row with its kernel's current digests."""
    row = match.row
    if CODE not in row.origin.versions:
        return row
    versions = row.origin.versions | kernel_versions(row.config, row.problem, job_of(match).limits)
    return replace(row, origin=row.origin.model_copy(update={"versions": versions}))


def main() -> None:
    for path in sorted(SHIPPED_TABLES.glob("*/*.json")):
        entry = Entry(read_table(path), str(path))
        matches = [Match(row, entry) for row in entry.table.rows]
        changes = stale_rows(matches, {"nvrtc": nvrtc.version()})
        rows = tuple(match.row if stale else restamped(match) for match, stale in zip(matches, changes, strict=True))
        write_atomically(path, codec.dumps(replace(entry.table, rows=rows)).encode())
        print(path, dict(Counter(stale[0] for stale in changes if stale)) or "is fresh")


if __name__ == "__main__":
    main()
