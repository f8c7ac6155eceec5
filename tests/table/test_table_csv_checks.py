"""CSV files that are silently parsed incorrectly raise an error with the cause and the fix."""

import io
import re

import pandas as pd
import polars as pl
import pytest

from skmbm.table import Schema

ROWS = [["age", "pay", "town"], *([str(20 + i), f"{i}.5", "abc"[i % 3]] for i in range(40))]
parametrize_readers = pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv])


def to_csv_buffer(rows, separator=","):
    return io.StringIO("".join(separator.join(row) + "\n" for row in rows))


@parametrize_readers
@pytest.mark.parametrize("separator", [";", "\t", "|", " "])
@pytest.mark.parametrize("categorical_features", ["from_dtype", "all"])
def test_a_wrong_separator_raises(read_csv, separator, categorical_features):
    with pytest.raises(ValueError, match=f"separator.*sep={re.escape(repr(separator))}"):
        Schema.learn(
            read_csv(to_csv_buffer(ROWS, separator)), categorical_features=categorical_features
        )


def test_semicolons_with_decimal_commas_or_without_a_header():
    decimal_comma_rows = [[cell.replace(".", ",") for cell in row] for row in ROWS]
    for frame in (
        pd.read_csv(to_csv_buffer(decimal_comma_rows, ";")),
        pd.read_csv(to_csv_buffer(ROWS, ";"), header=None),
    ):
        with pytest.raises(ValueError, match="sep=';'"):
            Schema.learn(frame)


@pytest.mark.parametrize(
    ("read_csv", "title"),
    [
        (pd.read_csv, [["Staff"]]),
        (pd.read_csv, [["Staff", "", ""], ["", "", ""]]),
        (pd.read_csv, [["Staff", "2024", ""], ["by town", "", ""]]),
        (pl.read_csv, [["Staff", "", ""]]),
    ],
)
def test_a_title_above_the_header(read_csv, title):
    with pytest.raises(ValueError, match=r"title row.*skiprows"):
        Schema.learn(read_csv(to_csv_buffer(title + ROWS)))


@pytest.mark.parametrize(
    ("rows", "separator", "message"),
    [
        ([["sep=", ""], *ROWS], ",", "'sep='.*skiprows=1"),
        (
            [ROWS[0], ["years", "EUR", ""], *ROWS[1:]],
            ",",
            r"'years' in column 'age'.*skiprows=\[1\]",
        ),
        ([*ROWS, ["", "800", "Total"]], ",", "'pay'.*row of totals"),
        ([*ROWS, ["1", "", "a"]], ", ", "' pay'.*skipinitialspace"),
    ],
)
def test_non_data_lines_and_leading_spaces_raise(rows, separator, message):
    with pytest.raises(ValueError, match=message):
        Schema.learn(pd.read_csv(to_csv_buffer(rows, separator)))


def test_a_repeated_header():
    with pytest.raises(ValueError, match=r"'age'.*repeat the header"):
        Schema.learn(pd.read_csv(to_csv_buffer(ROWS + ROWS)))


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"P(y|x), in %": [1.0, 2, 3]}),
        pd.DataFrame({"home town": ["New York", "San Diego", "New York"]}),
        pd.DataFrame({"name": ["Doe, Jane", "Roe, Joe", "Poe, Al"]}),
        pd.DataFrame({"x": [1.0, 2, 3]}, index=["a", "b", "c"]),
        pd.DataFrame({"Unnamed: 0": ["a", "b", "c"], "x": ["u", "v", "u"]}),
    ],
)
def test_valid_tables_pass_the_csv_checks(frame):
    assert Schema.learn(frame).names == tuple(frame.columns)


@pytest.mark.parametrize(
    "date_format",
    [
        *("%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%Y/%m/%d", "%d-%b-%y", "%d%b%Y"),
        *("%d %B %Y", "%B %d, %Y", "%A, %B %d, %Y", "%b-%y", "%d. %B %Y", "%H:%M"),
        *("%Y-%m-%d %H:%M EST", "%m/%d/%Y %I:%M %p"),
        *("%a %b %d %H:%M:%S %Y", "%a, %d %b %Y %H:%M:%S GMT", "%Y年%m月%d日"),
    ],
)
def test_unparsed_dates_emit_a_warning(date_format):
    days = pd.date_range("2020", periods=60, freq="20011min").strftime(date_format).tolist()
    with pytest.warns(UserWarning, match=r"'day'.*dates or times.*to_datetime"):
        Schema.learn(pd.DataFrame({"day": [*days, "unknown"]}))
    with pytest.warns(UserWarning, match="'day'.*dates or times"):
        Schema.learn(pd.DataFrame({"day": days[:4]}))
    assert Schema.learn(pd.DataFrame({"day": days}), categorical_features=["day"]).n_labels > 20


@pytest.mark.parametrize(
    ("values", "expected_hint"),
    [
        (["1,5", "2"], "decimal=','"),
        (["1.234,50", "2"], r"decimal=',', and read the file with thousands='\.'"),
        (["1,234", "2"], r"thousands=',' \(or decimal"),
        (["1 234", "2"], "thousands=' '"),
        (["1\u202f234,5", "2"], "decimal=',', and .*thousands="),
        (["1'234.50", "2"], 'thousands="\'"'),
        (["(12.50)", "2"], "brackets"),
        (["12.50-", "2"], "leading '-'"),
        (["\u22123", "2"], "typographic minus"),
        (["USD 50", "USD 60"], "remove 'USD'"),
        (["50 €", "60 €"], "remove '€'"),
        (["₹1,23,456", "₹5"], "thousands=','.*remove '₹'"),
        (["<0.5", "0.7"], "limit.*censored="),
        (["#DIV/0!", "-", "2"], r"missing_values=\['#DIV/0!', '-'\]"),
    ],
)
def test_formatted_numbers_raise_with_a_parsing_hint(values, expected_hint):
    with pytest.raises(ValueError, match=f"'pay'.*numbers that were read as text.*{expected_hint}"):
        Schema.learn(pd.DataFrame({"pay": values}))


@pytest.mark.parametrize("token", ["", " ", "?", "NA"])
def test_a_missing_value_token_among_labels_emits_a_warning(token):
    with pytest.warns(UserWarning, match=f"'x'.*missing_values={re.escape(repr(token))}"):
        Schema.learn(pl.DataFrame({"x": ["yes", "no", token]}))
