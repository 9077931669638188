"""CUDA C++ as host C++. Each instruction of inline PTX becomes a call to its namesake in `device.h`."""

import re

_CASTS = {"r": "u32", "l": "u64", "h": "u16", "f": "float", "n": "int"}
_SPECIAL = {"%%cluster_ctarank": "0", "%%clusterid.x": "blockIdx.x", "_|": "", "_,": ""}
_STRING = r'"((?:[^"\\]|\\.)*)"'


def translate(source):
    source = re.sub(r"//.*", "", source)
    source = re.sub(r"extern __shared__ .*?(\w+) (\w+)\[\];", r"#define \2 ((\1*)emulator::shared())", source)
    while found := re.search(r"\basm(?: volatile)?\(", source):
        end = _closing(source, found.end())
        source = source[: found.start()] + _statement(source[found.end() : end]) + source[end + 1 :]
    return source


def _closing(text, at):
    depth = 1
    for match in re.compile(rf"{_STRING}|[()]").finditer(text, at):
        depth += {"(": 1, ")": -1}.get(match[0], 0)
        if not depth:
            return match.start()
    raise ValueError("unbalanced parentheses")


def _statement(inside):
    text = re.match(rf"(\s*{_STRING})+", inside)
    operands, at = [], text.end()
    while found := re.compile(r'"([=+]?)(\w)"\(').search(inside, at):
        at = _closing(inside, found.end())
        value = f"({inside[found.end() : at]})"
        operands.append(value if found[1] else f"({_CASTS[found[2]]}){value}")
    ptx = "".join(re.findall(_STRING, text[0]))
    labels = re.findall(r"\b([A-Z]{3,}):", ptx)
    lines = "".join(_instruction(line, operands) for line in re.sub(r"[\[\]{}]", "", ptx).split(";"))
    return "({" + "".join(f"__label__ {label};" for label in labels) + lines + ";})"


def _instruction(line, operands):
    label, line = re.fullmatch(r"\s*([A-Z]{3,}:)?\s*(.*)", line).groups("")
    for old, new in _SPECIAL.items():
        line = line.replace(old, new)
    if guarded := re.fullmatch(r"@(\w+) (ld\..*)", line):
        return f"{label} if ({guarded[1]}) {{{_instruction(guarded[2], operands)}}}"
    opcode, _, rest = line.partition(" ")
    arguments = [re.sub(r"%(\d+)", lambda at: operands[int(at[1])], each.strip()) for each in rest.split(",")]
    if "prefetch" in opcode and "bulk.prefetch.L2" not in opcode:
        return ""
    if opcode == ".reg":
        return f"bool {rest.split()[1]};"
    if opcode == "bra" or opcode.startswith("@"):
        return f"{label} if ({opcode[1:] if opcode != 'bra' else 1}) goto {rest.split()[-1]};"
    if shape := re.fullmatch(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k\d+\.f32\.(\w+)\.\2", opcode):
        p, *more_registers, q = arguments[int(shape[1]) // 2 : arguments.index("keep")]
        p = "&" + p.removeprefix("(u32)") if more_registers else p
        return f"ptx::wgmma({shape[1]}, emulator::{shape[2]}, &{arguments[0]}, {p}, {q}, keep);"
    return f"{label} ptx::{re.sub(r'[.:]+', '_', opcode)}({', '.join(arguments)});" if opcode else f"{label};"
