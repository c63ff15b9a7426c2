"""math-verify, held to exactness. Only the worker process imports this module."""

import logging
from dataclasses import replace
from typing import Any

import math_verify
import sympy

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeouts are off

_DEFAULT = math_verify.LatexExtractionConfig()
# By default it strips what looks like a unit, so that 2m is 2.
_LATEX = replace(_DEFAULT, normalization_config=replace(_DEFAULT.normalization_config, units=False))

_TRIAL_VALUE = sympy.Rational(37, 19)  # given to every variable; unlikely to be a root or a pole
_DIGITS = 200
_EXACT_TOLERANCE = "1e-150"
_DECIMAL_TOLERANCE = "1e-6"  # relative; a decimal such as 0.3333333 has been rounded


def equivalent(gold: str, answer: str) -> bool:
    expected, found = _parse(gold), _parse(answer)
    if expected is None or found is None:
        return False
    same = math_verify.verify(expected, found, timeout_seconds=None, raise_on_error=True)
    return same and not _clearly_differ(expected, found)


def _parse(latex: str) -> Any:
    found = math_verify.parse(f"${latex}$", [_LATEX], fallback_mode="no_fallback", parsing_timeout=None)
    return found[0] if found else None


def _clearly_differ(one: Any, other: Any) -> bool:
    """A second opinion: math-verify compares to a fixed number of decimal places, so all tiny numbers are equal."""
    if isinstance(one, sympy.Eq) and not isinstance(other, sympy.Eq):  # x = 3 against 3
        one = one.rhs
    elif isinstance(other, sympy.Eq) and not isinstance(one, sympy.Eq):
        other = other.rhs
    if _is_finite_expression(one) and _is_finite_expression(other):
        return _values_differ(one, other)
    if type(one) is type(other) and isinstance(one, sympy.Tuple | sympy.Interval | sympy.FiniteSet):
        return any(_matches_none(element, other.args) for element in one.args)
    return False


def _matches_none(element: Any, others: Any) -> bool:
    return all(_clearly_differ(element, other) for other in others)


def _is_finite_expression(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and not value.has(sympy.oo, -sympy.oo)


def _values_differ(one: Any, other: Any) -> bool:
    """Evaluate both at one point, and compare the gap with their size."""
    point = dict.fromkeys(one.free_symbols | other.free_symbols, _TRIAL_VALUE)
    gap = abs(sympy.N((one - other).subs(point), _DIGITS))
    size = abs(sympy.N(one.subs(point), _DIGITS))
    if not (gap.is_Number and size.is_Number):
        return False
    if not size:
        return bool(gap > float(_EXACT_TOLERANCE))
    has_decimals = one.has(sympy.Float) or other.has(sympy.Float)
    tolerance = sympy.Float(_DECIMAL_TOLERANCE if has_decimals else _EXACT_TOLERANCE)
    return bool(gap > tolerance * size)


equivalent("x+1", "1+x")  # load the grammar before any check is timed
