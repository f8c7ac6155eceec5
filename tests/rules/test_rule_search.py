"""True rules are detected and formatted, and tables without rules give no false positives."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.rule_tables import NULL_KINDS, PLANTED, make_null_table, make_planted_table
from skmbm.rules.search import find_rules
from skmbm.table import Schema
from tests.masking import mask_cells

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ROW_COUNT = 600


def detect_rules(table):
    frame = pd.DataFrame(table)
    schema = Schema.learn(frame)
    return find_rules(schema.encode(frame), schema.columns)


def detect_rule_texts(table):
    return [repr(rule) for rule in detect_rules(table)]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("kind", PLANTED)
@pytest.mark.parametrize(("missing_rate", "n_outliers"), [(0, 0), (0.2, 4)])
def test_planted_rule_is_detected_with_missing_values_and_outliers(
    kind, missing_rate, n_outliers, rng
):
    frame, names = make_planted_table(kind, 800, 12, rng, missing_rate, n_outliers)
    assert names in [set(frame.columns[list(rule.columns)]) for rule in detect_rules(frame)]


@pytest.mark.parametrize("kind", NULL_KINDS)
def test_tables_without_rules_give_none(kind, rng):
    for shape in (20, 5), (20, 200), (150, 30), (1000, 8):
        assert detect_rule_texts(make_null_table(kind, *shape, 0.5, rng)) == []


def test_duplicate_rows_add_no_evidence(rng):
    frame = make_null_table("mixed", 25, 14, 0.5, rng)
    assert detect_rule_texts(pd.concat([frame] * 10)) == []


@pytest.mark.parametrize(
    ("compute", "expected_text"),
    [
        (lambda a, b: a + b, "y = a + b"),
        (lambda a, b: a - b, "a = b + y"),
        (lambda a, b: 100 - a - b, "a + b + y = 100"),
        (lambda a, b: ((a + b) / 2).round(1), "y = 0.5 * a + 0.5 * b"),
        (lambda a, b: (1.8 * a + 32).round(1), "y = 1.8 * a + 32"),
        (lambda a, b: (0.3 * a + 0.7 * b).astype("f4"), "y = 0.3 * a + 0.7 * b"),
        (lambda a, b: (a * b).round(2), "y = a * b"),
        (lambda a, b: (100 * a / b).round(1), "a = b * y / 100"),
        (lambda a, b: (703 * a / b**2).round(2), "y = 703 * a / b**2"),
        (lambda a, b: np.floor(1e4 * a / b**2 * 100) / 100, "y = 10000 * a / b**2"),
        (lambda a, b: a**2, "y = a**2"),
        (lambda a, b: np.log(a), "y = log(a)"),
        (lambda a, b: np.log1p(a).round(3), "y = log(a + 1)"),
        (lambda a, b: np.log10(a + 0.5).round(5), "y = log10(a + 0.5)"),
        (lambda a, b: -np.log10(a / 100).astype("f4"), "y = -log10(a) + 2"),
    ],
)
def test_identities_are_formatted_conventionally(compute, expected_text, rng):
    a, b = rng.gamma(6, 5, (2, ROW_COUNT)).round(2)
    assert detect_rule_texts({"a": a, "b": b, "y": compute(a, b)})[0] == expected_text


def test_offset_of_a_logarithm_is_not_taken_for_rounding(rng):
    count = rng.poisson(6, ROW_COUNT) * rng.integers(9, size=ROW_COUNT)
    assert detect_rule_texts({"n": count, "y": np.log(count + 0.5)}) == ["y = log(n + 0.5)"]


def test_logarithm_masks_no_identity_of_its_argument(rng):
    table = pd.DataFrame(rng.normal(30, 5, (ROW_COUNT, 6)).round(1), columns=list("abcdef"))
    table["total"] = table.sum(axis=1)
    table["log_total"] = np.log(table.total)
    expected = ["total = a + b + c + d + e + f", "log_total = log(total)"]
    assert detect_rule_texts(table) == expected


def test_numeric_bracket_replaces_its_order(rng):
    age = rng.integers(18, 90, ROW_COUNT)
    assert detect_rule_texts({"age": age, "decade": age // 10 * 10}) == ["age determines decade"]


def test_a_product_with_zeros_and_negative_factors(rng):
    count = rng.integers(-2, 9, ROW_COUNT)
    price = rng.gamma(3, 5, ROW_COUNT).round(2)
    assert detect_rule_texts({"count": count, "price": price, "total": count * price}) == [
        "total = count * price"
    ]


@pytest.mark.parametrize(
    ("compute", "expected_text"),
    [
        (lambda a, b: a * b, "y = a * b"),
        (lambda a, b: (a * b).round(1), "y = a * b"),
        (lambda a, b: ((a + b) / 2).round(1), "y = 0.5 * a + 0.5 * b"),
    ],
)
def test_the_more_accurate_of_a_sum_and_a_product_is_kept(compute, expected_text, rng):
    a, b = rng.normal([100, 50], [1.5, 0.75], (ROW_COUNT, 2)).round(1).T
    assert detect_rule_texts({"a": a, "b": b, "y": compute(a, b)}) == [expected_text]


def test_a_total_of_many_scores(rng):
    items = pd.DataFrame(
        np.rint(rng.normal(3, 0.7, (ROW_COUNT, 1)) + rng.normal(size=(ROW_COUNT, 20))).clip(1, 5)
    )
    table = mask_cells(items.assign(total=items.sum(axis=1)), 0.03, rng)
    assert detect_rule_texts(table) == ["total = " + " + ".join(f"x{j}" for j in range(20))]


def test_a_sum_among_far_more_columns_than_rows(rng):
    table = pd.DataFrame(rng.normal(size=(60, 150))).add_prefix("c")
    assert detect_rule_texts(table.assign(total=table.c3 + table.c7)) == ["total = c3 + c7"]


def test_sum_with_small_term_and_sparse_term(rng):
    parts = {"a": rng.gamma(2, 1e4, ROW_COUNT).round(), "tip": rng.integers(3, size=ROW_COUNT)}
    parts["fee"] = np.where(rng.random(ROW_COUNT) < 0.015, rng.integers(5, 500, ROW_COUNT), 0)
    assert detect_rule_texts(parts | {"total": sum(parts.values())}) == ["total = a + tip + fee"]


def test_nested_totals_and_the_margins_of_a_grid(rng):
    a, b, c, d = rng.gamma(3, 9, (4, ROW_COUNT)).round(1)
    table = {"a": a, "b": b, "c": c, "d": d, "ab": a + b, "cd": c + d, "ac": a + c, "bd": b + d}
    table["all"] = a + b + c + d
    identities = [rule for rule in detect_rules(table) if hasattr(rule, "constant")]
    rows = np.zeros((len(identities), len(table)))
    for row, rule in zip(rows, identities, strict=True):
        row[list(rule.columns)] = rule.coefficients
    assert len(identities) == np.linalg.matrix_rank(rows) == 5


def test_dates_and_durations(rng):
    start = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(900, size=ROW_COUNT), "D")
    stay = pd.to_timedelta(rng.geometric(0.1, ROW_COUNT), "D")
    assert detect_rule_texts({"start": start, "stay": stay, "end": start + stay}) == [
        "end = start + stay"
    ]
    assert detect_rule_texts(
        {"a": start, "b": start + stay, "c": start + 3 * stay + stay[::-1]}
    ) == [
        "a <= b",
        "b <= c",
    ]


@pytest.mark.parametrize("min_difference", [0, 1])
def test_order_of_integers(min_difference, rng):
    start = rng.integers(3650, size=ROW_COUNT)
    assert detect_rule_texts(
        {"a": start, "b": start + rng.geometric(0.2, ROW_COUNT) - 1 + min_difference}
    ) == ["a <= b"]


def test_a_total_of_parts_that_are_mostly_zero(rng):
    parts = rng.lognormal(3, 1, (150, 4)).round(2) * (rng.random((150, 4)) < 0.15)
    assert detect_rule_texts(np.c_[parts, parts.sum(axis=1)]) == ["x4 = x0 + x1 + x2 + x3"]


def test_approximate_relation_or_offset_is_not_a_rule(rng):
    a, b, noise = rng.normal(size=(3, ROW_COUNT))
    assert (
        detect_rule_texts(
            {"a": a, "b": b, "near": a + b + 0.01 * noise, "above": a + 3.5 + noise[::-1]}
        )
        == []
    )


@pytest.mark.parametrize("dtype", [bool, int])
def test_adjacent_one_hot_groups_with_rare_and_dropped_categories(dtype, rng):
    first = pd.get_dummies(
        rng.choice(list("abcd"), ROW_COUNT, p=[0.6, 0.3, 0.095, 0.005]), dtype=dtype
    )
    second = pd.get_dummies(rng.choice(list("wxyz"), ROW_COUNT), dtype=dtype, drop_first=True)
    expected = ["exactly one of a, b, c, d", "at most one of x, y, z"]
    assert detect_rule_texts(pd.concat([first, second], axis=1)) == expected


def test_labels_that_determine_values(rng):
    sex = rng.choice(["f", "m"], ROW_COUNT)
    pregnant = (sex == "f") & (rng.random(ROW_COUNT) < 0.5)
    assert detect_rule_texts({"sex": sex, "pregnant": pregnant}) == [
        "sex = 'm' forces pregnant = False"
    ]


def test_pseudoreplicated_rows_add_no_evidence(rng):
    school = rng.integers(12, size=ROW_COUNT)
    table = {"school": school, "kind": np.where(school < 3, "private", "state")}
    table |= {"area": np.where(school < 7, "town", "country"), "mark": rng.normal(size=ROW_COUNT)}
    assert detect_rule_texts(table) == ["school determines kind", "school determines area"]


def test_rare_events_are_not_treated_as_outliers(rng):
    group = rng.choice(["a", "b"], 4000)
    fraud = rng.random(4000) < np.where(group == "a", 0.003, 0.1)
    assert detect_rule_texts({"group": group, "fraud": fraud}) == []


def test_whole_numbers_keep_their_constant(rng):
    first, count = rng.integers(1, 200, (2, ROW_COUNT))
    table = {"first": first, "count": count, "last": first + count - 1}
    (rule,) = detect_rules(table)
    assert (repr(rule), rule.is_rounded) == ("last = first + count - 1", False)


def test_trend_in_a_row_number_is_not_an_identity():
    index = np.arange(ROW_COUNT)
    quarters = index / 9.3 + 0.6 * np.sin(index / 70)
    assert (
        detect_rule_texts({"index": index, "year": quarters // 4, "quarter": quarters % 4 // 1})
        == []
    )
    assert detect_rule_texts({"index": index, "id": index + index // 250}) == ["index <= id"]


def test_drifting_series_have_no_order():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        level, margin = rng.normal(size=(2, ROW_COUNT)).cumsum(axis=1)
        assert detect_rule_texts({"a": level, "b": level + 0.2 * (margin - margin.min())}) == []


def test_rare_flags_with_a_negative_correlation_force_nothing(rng):
    z = rng.multivariate_normal([0, 0], [[1, -0.7], [-0.7, 1]], 10_000)
    assert detect_rule_texts((z > 1.2) * 1) == []


def test_brackets_tolerate_entry_errors_and_are_not_clusters(rng):
    income = rng.lognormal(4, 0.5, ROW_COUNT).round()
    band = np.array(["low", "mid", "high"])[np.digitize(income, [40, 80])]
    band[:3] = "mid", "high", "low"
    (rule,) = detect_rules({"income": income, "band": band})
    assert (repr(rule), *rule.keys[1:], *rule.maxima[:2]) == (
        "income determines band",
        40,
        80,
        39,
        79,
    )
    species = rng.integers(2, size=ROW_COUNT)
    assert (
        detect_rule_texts({"size": rng.random(ROW_COUNT) + 3 * species, "species": species}) == []
    )


@pytest.mark.parametrize("table", [[[1.0]], [[np.nan, np.nan]], np.eye(3), [[1e140, 1], [0, 2]]])
def test_degenerate_tables(table):
    assert detect_rule_texts(table) == []
