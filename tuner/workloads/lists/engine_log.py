"""The log of vLLM or SGLang, whose warnings name the config file that a product lacks."""

import re
from collections.abc import Iterable, Iterator

from tuning_tables.formats.text import Line

from . import vllm_config
from .entries import Listed, checked

MARK = re.compile(r"\b(?:N=(\d{1,10}),K=(\d{1,10})|E=\d{1,10},N=\d{1,10}),device_name=.{0,300}?\.json")


def read(lines: Iterable[Line]) -> Iterator[Listed]:
    """Each file counts once, though every rank warns of it."""
    seen = set()
    for found in (found for line in lines for found in MARK.finditer(line[1])):
        if found[0] not in seen:
            seen.add(found[0])
            if found[1]:
                yield checked(Listed(vllm_config.kind_in_name(found[0]), None, int(found[1]), int(found[2])))
            else:
                yield Listed("a config for fused experts, whose name has no K; use --model", None, 0, 0)
