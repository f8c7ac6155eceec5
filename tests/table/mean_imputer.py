"""A minimal imputer that exercises the entire table layer."""

import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin

from skmbm.estimators.base import TableEstimator, atomic_fit


class MeanImputer(OneToOneFeatureMixin, TransformerMixin, TableEstimator):
    def __init__(self, categorical_features="from_dtype", missing_values=np.nan):
        self.categorical_features = categorical_features
        self.missing_values = missing_values

    @atomic_fit
    def fit(self, X, y=None):
        matrix = self._fit_schema(X)
        self.notes_ = list(self.schema_.notes)
        self.fills_ = np.zeros(matrix.shape[1])
        for j, column in enumerate(self.schema_.columns):
            observed_values = matrix[~np.isnan(matrix[:, j]), j]
            if column.labels:
                self.fills_[j] = np.bincount(observed_values.astype(int)).argmax()
            elif len(observed_values):
                self.fills_[j] = observed_values.mean()
        return self

    def complete(self, X, keep_dtypes=False):
        matrix = self._encode_table(X)
        filled = np.where(np.isnan(matrix), self.fills_, matrix)
        return self.schema_.complete(X, filled, keep_dtypes=keep_dtypes)

    def transform(self, X):
        return self._format_output(self.complete(X))


def impute_table(X, query=None, keep_dtypes=False, **parameters):
    return MeanImputer(**parameters).fit(X).complete(X if query is None else query, keep_dtypes)
