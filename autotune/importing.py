"""Importing the large libraries sooner."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_MODULES = 100


@contextmanager
def without_collecting() -> Iterator[None]:
    """torch and Prefect make millions of objects and free none, and each collection would walk through them all.

    If the block did import a library, later collections leave those objects out too, as does the one at exit.
    """
    was_enabled, n_modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) - n_modules > _MANY_MODULES:
            gc.freeze()
        if was_enabled:
            gc.enable()


@atexit.register
def _collect_after_all() -> None:
    """Triton, which torch's CUDA build imports, prints a page about leaks if its objects outlive the interpreter."""
    if "triton" in sys.modules:
        gc.unfreeze()
