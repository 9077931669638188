"""The log of vLLM or SGLang, whose warnings name the config file that a product lacks."""

import re
from collections.abc import Iterable, Iterator

from tuning_tables.formats.engine_moe.names import NAME, FileName
from tuning_tables.formats.text import Line

from . import vllm_config
from .entries import ExpertFile, Listed, checked

MARK = re.compile(r"\b(?:N=(\d{1,10}),K=(\d{1,10})|E=\d{1,10},N=\d{1,10}),device_name=.{0,300}?\.json")
_OPTIONS = {"vllm": "with config: ", "sglang": "server_args="}
_MODEL = re.compile(r"\bmodel(?:_path)?(?:=|': )'([^']{1,1000})'")
_FOUND = "Using configuration from", "Using MoE kernel config from"


def read(lines: Iterable[Line]) -> Iterator[Listed]:
    """Each file counts once, though every rank warns of it."""
    seen, engine, model = set[object](), None, None
    for _, text in lines:
        engine, model = started(text) or (engine, model)
        for found in () if any(words in text for words in _FOUND) else MARK.finditer(text):
            if found[1]:
                entry = checked(Listed(vllm_config.kind_in_name(found[0]), None, int(found[1]), int(found[2])))
            elif parts := NAME.fullmatch(found[0]):
                name = FileName.parse(parts)._replace(down=False)
                name = name._replace(engine=name.engine or _engine_in(text) or engine)
                entry = Listed(None, None, 0, 0, file=ExpertFile(name, model))
            else:
                entry = Listed("a config for experts with a name that we do not know", None, 0, 0)
            if entry not in seen:
                seen.add(entry)
                yield entry


def started(text: str) -> tuple[str, str] | None:
    """The engine and its model, from the line with its options."""
    for engine, mark in _OPTIONS.items():
        if mark in text and (model := _MODEL.search(text, text.index(mark))):
            return engine, model[1]
    return None


def _engine_in(text: str) -> str | None:
    """By the folder in which it looked."""
    return "sglang" if "/configs/triton_" in text else "vllm" if "/fused_moe/configs/" in text else None
