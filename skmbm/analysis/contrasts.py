"""Linear combinations of terms, given as text, as a dict or as a matrix."""

import ast
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from skmbm.table.column import format_first_values


def build_contrast_matrix(contrast: Any, names: Sequence[Hashable]) -> tuple[list[str], np.ndarray]:
    """Return a title and a row for each contrast: a coefficient per name, and then a constant."""
    is_single = isinstance(contrast, str) or hasattr(contrast, "keys") or np.isscalar(contrast[0])
    is_single &= not (isinstance(contrast, list | tuple) and isinstance(contrast[0], str))
    items = [contrast] if is_single else list(contrast)
    rows = [_read_contrast(item, names) for item in items]
    titles = [
        item if isinstance(item, str) else _format_contrast(row, names)
        for item, row in zip(items, rows, strict=True)
    ]
    return titles, np.array(rows)


def _read_contrast(contrast: Any, names: Sequence[Hashable]) -> np.ndarray:
    if isinstance(contrast, str):
        return _parse_contrast(contrast, names)
    if hasattr(contrast, "keys"):
        coefficients: Mapping = dict(contrast)
        if unknown := [name for name in coefficients if name not in names]:
            raise KeyError(
                f"There is no term {unknown[0]!r}. The terms are {format_first_values(names, 20)}."
            )
        contrast = [coefficients.get(name, 0) for name in names]
    row = np.asarray(contrast, np.float64)
    if row.shape != (len(names),) or not np.isfinite(row).all():
        raise ValueError(
            f"A contrast needs a finite coefficient for each of the {len(names)} terms, but it is "
            f"{row.tolist()}."
        )
    return np.r_[row, 0]


def _parse_contrast(text: str, names: Sequence[Hashable]) -> np.ndarray:
    # Term names contain brackets and operators, so each becomes an identifier before parsing.
    indices = {name: index for index, name in enumerate(names) if isinstance(name, str)}
    alternatives = "|".join(map(re.escape, sorted(indices, key=len, reverse=True))) or "(?!)"
    source = re.sub(rf"(?<![\w.])({alternatives})(?![\w.])", lambda m: f"_{indices[m[0]]}_", text)
    unit_rows = np.eye(len(names) + 1)

    def evaluate(node: ast.expr) -> np.ndarray:
        match node:
            case ast.Constant(int() | float() as number):
                return number * unit_rows[-1]
            case ast.Name(identifier) if re.fullmatch(r"_\d+_", identifier):
                return unit_rows[int(identifier[1:-1])]
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                return evaluate(operand) * (-1 if isinstance(sign, ast.USub) else 1)
            case ast.BinOp(left_node, operator, right_node):
                left = evaluate(left_node)
                right = evaluate(right_node)
                match operator, left[:-1].any(), right[:-1].any():
                    case ast.Add(), _, _:
                        return left + right
                    case ast.Sub(), _, _:
                        return left - right
                    case ast.Mult(), np.False_, _:
                        return left[-1] * right
                    case ast.Mult(), _, np.False_:
                        return left * right[-1]
                    case ast.Div(), _, np.False_ if right[-1]:
                        return left / right[-1]
        raise SyntaxError

    try:
        return evaluate(ast.parse(source.strip(), mode="eval").body)
    except SyntaxError, IndexError:
        raise ValueError(
            f"The contrast {text!r} is not a linear combination of the terms, such as "
            f"'a - 2 * b'. The terms are {format_first_values(names, 20)}."
        ) from None


def _format_contrast(row: np.ndarray, names: Sequence[Hashable]) -> str:
    parts = [
        f"{'-' if value < 0 else '+'} {'' if abs(value) == 1 else f'{abs(value):g} * '}{name}"
        for value, name in zip(row, names, strict=False)
        if value
    ]
    return " ".join(parts).removeprefix("+ ")
