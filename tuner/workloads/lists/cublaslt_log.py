"""Reading cuBLASLt's own log, as CUBLASLT_LOG_LEVEL writes it: one Trace line for each call."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from tuning_tables import InputError, Op
from tuning_tables.file_formats.text_files import Line, bad_line
from tuning_tables.ops import scaled_op
from tuning_tables.weight_formats import Scaling

from .entries import CUT_SHORT, Listed, checked, with_output

MARK = re.compile(r"\[cublasLt\]\[\d+\]", re.I)
_CALL = re.compile(r"\[Trace\]\[cublasLt\w*Matmul\]", re.I)
_DESCRIPTION = re.compile(r"\b([ABD]desc|computeDesc)=\[([^\]]*)\]", re.I)
_WHOLE = re.compile(r"computeDesc=\[[^\]]*\]", re.I)
_KINDS = {"r_16bf": Op.BF16, "r_16f": Op.FP16, "r_32f": "fp32", "r_64f": "fp64", "r_8i": "int8"}
_ADDRESS = re.compile(r"0[xX][0-9A-Fa-f]+")


def read(lines: Iterable[Line]) -> Iterator[Listed]:
    """Yield the log's GEMMs. Other lines are skipped, since the program's own output may be mixed in."""
    for line in lines:
        if not (found := _CALL.search(line[1])):
            continue
        if not line[1].endswith("\n") and not _WHOLE.search(line[1]):
            yield Listed(CUT_SHORT)
        else:
            try:
                yield _entry(_ADDRESS.sub("0", line[1][found.end() :][:8192]))
            except (KeyError, ValueError) as error:
                cause = str(error) if isinstance(error, InputError) else "a cuBLASLt call with no readable sizes"
                raise bad_line(line, cause) from None


@lru_cache(4096)
def _entry(text: str) -> Listed:
    described = {
        name.lower(): dict(field.partition("=")[::2] for field in fields.lower().split())
        for name, fields in _DESCRIPTION.findall(text)
    }
    a, d, compute = described["adesc"], described["ddesc"], described.get("computedesc", {})
    b = described.get("bdesc", a)
    transposed = compute.get("transa") == "op_t"
    kind = _KINDS.get(a["type"], a["type"][:40]) if a["type"] == b["type"] else f"{a['type']} with {b['type']}"[:60]
    if kind == "r_8f_e4m3":
        kind = _fp8_kind(compute)
    kind = with_output(kind, _KINDS.get(d["type"], d["type"].removeprefix("r_8f_"))) or kind
    if int(d.get("batchcount", 1)) > 1:
        kind = "batched"
    elif isinstance(kind, Op) and (not transposed or compute.get("transb") == "op_t"):
        kind = "a layout where the weight is not stored [N, K]"
    return checked(Listed(kind, int(d["cols"]), int(d["rows"]), int(a["rows" if transposed else "cols"])))


def _fp8_kind(compute: dict[str, str]) -> str:
    modes = " ".join(value for name, value in compute.items() if "scalemode" in name)
    if "128" in modes:
        return Op.FP8_BLOCK
    if "ue8m0" in modes or "ue4m3" in modes:
        return "microscaled activations"
    fast = any(value not in ("0", "false") for name, value in compute.items() if name.startswith("fastaccum"))
    return scaled_op(Scaling.ROW if "outer" in modes else Scaling.TENSOR, fast)
