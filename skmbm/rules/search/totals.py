"""Detection of totals and means that skip missing items, as `DataFrame.sum` does."""

from dataclasses import replace

import numpy as np

from skmbm.rules.identities import Identity, LinearIdentity, ObservedTotal
from skmbm.rules.search.significance import (
    SearchTable,
    compute_neg_log_p_value,
    compute_significance_threshold,
)


def classify_total(table: SearchTable, identity: Identity) -> Identity:
    """Return `identity` as an `ObservedTotal` if the incomplete rows show that it is one."""
    if not isinstance(identity, LinearIdentity):
        return identity
    is_negative = identity.coefficients < 0
    if is_negative.sum() != 1 or len(identity.columns) < 3:
        return identity
    total = identity.columns[is_negative.argmax()]
    missing_mask = np.isnan(table.rows[:, identity.columns])
    is_incomplete = missing_mask.any(axis=1)
    is_informative = is_incomplete & ~np.isnan(table.rows[:, total])
    if not (row_count := int(is_informative.sum())):
        return identity
    # Under the null hypothesis the total includes the missing items. It then equals the aggregate
    # of the others as often as it does in complete rows that are given the same missing patterns.
    null_rows = table.rows[~is_incomplete]
    null_mask = np.resize(missing_mask[is_informative], (len(null_rows), len(identity.columns)))
    null_rows[:, identity.columns] = np.where(null_mask, np.nan, null_rows[:, identity.columns])
    for is_prorated in False, True:
        # A mean of fewer items may need rounding where the mean of all does not.
        tolerance = identity.tolerance + is_prorated * table.profiles[total].rounding_error
        rule = ObservedTotal(**vars(identity), is_prorated=is_prorated)
        rule = replace(rule, tolerance=tolerance)
        null_rate = (rule.find_partial_rows(null_rows).sum() + 1) / (len(null_rows) + 2)
        # Missingness may depend on the values, which is allowed to double the odds.
        null_rate = 2 * null_rate / (1 + null_rate)
        mismatch_count = row_count - int(rule.find_partial_rows(table.rows).sum())
        neg_log_p_value = compute_neg_log_p_value(row_count, mismatch_count, 1 - null_rate)
        if neg_log_p_value >= compute_significance_threshold(2):
            return rule
    return identity
