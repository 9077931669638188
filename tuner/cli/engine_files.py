"""Writing an engine's MoE config files into a folder, for `export`."""

import shlex
from importlib.util import find_spec
from pathlib import Path

from tuning_tables import InputError
from tuning_tables.file_formats.engine_moe import EngineFiles
from tuning_tables.files import write_atomically

from .output import note, say


def write_engine_files(files: EngineFiles, folder: Path) -> None:
    """Write an engine's MoE config files. Other files in the folder stay, so several tables can share it."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out must be a folder for this format, and {folder} is a file")
    for path, content in files.files.items():
        write_atomically(folder / path, content)
        say(f"wrote {folder / path}")
    note(*(f"left out: {each}" for each in files.left_out), *files.notes)
    if files.hiding_note:
        note(_copy_hidden(files, folder) or files.hiding_note)
    say(f"export {files.variable}={shlex.quote(str(folder.resolve()))}")


def _copy_hidden(files: EngineFiles, folder: Path) -> str | None:
    """Copy the shipped SGLang files that the folder would hide, and return a note. Return None without SGLang."""
    spec = find_spec("sglang")
    if not (hidden := spec and spec.origin and files.hidden_files(Path(spec.origin).parent)):
        return None
    for path, shipped in hidden.items():
        if not (folder / path).exists():
            write_atomically(folder / path, shipped.read_bytes(), durable=False)
    return f"{files.variable} hides the {len(hidden)} files that SGLang ships for other layers, so they are copied too."
