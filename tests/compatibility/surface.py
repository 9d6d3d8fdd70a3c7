"""The public surface as data: signatures, members of classes, and the commands' flags.

A release records its own with `python tests/compatibility/surface.py`.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re

from opperf_ml import cli

MODULES = ("opperf_ml", "opperf_ml.workflows")
REQUIRED = "required"


def public_objects():
    found = {"opperf_ml.tiling.pp_matmul": importlib.import_module("opperf_ml.tiling").pp_matmul}
    for module in map(importlib.import_module, MODULES):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    return found


def parameters_of(function):
    """A parameter's name, to its kind and its default. They are in order."""
    return {
        name: [each.kind.name, REQUIRED if each.default is each.empty else repr(each.default)]
        for name, each in inspect.signature(function).parameters.items()
    }


def members_of(cls):
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    return sorted(name for name in {*fields, *dir(cls)} if not name.startswith("_"))


def signatures():
    found = {}
    for name, value in public_objects().items():
        if inspect.isfunction(value):
            found[name] = parameters_of(value)
        elif inspect.isclass(value) and not issubclass(value, BaseException):
            # A result is read and not made, so its constructor is no promise.
            if not (dataclasses.is_dataclass(value) or issubclass(value, dict)):
                found[name] = parameters_of(value)
            for method, function in inspect.getmembers(value, inspect.isfunction):
                if not method.startswith("_"):
                    found[f"{name}.{method}"] = parameters_of(function)
    return found


def members():
    return {
        name: members_of(value)
        for name, value in public_objects().items()
        if inspect.isclass(value) and not issubclass(value, BaseException)
    }


def error_bases():
    return {
        name: [base.__name__ for base in value.__mro__[1:]]
        for name, value in public_objects().items()
        if inspect.isclass(value) and issubclass(value, BaseException)
    }


def help_text(*command):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
    return out.getvalue()


def flags_of(*command):
    """Each flag, to the choices that its help lists."""
    listed = re.findall(
        r"^ {2}(?:-\w, )?(--[\w-]+)(?: \{(.*?)\})?", help_text(*command), re.MULTILINE
    )
    return {flag: choices.split(",") if choices else [] for flag, choices in listed}


def flags():
    commands = re.findall(r"^ {4}([a-z-]+)(?: {2}|$)", help_text(), re.MULTILINE)
    return {"": flags_of()} | {command: flags_of(command) for command in commands}


if __name__ == "__main__":
    surface = {
        "names": list(public_objects()),
        "signatures": signatures(),
        "members": members(),
        "error_bases": error_bases(),
        "flags": flags(),
    }
    print(json.dumps(surface))
