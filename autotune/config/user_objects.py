"""Functions, classes and instances that are given as objects, as in a notebook, and that no import would find.

Each gets a name of the usual form, `__object__:check_1a2b3c4d`, which ends in a digest of what it does. The object
itself is never written to disk: it may hold a key.
"""

import ast
import base64
import dis
import hashlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from functools import partial
from types import CodeType
from typing import Any

from autotune.config.name_order import names_in_order
from autotune.errors import InputError

OBJECTS = "__object__"
_CONSTANTS = (str, bytes, int, float, bool, type(None))

_given: dict[str, Any] = {}


def spec_of(thing: Any) -> str:
    """The `module:name` under which `load_object` finds it."""
    module, name = getattr(thing, "__module__", None), getattr(thing, "__qualname__", "")
    loaded = sys.modules.get(module or "")
    if module != "__main__" and getattr(loaded, "__spec__", None) and getattr(loaded, name, None) is thing:
        return f"{module}:{name}"
    _given[name := _name_of(thing)] = thing
    return f"{OBJECTS}:{name}"


def given_object(name: str) -> Any:
    """The object of this process, or one that a later script or notebook defines in the same way."""
    if name not in _given:
        plain_name = name.rpartition("_")[0]
        again = getattr(sys.modules["__main__"], plain_name, None)
        if again is None or _name_of(again) != name:
            raise InputError(
                f"{plain_name} was given to this run as a Python object, which this process does not have. Define it "
                "again as it was, or call `autotune.run` with it. A run that names a module's code works anywhere."
            )
        _given[name] = again
    return _given[name]


def pickled(spec: str) -> str | None:
    """For a child process, through a pipe. None if it can import the name."""
    module, _, name = spec.partition(":")
    if module != OBJECTS:
        return None
    import cloudpickle

    thing = given_object(name)
    try:
        return base64.b64encode(cloudpickle.dumps(thing)).decode()
    except Exception as error:  # pickling runs the object's own code
        raise InputError(
            f"The verifier runs in a process of its own, and cannot be sent there ({error}). "
            "Open its connections and files inside the function, or put it in a module."
        ) from None


def unpickled(sent: str) -> Any:
    import cloudpickle

    return cloudpickle.loads(base64.b64decode(sent))


def _name_of(thing: Any) -> str:
    name = re.sub(r"\W", "", getattr(thing, "__name__", type(thing).__name__))
    home = getattr(getattr(thing, "func", thing), "__module__", None)
    described = "\n".join(_described(thing, {home, "__main__"}, seen=set()))
    return f"{name}_{hashlib.sha256(described.encode(errors='replace')).hexdigest()[:16]}"


def _described(thing: Any, modules: set[str | None], seen: set[int]) -> Iterator[str]:
    """Its code, and the constants and helpers that it names. What it changes, such as a count, is left out."""
    if isinstance(thing, _CONSTANTS):
        yield repr(thing)
    elif id(thing) not in seen:
        seen.add(id(thing))
        for part in _parts(thing, modules):
            yield from _described(part, modules, seen)


def _parts(thing: Any, modules: set[str | None]) -> list[Any]:
    if isinstance(thing, tuple):
        return list(thing)
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords, *thing.keywords.values()]
    if inspect.ismethod(thing):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, staticmethod | classmethod):
        return [thing.__func__]
    if getattr(thing, "__module__", None) not in modules:
        return [thing.__wrapped__] if inspect.isfunction(thing) and hasattr(thing, "__wrapped__") else []
    if inspect.isfunction(thing):
        return [_source(thing), *(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values(), *_named_by(thing)]
    kind = thing if inspect.isclass(thing) else type(thing)
    members = {name: value for base in reversed(kind.__mro__[:-1]) for name, value in vars(base).items()}
    members.pop("__annotate_func__", None)  # which the compiler writes, from the annotations
    methods = [value.__code__ for name, value in members.items() if inspect.isfunction(value) and name != "__init__"]
    changing = {name for code in methods for name in _names(code, "STORE_ATTR")}
    members |= {} if thing is kind else getattr(thing, "__dict__", {})
    return [
        value
        for name, value in members.items()
        if name not in changing and (inspect.isfunction(value) or name == "__wrapped__" or not name.startswith("__"))
    ]


def _named_by(function: Any) -> list[Any]:
    code, variables = function.__code__, inspect.getclosurevars(function).nonlocals
    changing = {*_names(code, "STORE_GLOBAL"), *_names(code, "STORE_DEREF")}
    used = list(_names(code, "LOAD_GLOBAL"))
    if (tree := _tree(function)) and isinstance(definition := tree.body[0], ast.FunctionDef | ast.AsyncFunctionDef):
        used = [name for name in names_in_order(definition) if name in used] + used
    variables = {name: function.__globals__.get(name) for name in used} | dict(variables)
    return [value for name, value in variables.items() if name not in changing]


def _names(code: CodeType, operation: str) -> Iterator[str]:
    """What this kind of instruction names, in nested functions too."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == operation:
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _names(instruction.argval, operation)


def _source(function: Any) -> str:
    """Bytecode changes with Python's version, and so serves only where there is no source of the function alone."""
    return ast.unparse(tree) if (tree := _tree(function)) else _bytecode(function.__code__)


def _tree(function: Any) -> ast.Module | None:
    if function.__name__ == "<lambda>":
        return None
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
    except OSError, SyntaxError:
        return None


def _bytecode(code: CodeType) -> str:
    constants = [
        _bytecode(value)
        if isinstance(value, CodeType)
        else sorted(map(repr, value))
        if isinstance(value, frozenset)
        else value
        for value in code.co_consts
    ]
    return repr((code.co_code, code.co_names, constants))
