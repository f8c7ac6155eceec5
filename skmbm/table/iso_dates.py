"""Parsing and formatting of dates stored as ISO 8601 text.

A format is a spelling with "#" for each digit before the time zone, such as "####-##-## ##:##Z".
"""

import re
from collections import Counter
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np

from skmbm.table.column_data import ColumnData, to_object_array

_ZONE = r"(?P<zone>Z| UTC| ?[-+]\d\d(?::?\d\d)?)?"
_DATE_PATTERN = re.compile(
    r"\d{4}-\d\d-\d\d|(?:1[6-9]|2[01])\d\d-\d\d|"
    rf"(?:\d{{4}}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:[.,]\d{{1,9}})?)?|\d{{8}}T\d{{6}}){_ZONE}",
    re.ASCII,
)
_MONTH_FORMAT = "####-##"
_TIME_RANGE = np.array(["0001-01-01", "9999-12-31T23:59:59.999999"], "M8[us]")


def parse_iso_dates(column_data: ColumnData) -> ColumnData | None:
    """Return `column_data` with datetime labels, or None unless all are ISO 8601 text."""
    if column_data.value_type != "text":
        return None
    try:
        times = [_parse_date(label.strip()) for label in column_data.labels]
    except ValueError:
        return None
    if len({time.tzinfo is None for time in times}) > 1:
        return None
    return replace(column_data, labels=times)


def is_iso_date(label: object) -> bool:
    """Return whether `label` is a valid date in ISO 8601 text."""
    try:
        return isinstance(label, str) and bool(_parse_date(label.strip()))
    except ValueError:
        return False


def infer_date_format(column_data: ColumnData) -> str:
    """Return the most precise format of the ISO 8601 labels, or "" if they are ambiguous."""
    labels = [label.strip() for label in column_data.labels]
    # "2010-11" and "2011-12" may be seasons.
    if all(label[5:] == f"{(int(label[:4]) + 1) % 100:02}" for label in labels):
        return ""
    counts = Counter(map(_get_format, labels))
    return max(counts, key=lambda spelling: (spelling.count("#"), counts[spelling], spelling))


def format_iso_dates(times: np.ndarray, date_format: str) -> np.ndarray:
    """Spell the datetime64 `times` in `date_format`, rounded to its precision.

    `times` are in UTC if `date_format` has a time zone.
    """
    digit_count = date_format.count("#")
    # The start of 1970, and the time one unit of the last digit later.
    epoch, next_time = (
        _parse_date(_fill_digits(date_format, digits))
        for digits in ("19700101".ljust(23, "0"), _increment_epoch_digits(digit_count))
    )
    offset = (epoch.utcoffset() or timedelta()) + (next_time - epoch) / 2
    local_times = np.clip(times.astype("M8[us]") + np.timedelta64(offset), *_TIME_RANGE)
    return to_object_array(
        [
            _fill_digits(date_format, re.sub(r"\D", "", text) + "000")
            for text in np.datetime_as_string(local_times).tolist()
        ]
    )


def _increment_epoch_digits(digit_count: int) -> str:
    return str(int("19700101".ljust(digit_count, "0")[:digit_count]) + 1)


def _fill_digits(date_format: str, digits: str) -> str:
    return date_format.replace("#", "{}").format(*digits)


def _parse_date(text: str) -> datetime:
    if not _DATE_PATTERN.fullmatch(text):
        raise ValueError(f"{text!r} is not an ISO 8601 date")
    if len(text) == len(_MONTH_FORMAT):
        text += "-01"
    return datetime.fromisoformat(text.replace(" UTC", "Z"))


def _get_format(text: str) -> str:
    match = _DATE_PATTERN.fullmatch(text)
    zone = (match and match["zone"]) or ""
    return re.sub(r"\d", "#", text.removesuffix(zone)) + zone
