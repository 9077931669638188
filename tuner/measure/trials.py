"""Trials as Parquet: every outcome of every race, failures too."""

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

from .measurer import Environment, Outcome

SCHEMA = pa.schema(
    [
        ("op", pa.string()),
        *((name, pa.int64()) for name in ("m", "n", "k", "number")),
        *((name, pa.string()) for name in ("phase", "config", "status")),
        *((name, pa.float32()) for name in ("time_us", "baseline_us", "noise", "error")),
        ("rounds", pa.int32()),
        *(
            (name, pa.string())
            for name in ("message", "rivals_us", "device", "limits", "card", "versions", "kind", "date")
        ),
    ]
)


class Trial(NamedTuple):
    problem: Problem
    number: int
    phase: str
    """Either "search", for Optuna's trials in their order, or "race"."""
    outcome: Outcome
    date: str


def trials_dir(device: str, name: str) -> Path:
    return data_dir() / "trials" / device / name


def write_trials(path: Path, trials: Iterable[Trial], environment: Environment) -> None:
    shared = {
        "device": environment.device,
        "limits": environment.limits.model_dump_json(),
        "card": environment.card,
        "versions": json.dumps(dict(environment.versions)),
        "kind": environment.kind.value,
    }
    records = [
        trial.problem._asdict()
        | trial.outcome.to_json()
        | {"config": json.dumps(trial.outcome.config.to_json()), "op": trial.problem.op.value}
        | {"rivals_us": json.dumps(trial.outcome.rivals_us)}
        | {"number": trial.number, "phase": trial.phase, "date": trial.date}
        | shared
        for trial in trials
    ]
    content = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records, SCHEMA), content, compression="zstd")
    write_atomically(path, content.getvalue())


def read_trials(paths: Sequence[Path]) -> pd.DataFrame:
    """The trials in these files, and in the files under these folders."""
    files = [file for path in paths for file in (sorted(path.rglob("*.parquet")) if path.is_dir() else [path])]
    tables = [SCHEMA.empty_table()]
    for file in files:
        try:
            tables.append(pq.read_table(file).select(SCHEMA.names).cast(SCHEMA))
        except (pa.ArrowException, KeyError, ValueError) as error:
            raise InputError(f"{file}: not a file of trials: {error}") from None
    return pa.concat_tables(tables).to_pandas()


def problem_of(key: Sequence[object]) -> Problem:
    """For a group of trials by op, m, n and k."""
    op, m, n, k = map(str, key)
    return Problem(Op(op), int(m), int(n), int(k))


def recorded_environment(trials: pd.DataFrame) -> Environment:
    """Of the last of these trials."""
    last = trials.iloc[-1]
    limits = DeviceLimits.model_validate_json(last["limits"])
    return Environment(last["device"], limits, last["card"], json.loads(last["versions"]), OriginKind(last["kind"]))
