"""The user's own code, named in a config as "module:name"."""

import ast
import hashlib
import importlib
import inspect
import sys
import textwrap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autotune.config.user_objects import OBJECTS, given_object
from autotune.errors import InputError, warn

SLOW_IMPORT_SECONDS = 20.0


def load_object(spec: str, folder: Path) -> Any:
    """Import `spec`, looking in `folder` (the config's) before the installed packages."""
    module_name, _, name = spec.partition(":")
    if module_name == OBJECTS:
        return given_object(name)
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
        importlib.invalidate_caches()
    try:
        with _saying_if_slow(f"Importing {spec} is taking long. If it never ends, look at what its module does first."):
            module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Cannot import {spec}: {type(error).__name__}: {error}. The module must be in {folder} or installed."
        ) from error
    if not hasattr(module, name):
        raise InputError(f"{module.__file__} defines no {name!r}. Correct {spec!r} in the config.")
    return getattr(module, name)


@contextmanager
def _saying_if_slow(text: str) -> Iterator[None]:
    timer = threading.Timer(SLOW_IMPORT_SECONDS, warn, [text])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def fingerprint(spec: str, folder: Path) -> str:
    """Changes with the function's code, and with the constants and helpers of its module that it names.

    Layout, comments and the rest of the module make no difference, since a change buys its replies again.
    """
    function = load_object(spec, folder)
    if not callable(function):
        raise InputError(f"{spec} is not a function.")
    module_name, _, name = spec.partition(":")
    if module_name == OBJECTS:
        return name  # which ends in such a digest
    if inspect.isfunction(plain := inspect.unwrap(function)) and "<" not in plain.__qualname__:
        module_name, name = plain.__module__, plain.__name__
    try:
        statements = ast.parse(inspect.getsource(sys.modules[module_name])).body
    except OSError, TypeError:  # compiled, or typed into a notebook
        statements = ast.parse(textwrap.dedent(inspect.getsource(plain))).body if inspect.isfunction(plain) else []
    wanted, used = {name}, list[ast.stmt]()
    while (found := [statement for statement in statements if _defined_by(statement) & wanted]) != used:
        used = found
        wanted |= {node.id for statement in used for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return hashlib.sha256("\n".join(map(ast.unparse, used)).encode()).hexdigest()


def _defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    assigned = ast.walk(statement) if isinstance(statement, ast.Assign | ast.AnnAssign) else ()
    return {node.id for node in assigned if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
