"""Reading and writing trials as Parquet: every outcome of every race, failures too."""

import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tuning_tables import DeviceLimits, InputError, Op, OriginKind, Problem
from tuning_tables.files import data_dir, write_atomically
from tuning_tables.keys import DIMENSIONS, dims_of
from tuning_tables.ops import TUNABLE_OPS

from .measurer import Environment, Outcome

_COLUMNS = (
    ("string", "op"),
    ("int64", "m n k number"),
    ("string", "phase config status"),
    ("float32", "time_us baseline_us noise error"),
    ("int32", "rounds"),
    ("string", "message rivals_us device limits card versions kind date"),
)
SCHEMA = pa.schema([(name, kind) for kind, names in _COLUMNS for name in names.split()])
"""The fixed columns. Any other is a dimension of the weight, perhaps a later release's, or null if it has none."""
_PROBLEM = ["op", "m", "n", "k"]
_REQUIRED = {*_PROBLEM, "config", "status"}


class Trial(NamedTuple):
    problem: Problem
    number: int
    phase: str
    """Either "search", for Optuna's trials in their order, or "race"."""
    outcome: Outcome
    date: str


def trials_dir(device: str, name: str) -> Path:
    return data_dir() / "trials" / device / name


def written_schema() -> pa.Schema:
    dims = [pa.field(name, pa.int64() if kind is int else pa.string()) for name, kind in DIMENSIONS.items()]
    return pa.schema([*SCHEMA, *dims])


def write_trials(path: Path, trials: Iterable[Trial], environment: Environment) -> None:
    shared = {
        "device": environment.device,
        "limits": environment.limits.model_dump_json(),
        "card": environment.card,
        "versions": json.dumps(dict(environment.versions)),
        "kind": environment.kind.value,
    }
    records = [
        trial.problem.to_json()
        | trial.outcome.to_json()
        | {"config": json.dumps(trial.outcome.config.to_json()), "op": trial.problem.op.value}
        | {"rivals_us": json.dumps(trial.outcome.rivals_us)}
        | {"number": trial.number, "phase": trial.phase, "date": trial.date}
        | shared
        for trial in trials
    ]
    content = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records, written_schema()), content, compression="zstd")
    write_atomically(path, content.getvalue())


def read_trials(paths: Sequence[Path]) -> pd.DataFrame:
    """Return the trials in these files and under these folders. A column that a file lacks is null in its rows."""
    files = [file for path in paths for file in (sorted(path.rglob("*.parquet")) if path.is_dir() else [path])]
    tables = [SCHEMA.empty_table()]
    try:
        for file in files:
            table = pq.read_table(file)
            if missing := _REQUIRED - {*table.column_names}:
                raise ValueError(f"it has no column {min(missing)}")
            fields = (SCHEMA.field(each.name) if each.name in SCHEMA.names else each for each in table.schema)
            tables.append(table.cast(pa.schema(fields)))
        return pa.concat_tables(tables, promote_options="permissive").to_pandas(integer_object_nulls=True)
    except (pa.ArrowException, ValueError) as error:
        raise InputError(f"{file}: not a file of trials: {error}") from None


def dimension_columns(trials: pd.DataFrame) -> list[str]:
    return [name for name in trials.columns if name not in SCHEMA.names]


def by_problem(trials: pd.DataFrame) -> dict[Problem, Sequence[int]]:
    """Return the row numbers of each problem's trials. Ops from a later release are left out."""
    names, found = dimension_columns(trials), {}
    for (op, m, n, k, *values), places in trials.groupby([*_PROBLEM, *names], dropna=False).indices.items():
        if op in TUNABLE_OPS:
            present = ((name, value) for name, value in zip(names, values, strict=True) if not pd.isna(value))
            dims = {name: value if isinstance(value, str) else int(value) for name, value in present}
            found[Problem(Op(op), int(m), int(n), int(k), dims_of(dims, dims))] = places
    return found


def recorded_environment(trials: pd.DataFrame) -> Environment:
    """Return the environment of the last of these trials."""
    last = trials.iloc[-1]
    limits = DeviceLimits.model_validate_json(last["limits"])
    return Environment(last["device"], limits, last["card"], json.loads(last["versions"]), OriginKind(last["kind"]))
