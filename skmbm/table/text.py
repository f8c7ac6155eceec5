"""Classification of text as labels, identifiers, or unparsed numbers and dates."""

import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

MAX_LOW_CARDINALITY = 20
MAX_RATING_SCALE_SIZE = 11  # 0 to 10
_MAX_COINCIDENTAL_UNIQUE_COUNT = 5  # In a tiny table, this many labels may all differ at random.

_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
# float64 represents every integer of `sys.float_info.dig` digits exactly.
_CODE = re.compile(rf"\s*(0\d+|\+\d{{8,}}|\d{{{sys.float_info.dig + 1},}})\s*")
_CURRENCY = (
    r"(?:[A-Z]{0,2}[$¢£¤¥\u20a0-\u20c0]|kr\.?|Fr\.|zł|Kč|Rs\.?|"
    r"USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR|RUB|KRW|SGD|HKD)"
)
_SIGN = r"[-+\u2212\u2013]"
_DIGITS = r"(?:\d{1,3}(?:[.,\s'\u2019_]\d{2,3})*[.,\s'\u2019_]\d{3}|\d+)(?:[.,]\d*)?|[.,]\d+"
_FORMATTED_NUMBER = re.compile(
    rf"['=\"(\s]*{_SIGN}?\s*(?:{_CURRENCY}\s*)?\(?{_SIGN}?(?:{_DIGITS})(?:[eE]{_SIGN}?\d+)?"
    rf"\s*(?:{_CURRENCY}|[%‰])?[-\")\s]*"
)
_CENSORED_NUMBER = re.compile(rf"\s*(?:[<>]=?|[≤≥])\s*(?:{_DIGITS})\s*")
_NUMBER_WITH_UNIT = re.compile(r"\s*[-+]?\d+(?:[.,]\d+)*\s?([^\d\s.,_-]{1,6}[23]?)\s*")
# "136A" or "V45.1", but not a number with a unit, such as "12kg".
_ALPHANUMERIC_CODE = re.compile(r"\s*(?:\d+-?(?:[A-Z]+|[a-f])\d*|[A-Za-z]+-?\d[\w.-]*)\s*")
_EMAIL = re.compile(r"\s*[^@\s]+@[^@\s]+\.\w+\s*")

_MONTH = (  # in English, German, French, Spanish, Italian, Dutch and Portuguese
    r"(?:jan|ene|gen|f[eé][bv]|m[aä]r|mrt|maa|a[pbv]r|ma[yiog]|mei|ju[nli]|giu|lug|aug|ao[uû]|ago|"
    r"se[pt]|o[ckut]t|nov|d[eéi][cz])[^\W\d]{0,7}\.?"
)
_DAY = r"\d{1,2}(?:st|nd|rd|th|er|\.)?"
_YEAR = r"(?:1[6-9]|2[01])\d\d"
_SEPARATOR = r"(?:[-/., ]+|\sde\s)"
_TIME_OF_DAY = (
    r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?\s*(?:[ap]\.?m\.?)?\s*(?:[a-z]{1,4})?\s*(?:[-+]\d\d:?\d*)?"
)
_DATE_FORMATS = (
    rf"{_YEAR}[-/.] ?[01]?\d[-/.] ?[0-3]?\d\.?",
    rf"[0-3]?\d[-/.] ?[0-3]?\d[-/.] ?(?:{_YEAR}|\d\d)",
    rf"{_DAY}{_SEPARATOR}?{_MONTH}(?:{_SEPARATOR}?(?:{_YEAR}|\d\d))?",
    rf"{_MONTH}{_SEPARATOR}(?:{_DAY}{_SEPARATOR})?(?:{_TIME_OF_DAY}\s)?(?:{_YEAR}|\d\d)",
    rf"{_YEAR}{_SEPARATOR}{_MONTH}(?:{_SEPARATOR}{_DAY})?",
    rf"{_YEAR}[-/](?:0\d|1[0-2])|[01]?\d/{_YEAR}|{_YEAR}[- ]?(?:q[1-4]|w\d\d)|q[1-4][- ]{_YEAR}",
    rf"{_YEAR}年\d\d?月(?:\d\d?日)?|{_YEAR}[01]\d[0-3]\dt\d{{4,6}}z?",
)
_DATE = re.compile(
    rf"\s*(?:(?:[^\W\d]{{2,10}}\.?,?\s)?(?:{'|'.join(_DATE_FORMATS)})"
    rf"(?:(?:[t, ]+|\sat\s){_TIME_OF_DAY})?|"
    rf"(?:\d+ days?,? )?{_TIME_OF_DAY})\s*",
    re.IGNORECASE,
)

