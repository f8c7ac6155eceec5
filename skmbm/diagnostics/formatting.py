"""The text table in which a diagnostic prints its metrics."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def format_metric_table(result: Any, metric_formats: Mapping[str, str]) -> str:
    """Return a line for each of `result.columns`, with the attributes in `metric_formats`."""
    cells = [["column", *map(str, result.columns)]] + [
        [name, *("-" if np.isnan(x) else format(x, format_spec) for x in getattr(result, name))]
        for name, format_spec in metric_formats.items()
    ]
    widths = [max(map(len, column)) for column in cells]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)])
        for row in zip(*cells, strict=True)
    )
