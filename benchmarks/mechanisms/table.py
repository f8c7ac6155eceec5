"""Switches for the optional mechanisms of the table layer and of the rules."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from unittest.mock import patch

import numpy as np

SCOREBOARDS: tuple[str, ...] = ("fills", "predictions", "rules")

SWITCHES: dict[str, Callable[[], AbstractContextManager]] = {
    "outlier_exclusion": lambda: patch(
        "skmbm.table.standardization.find_outliers", lambda *args: np.empty(0)
    ),
    "near_duplicates": lambda: patch(
        "skmbm.table.duplicates._find_near_duplicates", lambda X: np.arange(len(X))
    ),
    "imputer_calendar": lambda: patch(
        "skmbm.models.blanket.calendar_model._has_effect", lambda *args: False
    ),
    "rule_search": lambda: patch("skmbm.rules.training.find_rules", lambda *args: ()),
    "bracket_search": lambda: patch("skmbm.rules.search.find_brackets", lambda *args: ()),
    "logarithm_search": lambda: patch(
        "skmbm.rules.search.identities.find_logarithms", lambda *args: ()
    ),
    "flag_product_search": lambda: patch(
        "skmbm.rules.search.identities.find_flag_products", lambda *args: ()
    ),
    "observed_sum_search": lambda: patch(
        "skmbm.rules.search.identities._find_observed_sums", lambda *args: []
    ),
    "identity_validation": lambda: patch("skmbm.rules.validation._is_harmful", lambda *args: False),
    "redundant_inputs": lambda: patch(
        "skmbm.rules.ConstraintSet.find_redundant_columns", lambda self: []
    ),
    "plausible_draws": lambda: patch(
        "skmbm.imputation.constraints.plausibility._extend_range", lambda *args: (-np.inf, np.inf)
    ),
    "order_ties": lambda: patch("skmbm.rules.search.orders._has_ties", lambda margins: False),
    "pseudoreplication_test": lambda: patch(
        "skmbm.rules.search._find_pseudoreplicated_rules", lambda *args: []
    ),
}
