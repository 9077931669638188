"""Writing a table's rows for an engine's MoE kernel as the config files that the engine loads."""

import io
import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from ...configs.engine_moe import ENGINE_CONFIGS, EngineMoeConfig
from ...errors import InputError
from ...keys import WeightKey
from ...rows import Row
from ...table import Table
from ..results import LeftOut
from .names import VARIABLES, FileName

ENGINE_FORMATS = {f"{engine}-moe": engine for engine in ENGINE_CONFIGS}
SGLANG_SHIPS_IN = "srt/layers/moe/moe_runner/triton_utils/configs"
"""The folder of SGLang's own config files, within its package."""
_HIDES = (
    f"{VARIABLES['sglang']} hides the files that SGLang ships. To keep them for other layers, run this in the folder, "
    f"with SGLang's Python: cp -Rn \"$(python -c 'import sglang; print(sglang.__path__[0])')/{SGLANG_SHIPS_IN}\" ."
)


class EngineFiles(NamedTuple):
    """The config files for one engine, and what the user should know about them."""

    engine: str
    files: Mapping[str, bytes]
    """Each file's content, by its path within the folder that the engine's variable names."""
    left_out: tuple[LeftOut, ...]
    notes: tuple[str, ...]

    @property
    def variable(self) -> str:
        return VARIABLES[self.engine]

    @property
    def hiding_note(self) -> str | None:
        return _HIDES if self.engine == "sglang" else None

    def hidden_files(self, package: Path) -> dict[str, Path]:
        """Return the files that SGLang ships for other layers, by the paths at which it would find copies."""
        ours = {Path(path).name for path in self.files}
        shipped = sorted((package / SGLANG_SHIPS_IN).glob("triton_*/*.json"))
        return {f"configs/{path.parent.name}/{path.name}": path for path in shipped if path.name not in ours}

    def archive(self) -> bytes:
        """Return a zip of the files and of a note on using them. Equal files give equal bytes."""
        lines = [f"Set {self.variable} to this folder.", self.hiding_note, *self.notes]
        readme = "\n".join([*filter(None, lines), *(f"Left out: {each}" for each in self.left_out)]) + "\n"
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for path, text in {"README.txt": readme.encode(), **self.files}.items():
                member = zipfile.ZipInfo(path)
                member.external_attr = 0o644 << 16
                archive.writestr(member, text, zipfile.ZIP_DEFLATED)
        return content.getvalue()


def engine_files(table: Table, engine: str) -> EngineFiles:
    """Return a file, or for SGLang a pair, for each layer whose rows cover every M. Raise if there is none."""
    layers: dict[WeightKey, list[Row]] = defaultdict(list)
    for row in sorted(table.rows, key=lambda row: row.m_min):
        if isinstance(row.config, ENGINE_CONFIGS[engine]):
            layers[row.key].append(row)
    if not layers:
        raise InputError(
            f"{table.name} has no rows for {engine}'s own MoE kernel; make them with "
            f"`tuner sweep --model MODEL --engine {engine} --backend {engine}_moe`"
        )
    files: dict[str, bytes] = {}
    owners: dict[FileName, WeightKey] = {}
    left_out, notes = [], []
    for key, rows in layers.items():
        latest = max(rows, key=lambda row: row.origin.timestamp).origin
        try:
            _require_every_m(rows)
            name = FileName.of(key, latest.card or "")
        except InputError as error:
            left_out.append(LeftOut(str(key), str(error)))
            continue
        if owners.setdefault(name, key) != key:
            remedy = "choose one with --op" if owners[name].op != key.op else "tune each into a table of its own"
            raise InputError(f"{engine} would read one file, {name}, for both {owners[name]} and {key}; {remedy}")
        configs = _by_m(rows)
        if engine == "sglang":  # with no second file it warns, and a shipped one may be copied beside ours
            folder = f"configs/{_triton_folder(latest.versions.get('triton', ''))}"
            files[f"{folder}/{name}"] = _text(configs, 0)
            files[f"{folder}/{name._replace(down=True)}"] = _text(configs, 1)
        else:
            files[str(name)] = _text(configs, 0)
        if faults := {config.version_fault({engine: "0"}) for config in configs.values()} - {None}:
            notes.append(f"{name}: {faults.pop()}")
    if not files:
        raise InputError(f"no layer of {table.name} can be written as a file; {left_out[0]}")
    return EngineFiles(engine, files, tuple(left_out), tuple(notes))


def _require_every_m(rows: Sequence[Row]) -> None:
    """Raise unless the rows cover every M. An engine would fill a gap with a neighbour's config, which may be slow."""
    for reached, start in zip([0, *(row.m for row in rows)], [*(row.m_min for row in rows), None], strict=True):
        if reached is not None and start != reached + 1:
            raise InputError(f"a file covers every M, and M={reached + 1} has no row; sweep the layer with no --m")


def _by_m(rows: Sequence[Row]) -> dict[int, EngineMoeConfig]:
    """Return a file's keys and configs. Engines take the nearest key, so each boundary has a key on both sides."""
    starts = [next(run) for _, run in groupby(rows, lambda row: row.config)]
    keys = {1: starts[0].config}
    for below, above in pairwise(starts):
        keys |= {above.m_min - 1: below.config, above.m_min: above.config}
    return {m: config for m, config in keys.items() if isinstance(config, EngineMoeConfig)}


def _text(configs: Mapping[int, EngineMoeConfig], gemm: int) -> bytes:
    return (json.dumps({m: config.gemms[gemm].entry() for m, config in configs.items()}, indent=4) + "\n").encode()


def _triton_folder(version: str) -> str:
    """Return SGLang's folder for a Triton version. SGLang tries other versions' folders too, and fails on letters."""
    found = re.match(r"(\d+)\.(\d+)\.(\d+)", version, re.A)
    return "_".join(("triton", *(found.groups() if found else "000")))
