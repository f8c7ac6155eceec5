"""Tables of coefficients and statistics, for a terminal, a notebook or a data frame."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from html import escape
from typing import Any, Self

_LOW_PRECISION_COLUMNS = "p_value", "fmi"
_NUMERIC_STATISTICS = "mean", "std", "median", "q1", "q3"


class Summary(dict[str, list]):
    """A dict of columns that prints as a table, and that data frame constructors accept."""

    def __init__(self, columns: Mapping[str, list], title: str = "", footer: Sequence[str] = ()):
        super().__init__(columns)
        self.title = title
        self.footer = tuple(footer)

    def __repr__(self) -> str:
        rows = self._format_rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([term.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)])
            for term, *cells in rows
        ]
        return "\n".join([self.title, *lines, *self.footer])

    def _repr_html_(self) -> str:
        # These classes stop notebooks from rendering text between dollar signs as math.
        header, *body = self._format_rows()
        rows = "".join(
            f"<tr>{_format_tags('th', row[:1])}{_format_tags('td', row[1:])}</tr>" for row in body
        )
        return (
            '<div class="tex2jax_ignore mathjax_ignore"><table>'
            f"{_format_tags('caption', [self.title])}"
            f"<thead><tr>{_format_tags('th', header)}</tr></thead><tbody>{rows}</tbody></table>"
            f"{_format_tags('p', self.footer)}</div>"
        )

    def _format_rows(self) -> list[tuple[str, ...]]:
        columns = [["", *map(_format_term, self["term"])]]
        for title, values in self.items():
            if title != "term":
                digits = 3 if title in _LOW_PRECISION_COLUMNS else 5
                columns.append(
                    [title, *("" if math.isnan(v) else f"{v:.{digits}g}" for v in values)]
                )
        return list(zip(*columns, strict=True))


class Description(Summary):
    """Descriptive statistics as a dict of numeric columns, which prints as a paper's first table.

    Attributes
    ----------
    text : dict
        The printed cells by column, for export.
    """

    text: dict[str, list[str]]

    @classmethod
    def from_records(
        cls,
        records: Sequence[dict[str, Any]],
        median_variables: Collection[Hashable],
        title: str,
        footer: Sequence[str],
    ) -> Self:
        """Tabulate `records`, of which those whose variable is None count the groups' rows."""
        columns: dict[str, list] = {
            key: [None if r.get(key) is None else str(r[key]) for r in records]
            for key in ("variable", "level", "group")
        }
        for key in "count", "percent", *_NUMERIC_STATISTICS, "n_imputed":
            columns[key] = [float(record.get(key, math.nan)) for record in records]
        description = cls(columns, title, footer)
        rows: dict[str, dict[str, str]] = {}
        for record in records:
            label, cell = _format_record(record, record["variable"] in median_variables)
            is_first_row = not any(record["variable"] == r["variable"] for r in rows.values())
            imputed = f"{record['n_imputed']:,}" if is_first_row and "n_imputed" in record else ""
            row = rows.setdefault(label, {"variable": record["variable"], "Imputed": imputed})
            row[record["group"]] = cell
        titles = [*dict.fromkeys(record["group"] for record in records), "Imputed"]
        description.text = {"variable": list(rows)}
        description.text |= {title: [row[title] for row in rows.values()] for title in titles}
        return description

    def _format_rows(self) -> list[tuple[str, ...]]:
        return [("", *list(self.text)[1:]), *zip(*self.text.values(), strict=True)]


def _format_record(record: dict[str, Any], uses_median: bool) -> tuple[str, str]:
    """Return the row label and the cell of one variable, level and group."""
    variable = record["variable"]
    count = f"{record['count']:,.0f}"
    if variable is None:
        return "n", count
    if record["level"] is not None:
        percent = f" ({record['percent']:.1f})" if "percent" in record else ""
        return f"{variable} = {record['level']}, n (%)", count + percent
    # Three significant digits of the printed spread set the precision of the whole cell.
    spread = record.get("q3", 0) - record.get("q1", 0) if uses_median else record.get("std")
    spread = spread or abs(record.get("median", 0)) or 1
    decimals = max(2 - math.floor(math.log10(spread)), 0)
    text = {k: f"{record[k]:,.{decimals}f}" if k in record else "" for k in _NUMERIC_STATISTICS}
    if uses_median:
        cell = f"{text['median']} [{text['q1']}, {text['q3']}]"
        return f"{variable}, median [Q1, Q3]", cell if text["median"] else ""
    return f"{variable}, mean (SD)", f"{text['mean']} ({text['std']})".removesuffix(" ()")


def _format_term(term: object) -> str:
    return " ".join(map(str, term)) if isinstance(term, tuple) else str(term)


def _format_tags(tag: str, texts: Sequence[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)