_UNAMBIGUOUS_MISSING_TOKENS = frozenset(
    ["", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n"]
)
_MISSING_TOKENS = _UNAMBIGUOUS_MISSING_TOKENS | {
    *("-", "--", "\u2013", "\u2014", ".", "..", "*", "missing", "none"),
    *("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
}
_CATEGORICAL_HINT = "; if its values really are labels, list it in categorical_features"


def has_high_cardinality(n_distinct: int, n_observed: int) -> bool:
    """Return whether `n_distinct` is large, and values occur at most twice on average."""
    return n_distinct > MAX_LOW_CARDINALITY and 2 * n_distinct >= n_observed


def is_identifier_column(labels: Sequence[Any], counts: np.ndarray) -> bool:
    """Return whether many of a text column's `labels` each identify one entity."""
    n_unique = int((counts == 1).sum())
    n_observed = int(counts.sum())
    return (
        has_high_cardinality(len(labels), n_observed)
        or (n_unique > MAX_LOW_CARDINALITY and 5 * n_unique >= n_observed)
        or n_unique == n_observed > _MAX_COINCIDENTAL_UNIQUE_COUNT
        or _has_matching_majority(_EMAIL, labels)
    )


def is_number(label: Any) -> bool:
    """Return whether `label` is a number, or text in Python's number syntax."""
    if isinstance(label, str):
        return _NUMBER.fullmatch(label) is not None
    return isinstance(label, int | float | Decimal) and not isinstance(label, bool)


def has_digit_codes(labels: Sequence[Any]) -> bool:
    """Return whether parsing would corrupt a label: "02134", "+4712345678" or too many digits."""
    return any(_matches_pattern(_CODE, label) for label in labels)


def normalize_whitespace(label: Any) -> Any:
    """Return a text `label` in NFC form, with its whitespace stripped and collapsed."""
    return " ".join(unicodedata.normalize("NFC", label).split()) if type(label) is str else label


def normalize_case(label: Any) -> Any:
    """Return a text `label` with normalised whitespace, case-folded."""
    return normalize_whitespace(label).casefold() if type(label) is str else label


def format_label_warnings(labels: Sequence[Any]) -> list[str]:
    """Return warnings about `labels` that may be spelling variants or missing-value markers."""
    messages = []
    labels_by_normal_form = defaultdict(list)
    for label in labels:
        labels_by_normal_form[normalize_case(label)].append(label)
    if variant_groups := [
        " and ".join(map(repr, group)) for group in labels_by_normal_form.values() if len(group) > 1
    ]:
        messages.append(
            f"its labels {'; '.join(variant_groups[:3])} differ only in case or padding, and are "
            "kept apart. If they mean the same, give them one spelling"
        )
    if missing_tokens := [
        label
        for token in sorted(_UNAMBIGUOUS_MISSING_TOKENS)
        for label in labels_by_normal_form.get(token, ())
    ]:
        messages.append(
            f"{missing_tokens[0]!r} is taken as a label. If it marks a missing value, pass "
            f"{_format_missing_values_argument(missing_tokens)}"
        )
    return messages


def format_unparsed_date_warning(labels: Sequence[Any]) -> str | None:
    """Return a warning message if the distinct `labels` are dates or times stored as text."""
    values = [label for label in labels if normalize_case(label) not in _MISSING_TOKENS]
    if not _has_matching_majority(_DATE, values):
        return None
    example = next(label for label in values if _matches_pattern(_DATE, label))
    return (
        f"it holds dates or times that were read as text, such as {example!r}, so the model "
        "cannot use their order. Parse them with pandas.to_datetime or polars' str.to_datetime, "
        f"giving the format, since day and month can be confused{_CATEGORICAL_HINT}"
    )


def check_unparsed_numbers(name: Hashable, labels: Sequence[Any], counts: np.ndarray) -> list[str]:
    """Raise ValueError if `labels`, which occur `counts` times, may be numbers; return warnings."""
    non_numbers = [label for label in labels if not is_number(label)]
    numeric = _find_values_with_common_unit(non_numbers) | {
        x for x in non_numbers if _matches_pattern(_FORMATTED_NUMBER, x)
    }
    # "1", "2", ">2" is a scale, and "0.7", "1.2", "<0.5" a measurement
    if len(labels) > MAX_RATING_SCALE_SIZE or any(
        "." in str(x) for x in set(labels).difference(non_numbers)
    ):
        numeric |= {label for label in non_numbers if _matches_pattern(_CENSORED_NUMBER, label)}
    formatted = [x for x in non_numbers if x in numeric]
    tokens = [x for x in non_numbers if x not in numeric]
    n_numbers = len(labels) - len(tokens)
    are_known_tokens = all(
        normalize_case(str(token)) in _MISSING_TOKENS or token == name for token in tokens
    )
    if not n_numbers or not (are_known_tokens or n_numbers >= max(10, 9 * len(tokens))):
        return []
    if not non_numbers and _are_digit_codes(labels):
        return []
    if (
        len(labels) <= MAX_RATING_SCALE_SIZE
        and not formatted
        and {normalize_case(w) for w in tokens} == {"none"}
    ):
        return []  # "none", "1", "2"
    codes = [
        x
        for x in non_numbers
        if _matches_pattern(_ALPHANUMERIC_CODE, x) and not _matches_pattern(_FORMATTED_NUMBER, x)
    ]
    if codes and name not in tokens:
        remedy = "list it in categorical_features. Otherwise, convert it to numbers"
        # A single code may be a typing error, and a sign, a fraction or a unit marks a quantity.
        is_code = np.array([not str(label).strip().isdigit() for label in labels])
        if not formatted and is_code.sum() == len(codes) and counts[is_code].sum() > 1:
            return [
                f"it holds codes such as {codes[0]!r} among whole numbers, and is read as labels. "
                f"If that is right, {remedy}"
            ]
        raise ValueError(
            f"it holds codes such as {codes[0]!r}, but most of its values resemble numbers. If "
            f"they are labels, {remedy}"
        )
    examples = ", ".join(map(repr, (tokens + formatted)[:3]))
    cause = f"because of {examples}" if non_numbers else f"such as {labels[0]!r}"
    raise ValueError(
        f"it holds numbers that were read as text, {cause}. "
        f"{_format_parsing_hint(name, tokens, formatted)}{_CATEGORICAL_HINT}"
    )


def _format_parsing_hint(name: Hashable, tokens: list[Any], formatted: list[str]) -> str:
    if name in tokens:
        return "Drop the rows that repeat the header"
    if tokens and not any(str(token).strip() for token in tokens) and tokens != [""]:
        argument = _format_missing_values_argument(tokens)
        return f"Read the file with skipinitialspace=True, or pass {argument}"
    if censored_values := [
        label for label in formatted if _matches_pattern(_CENSORED_NUMBER, label)
    ]:
        return (
            f"A value such as {censored_values[0]!r} is a limit: set those values to NaN, convert "
            "the rest to numbers, and declare the limit with censored="
        )
    if formatted:
        return f"Convert it to numbers: {_format_conversion_steps(formatted)}"
    return "Convert it to numbers" + (
        f" or pass {_format_missing_values_argument(tokens)}" if 0 < len(tokens) <= 5 else ""
    )


def _format_conversion_steps(formatted: list[str]) -> str:
    """Describe the steps that let a CSV reader parse the `formatted` numbers."""
    sample = "\n".join(formatted[:1000])
    decimal_comma = re.search(r"\d,(\d{1,2}|\d{4,})(?![\d,.])|\.\d{3},|(?<!\d)0,\d", sample)
    steps = ["read the file with decimal=','"] if decimal_comma else []
    separator_pattern = (
        r"[. '\u2019_\u00a0\u202f\u2009]" if decimal_comma else r"[, '\u2019_\u00a0\u202f\u2009]"
    )
    if match := re.search(rf"\d({separator_pattern})\d{{3}}(?!\d)", sample) or re.search(
        r"\d(\.)\d{3}\.", sample
    ):
        ambiguity_hint = " (or decimal=',', if that is what the comma is)" * (match[1] == ",")
        steps.append(f"read the file with thousands={match[1]!r}{ambiguity_hint}")
    if re.search("[\u2212\u2013]", sample):
        steps.append("replace the typographic minus by '-'")
    if re.search(r"\(|\d-\s*$", sample, re.MULTILINE):
        steps.append("write negative numbers with a leading '-', not with brackets or a last '-'")
    if match := re.search(r"[^-+\d\s.,'\u2019_()\u2212\u2013eE][^\d\s]*|EUR|^'", sample):
        steps.append(f"remove {match[0]!r}")
    return ", and ".join(steps) or "remove all but the digits, the sign and the decimal point"


def _format_missing_values_argument(tokens: list[Any]) -> str:
    return f"missing_values={tokens[0] if len(tokens) == 1 else tokens!r}"


def _find_values_with_common_unit(labels: Sequence[Any]) -> set[str]:
    """Return the `labels` such as "39.1 mm", if too many have one unit to be categories."""
    labels_by_unit = defaultdict(set)
    for label in labels:
        if isinstance(label, str) and (match := _NUMBER_WITH_UNIT.fullmatch(label)):
            labels_by_unit[match[1]].add(label)
    largest_group: set[str] = max(labels_by_unit.values(), key=len, default=set())
    return largest_group if len(largest_group) > MAX_LOW_CARDINALITY else set()


def _matches_pattern(pattern: re.Pattern[str], label: Any) -> bool:
    # No match is long, and the patterns are slow on long text.
    return isinstance(label, str) and len(label) < 80 and pattern.fullmatch(label) is not None


def _has_matching_majority(pattern: re.Pattern[str], labels: Sequence[Any]) -> bool:
    sample = labels[:: len(labels) // 200 + 1]
    return sum(_matches_pattern(pattern, label) for label in sample) > 0.8 * len(sample)


def _are_digit_codes(labels: Sequence[Any]) -> bool:
    """Return whether `labels` are a rating scale ("1" to "5") or codes such as "02134"."""
    if not all(str(label).strip().lstrip("-+").isdigit() for label in labels):
        return False
    return len(labels) <= MAX_RATING_SCALE_SIZE or has_digit_codes(labels)
