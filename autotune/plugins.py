"""The user's own code, named in a config as "module:name"."""

import ast
import hashlib
import importlib
import inspect
import sys
import textwrap
from pathlib import Path
from typing import Any

from autotune.errors import InputError


def load_object(spec: str, folder: Path) -> Any:
    """Import `spec`, looking in `folder` (the config's) before the installed packages."""
    module_name, _, name = spec.partition(":")
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
        importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise InputError(
            f"Cannot import {spec}: {type(error).__name__}: {error}. The module must be in {folder} or installed."
        ) from error
    if not hasattr(module, name):
        raise InputError(f"{module.__file__} defines no {name!r}. Correct {spec!r} in the config.")
    return getattr(module, name)


def fingerprint(spec: str, folder: Path) -> str:
    """Changes with the function's own code, and not with its layout or comments."""
    function = load_object(spec, folder)
    if not callable(function):
        raise InputError(f"{spec} is not a function.")
    source = inspect.getsource(function) if inspect.isfunction(inspect.unwrap(function)) else ""
    return hashlib.sha256(ast.unparse(ast.parse(textwrap.dedent(source))).encode()).hexdigest()
