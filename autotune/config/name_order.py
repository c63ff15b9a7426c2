"""The order in which a function uses names. It enters stored digests, so it must not change with Python's compiler."""

import ast
from collections.abc import Iterable, Iterator


def names_in_order(function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[str]:
    return list(dict.fromkeys(name for statement in function.body for name in _names(statement)))


def _names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name):
        yield node.id
    for part in filter(None, _parts(node)):
        yield from _names(part)


def _parts(node: ast.AST) -> Iterable[ast.AST | None]:
    """As they are evaluated, except that a comprehension's first iterable comes last."""
    match node:
        case ast.Assign():
            return [node.value, *node.targets]
        case ast.AnnAssign():
            return [node.value, node.target]
        case ast.Dict():
            return [part for pair in zip(node.keys, node.values, strict=True) for part in pair]
        case ast.Try():
            return [*node.body, *node.orelse, *node.handlers, *node.finalbody]
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return [*node.decorator_list, node.args, node.returns, *node.body]
        case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
            first, *others = node.generators
            element = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
            return [*first.ifs, *others, *element, first.iter]
    return ast.iter_child_nodes(node)
