"""After an edit to the kernels' source: `python tools/restamp.py`. It needs no GPU.

Shipped rows whose compiled code and launch are as they were measured get today's digest of the source, so that nobody
else has to compile them to find that out. The others are listed: they need `tuner verify --fix --renew` on a GPU.
"""

from collections import Counter
from dataclasses import replace

from dispatch.backends.staleness import CODE, job_of, kernel_versions, stale_rows
from dispatch.cuda import nvrtc
from tuning_tables import Entry, Match, Row, codec, read_table
from tuning_tables.files import SHIPPED_TABLES, write_atomically


def restamped(match: Match) -> Row:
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
