import numpy as np

from skmbm.calibration.stacking import Gate, ValidationResults
from skmbm.models.blanket.gate import estimate_scale_factors
from skmbm.table.layout import Layout


def test_columns_share_evidence_with_those_of_similar_predictability():
    variances = np.repeat([0.01, 0.8], 8)
    columns = np.repeat(np.arange(16), [1, *[40] * 14, 1])  # The outer columns have one cell.
    errors = np.sqrt(variances[columns] * np.where(columns < 8, 0.6, 1.4))
    results = ValidationResults(columns, errors[None], np.log(variances[columns])[None])
    layout = Layout(np.zeros(16, np.int64), np.zeros(16), np.zeros(16, bool))
    factors = estimate_scale_factors(results, Gate(np.zeros((1, 16)), np.zeros(16)), layout)
    assert factors[-1] > 1.5 * factors[0]
