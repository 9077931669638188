"""Reading the log of vLLM or SGLang, whose warnings name the config file that a GEMM lacks."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tuning_tables.file_formats.engine_moe.names import NAME, FileName
from tuning_tables.file_formats.text_files import Line

from ..expert_files import ExpertCounts
from . import vllm_config
from .entries import ExpertFile, Listed, checked

MARK = re.compile(r"\b(?:N=(\d{1,10}),K=(\d{1,10})|E=\d{1,10},N=\d{1,10}),device_name=.{0,300}?\.json")
_OPTIONS = {"vllm": "with config: ", "sglang": "server_args="}
_MODEL = re.compile(r"\bmodel(?:_path)?(?:=|': )'([^']{1,1000})'")
_FOUND = "Using configuration from", "Using MoE kernel config from"
_VLLM_EXPERTS = re.compile(r"Local/global number of experts: \d{1,9}/(\d{1,9})")
_SGLANG_REDUNDANT = re.compile(r"\bep_num_redundant_experts(?:=|': )(\d{1,9})")


class Startup(NamedTuple):
    """What a log has said so far of the engine that is running."""

    engine: str | None = None
    model: str | None = None
    counts: ExpertCounts = ExpertCounts()

    def after(self, text: str) -> "Startup":
        """Return what is known once this line has been read too."""
        for engine, mark in _OPTIONS.items():
            if mark in text and (model := _MODEL.search(text, text.index(mark))):
                redundant = _SGLANG_REDUNDANT.search(text)
                return Startup(engine, model[1], ExpertCounts(redundant=int(redundant[1]) if redundant else None))
        if "Local/global" in text and (experts := _VLLM_EXPERTS.search(text)):
            return self._replace(counts=ExpertCounts(total=int(experts[1])))
        return self


def read(lines: Iterable[Line], startup: Startup | None = None) -> Iterator[Listed]:
    """Yield each missing config file once, though every rank warns of it. `startup` comes from any earlier lines."""
    seen, startup = set[object](), startup or Startup()
    for _, text in lines:
        startup = startup.after(text)
        if "device_name=" not in text:
            continue
        for found in () if any(words in text for words in _FOUND) else MARK.finditer(text):
            if found[1]:
                entry = checked(Listed(vllm_config.kind_in_name(found[0]), None, int(found[1]), int(found[2])))
            elif parts := NAME.fullmatch(found[0]):
                name = FileName.parse(parts)._replace(down=False)
                name = name._replace(engine=name.engine or _engine_in(text) or startup.engine)
                entry = Listed(None, file=ExpertFile(name, startup.model, startup.counts))
            else:
                entry = Listed("a config for experts with a name that we do not know")
            if entry not in seen:
                seen.add(entry)
                yield entry


def _engine_in(text: str) -> str | None:
    """Return the engine whose config folder a warning names, or None."""
    return "sglang" if "/configs/triton_" in text else "vllm" if "/fused_moe/configs/" in text else None
