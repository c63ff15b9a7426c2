"""math-verify, held to exactness. Only the worker process imports this module."""

import logging
from dataclasses import replace
from typing import Any

import math_verify
import sympy

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeouts are off


_DEFAULT = math_verify.LatexExtractionConfig()
_LATEX = replace(_DEFAULT, normalization_config=replace(_DEFAULT.normalization_config, units=False))  # or 2m is 2


def _parse(latex: str) -> Any:
    found = math_verify.parse(f"${latex}$", [_LATEX], fallback_mode="no_fallback", parsing_timeout=None)
    return found[0] if found else None


def _differ(one: Any, other: Any) -> bool:
    """math-verify compares to a fixed number of decimal places, which makes all tiny numbers equal."""
    if isinstance(one, sympy.Eq) != isinstance(other, sympy.Eq):
        one, other = (side.rhs if isinstance(side, sympy.Eq) else side for side in (one, other))
    if all(isinstance(side, sympy.Expr) and not side.has(sympy.oo, -sympy.oo) for side in (one, other)):
        point = {symbol: sympy.Rational(37, 19) for symbol in one.free_symbols | other.free_symbols}
        gap, size = (abs(sympy.N(value.subs(point), 200)) for value in (one - other, one))
        tolerance = sympy.Float("1e-6" if one.has(sympy.Float) or other.has(sympy.Float) else "1e-150")
        return bool(gap.is_Number and size.is_Number and gap > (tolerance * size if size else 1e-150))
    if type(one) is type(other) and isinstance(one, sympy.Tuple | sympy.Interval | sympy.FiniteSet):
        return any(all(_differ(mine, theirs) for theirs in other.args) for mine in one.args)
    return False


def equivalent(gold: str, answer: str) -> bool:
    expected, found = _parse(gold), _parse(answer)
    if expected is None or found is None:
        return False
    same = math_verify.verify(expected, found, timeout_seconds=None, raise_on_error=True)
    return same and not _differ(expected, found)


equivalent("x+1", "1+x")  # load the grammar before any check is timed
