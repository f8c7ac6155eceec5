"""The imputer's methods for multiple imputation."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from skmbm._runtime.random import draw_seed
from skmbm._runtime.validation import check_choice, check_integer
from skmbm._runtime.warning import warn_caller
from skmbm.analysis.imputed_tables import ImputedTables
from skmbm.estimators.blanket_base import BlanketEstimator
from skmbm.estimators.blanket_model import MarkovBlanketModel
from skmbm.estimators.imputation_model import (
    ConditionalDescriber,
    build_imputation_problem,
    find_complete_column,
)
from skmbm.estimators.parameters import create_workers, validate_bounds
from skmbm.estimators.shifts import parse_shifts
from skmbm.groups.detection import warn_undeclared_groups
from skmbm.imputation.api import draw_imputations
from skmbm.imputation.constraints.rounding import add_rounding_errors
from skmbm.imputation.partition import TrialOptions, impute_table
from skmbm.imputation.reference import STRATEGIES, Reference
from skmbm.table import wrap_table
from skmbm.table.circular import wrap_outputs


class MultipleImputer(ConditionalDescriber, BlanketEstimator):
    """Base class of `GibbsImputer` that samples imputed tables."""

    model_: MarkovBlanketModel
    bounds_: np.ndarray
    min_value: Any
    max_value: Any

    def sample_imputations(
        self,
        X: Any,
        n_imputations: int = 5,
        random_state: Any = None,
        *,
        analysis: str | Sequence[str] | None = None,
        shift: Mapping[Hashable, Any] | None = None,
        shift_inside: bool = False,
        by: Hashable | None = None,
        reference: Mapping[Hashable, Any] | None = None,
        strategy: str | None = None,
    ) -> list[Any]:
        """Draw completed tables for multiple imputation.

        Each comes from a separate Gibbs chain, which also draws the model's parameters, so that
        together they reflect the uncertainty of the model as well as the noise. Combine analyses
        with `pool`.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Usually the training table. Other rows are imputed, and do not update the model unless
            `groups` or `time` is set.
        n_imputations : int, default=5
        random_state : int, RandomState or Generator, default=None
            By default, the estimator's `random_state`.
        analysis : str or list of str, default=None
            The formula of each analysis model, such as ``"y ~ x * z"``, with which the imputations
            are made compatible. A response of two labels, or of zeros and ones, means a logistic
            model, any other number a linear one, and ``Surv(time, event)`` a Cox model. A formula
            is evaluated as Python code.
        shift : dict, default=None
            For sensitivity analysis, by column. A numeric column's entry is added to its draws,
            in its units. For a categorical or binary column, it is a dict from a value to an amount
            to add to that value's log odds. An amount is one number, or one for each row of X;
            a Series is matched to X by its index. Only declared bounds and rules limit a shift.
        shift_inside : bool, default=False
            Whether shifts act in every sweep, so that the other columns' draws respond to them. By
            default those are unchanged.
        by : name or index, default=None
            A complete column, such as the arm of a trial. Each of its values gets a separate
            imputation model. With `groups`, it must be constant within them.
        reference : dict, default=None
            The arm column and its reference value, as in ``{"arm": "placebo"}``, for a table of
            scheduled visits with `groups` and `time`. After a group's last observed value, a
            numeric column follows `strategy`. Earlier missing values stay missing at random.
            `shift` is added afterwards.
        strategy : {"jump_to_reference", "copy_reference", "copy_increments"}, default=None
            The means of a dropout: those of its arm, then those of the reference; those of the
            reference at all visits; or those of its arm, then the reference's changes. With
            `reference`, the default is ``"jump_to_reference"``.

        Returns
        -------
        list of tables of the input's container type and dtypes
        """
        check_is_fitted(self, "model_")
        table = wrap_table(X)
        X_encoded = self._encode_table(table)
        n_imputations = check_integer("n_imputations", n_imputations, 1)
        seed = draw_seed(self.random_state if random_state is None else random_state)
        declared_bounds = validate_bounds(self.min_value, self.max_value, self.schema_)
        shifts = parse_shifts(
            shift, table, self.schema_, self.model_.core_.scaling, declared_bounds
        )
        if not isinstance(shift_inside, bool | np.bool_):
            raise ValueError(f"shift_inside must be True or False, got {shift_inside!r}.")
        options = TrialOptions(
            None if by is None else find_complete_column("by", by, self.schema_, X_encoded),
            self._parse_reference(reference, strategy, X_encoded),
        )
        if options.reference and shift_inside:
            raise ValueError("shift_inside=True cannot be combined with reference.")
        if self.model_._keys.group is None and np.isnan(X_encoded).any():
            warn_undeclared_groups(X_encoded, self.schema_.columns)
        model = self.model_
        if model.direction == "past":
            warn_caller(
                'direction="past" does not apply to sample_imputations: each draw depends on later '
                'rows too. Pass only the earlier rows, or fit with direction="auto".'
            )
        workers = create_workers(self)
        limits = model._compute_series_limits(table, X_encoded, self.bounds_, is_draw=True)
        problem, chain_groups = build_imputation_problem(model, table, X_encoded, analysis, workers)
        draw = partial(
            draw_imputations,
            n_imputations=n_imputations,
            seed=seed,
            workers=workers,
            shift_inside=bool(shift_inside),
        )
        imputations = impute_table(problem, chain_groups, draw, shifts, options, seed)
        imputations = add_rounding_errors(problem, X_encoded, self.bounds_, imputations, seed)
        imputations = (
            model.rulebook_.clip_imputations(
                X_imputed[:, : table.shape[1]], np.isnan(X_encoded), declared_bounds
            )
            for X_imputed in imputations
        )
        missing_counts = self.schema_.get_missing_mask(table).sum(axis=0).tolist()
        table = model._fill_group_labels(table)
        tables = [
            self.schema_.complete(
                table,
                wrap_outputs(
                    model._circular_columns,
                    limits.adjust_draws(X_imputed),
                    True,
                ),
                keep_dtypes=True,
                fill_empty_columns=False,
            )
            for X_imputed in imputations
        ]
        return ImputedTables(tables, dict(zip(table.names, missing_counts, strict=True)))

    def _get_blanket_model(self) -> MarkovBlanketModel:
        return self.model_

    def _parse_reference(
        self, reference: Mapping[Hashable, Any] | None, strategy: str | None, X_encoded: np.ndarray
    ) -> Reference | None:
        if reference is None:
            if strategy is not None:
                raise ValueError("strategy needs reference, as in reference={'arm': 'placebo'}.")
            return None
        if not isinstance(reference, Mapping) or len(reference) != 1:
            raise ValueError(
                "reference must be a dict from one column to its reference value, as in "
                f"{{'arm': 'placebo'}}, got {reference!r}."
            )
        ((name, value),) = reference.items()
        j = find_complete_column("reference", name, self.schema_, X_encoded)
        try:
            code = self.schema_.columns[j].encode_value(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"In reference: {error}") from None
        strategy = STRATEGIES[0] if strategy is None else strategy
        return Reference(j, code, check_choice("strategy", strategy, STRATEGIES))
