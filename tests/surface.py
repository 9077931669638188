"""What a program can rely on. `python -m tests.surface` prints it, for the fixture of a release."""

import inspect
import json
import tempfile
from importlib import import_module

import typer.main

MODULES = ["dispatch", "dispatch.nn", "dispatch.mx", "dispatch.errors", "dispatch.backends", "tuning_tables"]
MODULES += ["tuning_tables.formats", "tuning_tables.configs", "tuner.workloads", "gemm_dispatch_server"]


def parameters(thing):
    """Each as its name, whether it may be given by position, and whether it is required."""
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return []
    named = (each for each in found if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    return [[each.name, each.kind is each.POSITIONAL_OR_KEYWORD, each.default is each.empty] for each in named]


def own_members(thing):
    """The public ones that our own classes define."""
    bases = thing.__mro__ if isinstance(thing, type) else ()
    ours = (base for base in bases if base.__module__.split(".")[0] in {name.split(".")[0] for name in MODULES})
    return sorted({name for base in ours for name in vars(base) if not name.startswith(("_", "model_"))})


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
    things = {
        f"{module}:{name}": getattr(import_module(module), name)
        for module in MODULES
        for name in import_module(module).__all__
    }
    names = {name: {"parameters": parameters(thing), "members": own_members(thing)} for name, thing in things.items()}
    parts = {"names": names, "flags": flags(), "routes": routes()}
    lines = (
        ",\n".join(f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in part.items())
        for part in parts.values()
    )
    print("{\n" + ",\n".join(f'  "{name}": {{\n{text}\n  }}' for name, text in zip(parts, lines, strict=True)) + "\n}")


if __name__ == "__main__":
    main()
