"""Lookup of a model's coefficients by name, by index or by the factor that they encode."""

import ast
import re
from collections.abc import Hashable, Iterable, Sequence
from numbers import Integral

from skmbm.table.column import format_first_values

TermSelection = Hashable | Iterable[Hashable]

# "stage[T.II]" and "C(stage, Sum)[S.II]" both encode "stage". Neither pattern matches into the next
# factor.
_LEVEL_PATTERN = r"(\[((?!\]:).)*\])?"
_CONTRAST_PATTERN = r"(,((?!\)\[).)*)?"


def find_terms(selection: TermSelection, names: Sequence[Hashable]) -> list[int]:
    """Return the indices in `names` of `selection`, which is one key or several."""
    if isinstance(selection, Iterable) and not isinstance(selection, str):
        is_name = isinstance(selection, tuple) and selection in names
        keys = [selection] if is_name else list(selection)
    else:
        keys = [selection]
    if not keys:
        raise ValueError("Name at least one term.")
    return list(dict.fromkeys(index for key in keys for index in _find_key_indices(key, names)))


def _find_key_indices(key: object, names: Sequence[Hashable]) -> list[int]:
    if key in names:
        return [names.index(key)]
    if isinstance(key, Integral) and -len(names) <= int(key) < len(names):
        return [int(key) % len(names)]
    indices = [index for index, name in enumerate(names) if _encodes_factor(name, str(key))]
    indices = indices or find_column_terms(key, names)
    if not indices:
        raise KeyError(f"There is no term {key!r}. The terms are {format_first_values(names, 20)}.")
    return indices


def find_column_terms(column: object, names: Sequence[Hashable]) -> list[int]:
    """Return the indices in `names` of all terms that read `column`: splines and products too."""
    return [index for index, name in enumerate(names) if column in _list_columns(name)]


def _list_columns(name: Hashable) -> list[str]:
    """Return the columns that the formula term `name` reads."""
    term = str(name[-1] if isinstance(name, tuple) else name)
    factors = re.sub(r"(?<=[\w)])\[((?!\]:).)*\](?=:|$)", "", term).replace(":", ",")
    try:
        nodes: list[ast.AST] = ast.parse(f"[{factors}]", mode="eval").body.elts  # type: ignore[attr-defined]
    except SyntaxError:
        return []
    # Any other expression is the literal name of a column, as in "chol-ratio".
    nodes = [node for node in nodes if isinstance(node, ast.Name | ast.Call)]
    columns = []
    while nodes:
        match nodes.pop():
            case ast.Name(column) | ast.Call(ast.Name("Q"), [ast.Constant(str() as column)]):
                columns.append(column)
            case ast.Call(_, arguments):
                nodes += arguments
            case node:
                nodes += ast.iter_child_nodes(node)
    return columns


def _encodes_factor(name: Hashable, key: str) -> bool:
    """Return whether the coefficient `name` belongs to the factor or interaction `key`."""
    factor_patterns = (
        rf"({factor}|C\({factor}{_CONTRAST_PATTERN}\)){_LEVEL_PATTERN}"
        for factor in map(re.escape, key.split(":"))
    )
    term = name[-1] if isinstance(name, tuple) else name  # (equation, term), if there are several.
    return re.fullmatch(":".join(factor_patterns), str(term)) is not None
