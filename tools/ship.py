"""Merges the sweeps under a DISPATCH_HOME into the shipped tables: `python tools/ship.py HOME`.

Each table is merged into the shipped one of its name, and its trials replace those of the same problems in the
recording that machines with no GPU replay.
"""

import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tuner.measure.replay import RECORDINGS
from tuner.measure.trials import by_problem, read_trials, written_schema
from tuning_tables import OriginKind, read_table
from tuning_tables.codec import dumps
from tuning_tables.files import SHIPPED_TABLES, write_atomically


def main(home: Path) -> None:
    for path in sorted((home / "tables").glob("*/*.json")):
        table = read_table(path)
        if any(row.origin.kind is not OriginKind.MEASURED for row in table.rows):
            raise SystemExit(f"{path} has rows that were not measured")
        shipped = SHIPPED_TABLES / table.device / path.name
        write_atomically(shipped, dumps(read_table(shipped).merged_with(table) if shipped.exists() else table).encode())
        print(f"{shipped}: {len(table.rows)} rows")
        if not (home / "trials" / table.device / table.name).exists():
            continue
        recording = RECORDINGS / f"{table.device}.parquet"
        new = read_trials([home / "trials" / table.device / table.name]).drop_duplicates()
        old = read_trials([recording] if recording.exists() else [])
        recorded, replaced = by_problem(old), by_problem(new)
        kept = old.drop(old.index[[at for problem in replaced for at in recorded.get(problem, ())]])
        trials = pd.concat([kept, new]).sort_values(["op", "n", "k", "m"], kind="stable")
        RECORDINGS.mkdir(exist_ok=True)
        columns = pa.Table.from_pandas(trials, written_schema(), preserve_index=False).replace_schema_metadata()
        pq.write_table(columns, recording, compression="zstd", compression_level=19, dictionary_pagesize_limit=1 << 24)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
