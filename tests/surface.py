"""The names, flags and routes that the user docs show. `python -m tests.surface` prints a release's fixture."""

import inspect
import json
import pkgutil
import tempfile

import typer.main

DOCUMENTED = {
    "dispatch": """
        DISPATCH_HIT DISPATCH_MISS GemmDispatchError InputError MissError configure gated_linear grouped_mm linear
        int4 int4_linear lookup lora_linear matmul moe mx mx_linear nn patch reload reset_stats scaled_mm stats warmup
    """,
    "dispatch.nn": "Fp8Linear Int4Linear Linear MxLinear",
    "dispatch.int4": """
        Int4Weight concatenate dequantize from_awq from_compressed_tensors from_gptq pack quantize unpack
    """,
    "dispatch.mx": "dequantize quantize",
    "dispatch.integrations.coverage": "report",
}
NAMES = [f"{module}:{name}" for module, names in DOCUMENTED.items() for name in names.split()]


def parameters(thing):
    """Return each parameter as its name, whether it may be given by position, and whether it is required."""
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return []
    named = (each for each in found if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    return [[each.name, each.kind is each.POSITIONAL_OR_KEYWORD, each.default is each.empty] for each in named]


def flags():
    from tuner.cli.app import app

    commands = typer.main.get_command(app).commands
    spelt = {name: [flag for each in commands[name].params for flag in each.opts] for name in sorted(commands)}
    return {name: sorted(flag for flag in found if flag.startswith("-")) for name, found in spelt.items()}


def routes():
    from gemm_dispatch_server import Settings, create_app

    with tempfile.TemporaryDirectory() as data:
        app = create_app(Settings(data=data))
        app.state.service.close()
    operations = ((path, *each) for path, methods in app.openapi()["paths"].items() for each in methods.items())
    return {
        f"{method.upper()} {path}": sorted(each["name"] for each in operation.get("parameters", ()))
        for path, method, operation in operations
    }


def main():
    names = {name: parameters(pkgutil.resolve_name(name)) for name in NAMES}
    parts = {"names": names, "flags": flags(), "routes": routes()}
    lines = (
        ",\n".join(f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in part.items())
        for part in parts.values()
    )
    print("{\n" + ",\n".join(f'  "{name}": {{\n{text}\n  }}' for name, text in zip(parts, lines, strict=True)) + "\n}")


if __name__ == "__main__":
    main()
