"""Choice of imputed labels, and of the inputs of user functions, that satisfies the rules."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr, softmax
from scipy.stats import qmc

from skmbm._runtime.parallel import split_row_batches
from skmbm.rules.constraint_set import ConstraintSet
from skmbm.rules.declared import ApplicabilityRule, DerivedRule, FunctionRule
from skmbm.rules.detected import BracketRule, FunctionalDependency, OneHotRule
from skmbm.rules.identities import LinearIdentity
from skmbm.rules.projection import get_numeric_rules
from skmbm.table.column import Column

_CANDIDATE_COUNT = 64
_VIOLATION_PROBABILITY = 1e-30  # Of an inapplicable value; not 0, so other rules still count.
_CANDIDATE_RANGE_STD = 4.0  # Half-width of the range of a numeric cell's candidates.
# Both exceed any log probability in magnitude.
_SOFT_PENALTY = 1e3
_HARD_PENALTY = 1e6


@dataclass
class CategoricalConstraintSolver:
    """Revises a table's point imputations in place.

    Attributes
    ----------
    constraints : ConstraintSet
    columns : tuple of Column
    X_filled : ndarray
    free_mask : ndarray of bool
        The cells that may still change.
    stds : ndarray
        The model's standard deviation of the numbers that depend on a free label; else NaN.
    predict_proba : callable
        Takes a categorical column and row indices; returns each code's probability.
    predict_quantiles : callable
        Takes a numeric column, row indices and (levels, 1) probabilities.
    """

    constraints: ConstraintSet
    columns: tuple[Column, ...]
    X_filled: np.ndarray
    free_mask: np.ndarray
    stds: np.ndarray
    predict_proba: Callable[[int, np.ndarray], np.ndarray]
    predict_quantiles: Callable[[int, np.ndarray, np.ndarray], np.ndarray]

    def enforce_one_hot(self, group: OneHotRule) -> None:
        """Set the most probable free column of `group` to 1 in each row."""
        is_free = self.free_mask[:, group.columns]
        label_probabilities = np.where(is_free, self.X_filled[:, group.columns], 0.0)
        for member_index, j in enumerate(group.columns):
            if self.columns[j].labels:
                for rows, probabilities in self._iter_probability_batches(
                    j, np.flatnonzero(is_free[:, member_index])
                ):
                    label_probabilities[rows, member_index] = probabilities[:, 1]
        best_indices = np.where(is_free, label_probabilities, -1).argmax(axis=1)
        has_active_member = group.exhaustive | (
            label_probabilities.max(axis=1) > 1 - label_probabilities.cumsum(axis=1)[:, -1]
        )
        has_active_member &= ~((self.X_filled[:, group.columns] == 1) & ~is_free).any(axis=1)
        for member_index, j in enumerate(group.columns):
            self._assign_values(
                j,
                is_free[:, member_index],
                ((best_indices == member_index) & has_active_member)[is_free[:, member_index]],
            )

    def enforce_dependencies(self) -> None:
        """Choose each source among the labels that its targets permit, finest source first."""
        by_source: dict[int, list[FunctionalDependency]] = {}
        for rule in sorted(
            self.constraints.get_rules(FunctionalDependency), key=lambda rule: -len(rule.keys)
        ):
            if rule.shared_values is not None:
                rule = replace(rule, values=np.fmax(rule.values, rule.shared_values))
            if not isinstance(rule, BracketRule):
                by_source.setdefault(rule.source, []).append(rule)
        for source, rules in sorted(
            by_source.items(), key=lambda item: not self.columns[item[0]].labels
        ):
            if self.columns[source].labels:
                self._choose_dependency_source(source, rules)
            self._propagate_dependencies(rules, by_source)

    def has_targets_in_identities(self) -> bool:
        """Return whether the choice of a label affects a linear identity."""
        targets = {rule.target for rule in self.constraints.get_rules(FunctionalDependency)}
        identities = self.constraints.get_rules(LinearIdentity)
        return self.constraints.uses_distributions and any(
            targets.intersection(rule.columns) for rule in identities
        )

    def enforce_brackets(self) -> None:
        """Move a free number into its most probable bracket, or else look up its bracket.

        A numeric code that its number leaves open keeps its mean, which has the least error.
        """
        projected_columns = {j for r in get_numeric_rules(self.constraints) for j in r.columns}
        brackets = self.constraints.get_rules(BracketRule)
        for rule in sorted(brackets, key=lambda rule: rule.source not in projected_columns):
            numbers = self.X_filled[:, rule.source]
            labels = self.X_filled[:, rule.target]
            has_free_number = self.free_mask[:, rule.source]
            is_movable = has_free_number & (rule.source not in projected_columns)
            is_free = self.free_mask[:, rule.target] & ~np.isnan(numbers)
            lowest, highest = np.sort(rule.find_candidate_targets(numbers), axis=0)
            is_mean = (labels % 1 > 0) & (has_free_number | (lowest < labels) & (labels < highest))
            is_candidate = (labels == lowest) | (labels == highest)
            is_kept = is_mean | is_candidate | is_movable & np.isin(labels, rule.values)
            np.copyto(labels, rule.lookup_targets(numbers), where=is_free & ~is_kept)
            # Between two brackets, another rule may still decide.
            self.free_mask[is_free, rule.target] = ((lowest < highest) & ~is_movable)[is_free]
            rows = is_movable & rule.find_violations(self.X_filled)
            numbers[rows] = np.clip(numbers[rows], *rule.get_source_bounds(labels[rows]))

    def enforce_applicability(self, missing_mask: np.ndarray) -> None:
        """Choose the free inputs of conditions, given which dependent cells are observed."""
        root_sources = [
            self._find_root_sources(rule) for rule in self.constraints.get_rules(ApplicabilityRule)
        ]
        condition_columns = sorted({j for sources in root_sources for j in sources})
        # 0.7 is not a valid flag.
        for j in (j for j in condition_columns if self.columns[j].is_integer):
            self.X_filled[self.free_mask[:, j], j] = np.rint(self.X_filled[self.free_mask[:, j], j])
        # A nested condition's root sources include those of its parent, so only maximal sets are
        # needed.
        maximal_source_sets = [
            rule_sources
            for rule_sources in root_sources
            if not any(set(rule_sources) < set(other) for other in root_sources)
        ]
        for sources in dict.fromkeys(map(tuple, maximal_source_sets)):
            rules = zip(self.constraints.get_rules(ApplicabilityRule), root_sources, strict=True)
            related_rules = [
                rule for rule, rule_sources in rules if set(rule_sources).intersection(sources)
            ]
            self._revise_sources(related_rules, list(sources), missing_mask)
        self.free_mask[:, [j for j in condition_columns if self.columns[j].labels]] = False

    def enforce_derived(self, rule: DerivedRule, missing_mask: np.ndarray) -> None:
        """Revise the free sources of `rule` where they do not reproduce its observed value."""
        self._revise_sources([rule], self._find_root_sources(rule), missing_mask)

    def _assign_values(self, column: int, rows: np.ndarray, values: np.ndarray) -> None:
        self.X_filled[rows, column] = values
        self.free_mask[rows, column] = False

    def _iter_probability_batches(
        self, column: int, rows: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for batch in split_row_batches(len(rows), len(self.columns[column].labels)):
            yield rows[batch], self.predict_proba(column, rows[batch])

    def _choose_dependency_source(self, source: int, rules: list[FunctionalDependency]) -> None:
        def compute_penalties(rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
            total = np.zeros(np.broadcast_shapes((len(rows), 1), keys.shape))
            for rule in rules:
                # A coarse label is predicted better directly than through the most probable fine
                # label.
                is_coarse = (
                    self.columns[rule.target].labels and not np.isnan(rule.values).mean() > 0.5
                )
                costs = np.where(
                    self.free_mask[rows, rule.target],
                    _SOFT_PENALTY * bool(is_coarse),
                    _HARD_PENALTY,
                )
                differs = (
                    np.abs(rule.lookup_targets(keys) - self.X_filled[rows, rule.target, None]) > 0
                )
                total += differs * costs[:, None]
            return total

        rows = np.flatnonzero(self.free_mask[:, source])
        # A number that most labels determine should stay close to its mean.
        numeric_rules = [
            rule
            for rule in rules
            if np.isnan(rule.values).mean() < 0.5 and not self.columns[rule.target].labels
        ]
        targets = [rule.target for rule in numeric_rules]
        has_free_number = (self.free_mask & ~np.isnan(self.stds))[np.ix_(rows, targets)].any(axis=1)
        is_penalized = compute_penalties(rows, self.X_filled[rows, source, None])[:, 0] > 0
        rows = rows[is_penalized | has_free_number]
        for row_indices, probabilities in self._iter_probability_batches(source, rows):
            penalties = compute_penalties(row_indices, rules[0].keys[None, :])
            scores = np.log(probabilities + 1e-300) - penalties
            if numeric_rules and self.constraints.uses_distributions:
                # Among the permitted labels, minimize the sum of the relative expected losses.
                is_permitted = penalties == penalties.min(axis=1, keepdims=True)
                error_rates = 1 - softmax(scores, axis=1)
                losses = error_rates / np.maximum(error_rates.min(axis=1, keepdims=True), 1e-12)
                for rule in numeric_rules:
                    losses += self._compute_squared_z_scores(rule, row_indices)
                scores = np.where(is_permitted, -losses, -np.inf)
            self.X_filled[row_indices, source] = scores.argmax(axis=1)
        self.free_mask[:, source] = False

    def _compute_squared_z_scores(self, rule: FunctionalDependency, rows: np.ndarray) -> np.ndarray:
        """Return the (rows, keys) squared distance of each key's target from a free target's mean.

        In an identity, the other free terms must absorb that distance, so their stds count too.
        """
        variances = np.where(self.free_mask[rows], self.stds[rows], np.nan) ** 2
        precisions = np.nan_to_num(1 / variances[:, rule.target])
        for identity in self.constraints.get_rules(LinearIdentity):
            if rule.target in identity.columns:
                weights = identity.coefficients**2 * (np.array(identity.columns) != rule.target)
                weights /= identity.coefficients[identity.columns.index(rule.target)] ** 2
                other_variances = np.nancumsum(variances[:, identity.columns] * weights, axis=1)
                precisions += (precisions > 0) / np.where(other_variances, other_variances, np.inf)[
                    :, -1
                ]
        squares = (rule.values - self.X_filled[rows, rule.target, None]) ** 2 * precisions[:, None]
        return np.nan_to_num(squares, nan=1.0)

    def _propagate_dependencies(
        self, rules: list[FunctionalDependency], by_source: dict[int, list[FunctionalDependency]]
    ) -> None:
        for rule in rules:
            target_values = rule.lookup_targets(self.X_filled[:, rule.source])
            rows = self.free_mask[:, rule.target] & ~np.isnan(target_values)
            if rows.any():
                self._assign_values(rule.target, rows, target_values[rows])
                self._propagate_dependencies(by_source.get(rule.target, []), by_source)

    def _find_root_sources(self, rule: FunctionRule) -> list[int]:
        """Return the transitive sources of `rule`, excluding derived columns."""
        sources = set(rule.sources)
        for earlier_rule in reversed(self.constraints.get_rules(FunctionRule)):
            if earlier_rule.column in sources:
                sources |= set(earlier_rule.sources)
        return sorted(
            sources - {derived.column for derived in self.constraints.get_rules(DerivedRule)}
        )

    def _compute_likelihoods(
        self, rules: Sequence[FunctionRule], rows: np.ndarray, missing_mask: np.ndarray
    ) -> np.ndarray:
        """Return the likelihood of the observed state of the cells of `rules` in `rows`."""
        rows = rows.copy()
        likelihoods = np.ones(len(rows))
        self.constraints.apply_declared_rules(rows, missing_mask)
        for rule in rules:
            is_missing = missing_mask[:, rule.column]
            if isinstance(rule, ApplicabilityRule):
                is_applicable = rule.evaluate_condition(rows)
                likelihoods *= np.where(
                    is_missing,
                    np.where(is_applicable, rule.missing_rate, 1),
                    is_applicable + _VIOLATION_PROBABILITY * ~is_applicable,
                )
            else:
                likelihoods *= is_missing | ~rule.find_violations(rows)
        return likelihoods

    def _revise_sources(
        self, rules: Sequence[FunctionRule], sources: list[int], missing_mask: np.ndarray
    ) -> None:
        rows = np.flatnonzero(self.free_mask[:, sources].any(axis=1))
        rows = rows[self._compute_likelihoods(rules, self.X_filled[rows], missing_mask[rows]) < 1]
        cells_per_row = _CANDIDATE_COUNT * max(_CANDIDATE_COUNT, missing_mask.shape[1])
        for batch in split_row_batches(len(rows), cells_per_row):
            self._revise_source_batch(rules, sources, rows[batch], missing_mask[rows[batch]])

    def _revise_source_batch(
        self,
        rules: Sequence[FunctionRule],
        sources: list[int],
        rows: np.ndarray,
        missing_mask: np.ndarray,
    ) -> None:
        """Weight quasi-random candidates; keep the best labels and the numeric mean."""
        candidates, weights = self._generate_candidates(sources, rows)
        repeated_mask = np.repeat(missing_mask, _CANDIDATE_COUNT, axis=0)
        likelihoods = self._compute_likelihoods(
            rules, candidates.reshape(-1, missing_mask.shape[1]), repeated_mask
        )
        likelihoods = likelihoods.reshape(weights.shape)
        weights *= likelihoods
        categorical_columns = [j for j in sources if self.columns[j].labels]
        # Candidates with equal labels and equal likelihood form one outcome.
        outcomes = np.concatenate(
            [candidates[:, :, categorical_columns], likelihoods[:, :, None]], axis=2
        )
        is_same_outcome = np.ones((len(rows), _CANDIDATE_COUNT, _CANDIDATE_COUNT), bool)
        for outcome in np.moveaxis(outcomes, 2, 0):
            is_same_outcome &= outcome[:, :, None] == outcome[:, None, :]
        row_indices = np.arange(len(rows))
        best_indices = (is_same_outcome * weights[:, None, :]).sum(axis=2).argmax(axis=1)
        weights *= is_same_outcome[row_indices, best_indices]
        best_candidates = candidates[row_indices, weights.argmax(axis=1)]
        weight_sums = weights.sum(axis=1)
        means = best_candidates.copy()
        for j in (j for j in sources if j not in categorical_columns):
            mean = (weights * candidates[:, :, j]).sum(axis=1) / np.maximum(weight_sums, 1e-300)
            mean = np.rint(mean) if self.columns[j].is_integer else mean
            means[:, j] = np.where(self.free_mask[rows, j], mean, best_candidates[:, j])
        is_mean_feasible = (
            self._compute_likelihoods(rules, means, missing_mask)
            == likelihoods[row_indices, best_indices]
        )
        self.X_filled[rows[weight_sums > 0]] = np.where(
            is_mean_feasible[:, None], means, best_candidates
        )[weight_sums > 0]

    def _generate_candidates(
        self, sources: list[int], rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return completed rows of shape (rows, candidates, columns), and their weights."""
        candidates = np.repeat(self.X_filled[rows, None, :], _CANDIDATE_COUNT, axis=1)
        weights = np.ones(candidates.shape[:2])
        points = (
            qmc.Sobol(len(sources), scramble=False).random(_CANDIDATE_COUNT)
            + 0.5 / _CANDIDATE_COUNT
        )
        for j, levels in zip(sources, points.T, strict=True):
            if not (row_indices := np.flatnonzero(self.free_mask[rows, j])).size:
                continue
            if self.columns[j].labels:
                probabilities = self.predict_proba(j, rows[row_indices])
                ranks = (levels * min(probabilities.shape[1], _CANDIDATE_COUNT)).astype(np.intp)
                codes = np.argsort(-probabilities, axis=1, kind="stable")[:, ranks]
                candidates[row_indices, :, j] = codes
                label_probabilities = np.take_along_axis(probabilities, codes, axis=1) + 1e-12
                weights[row_indices] *= label_probabilities / np.bincount(ranks)[ranks]
            else:
                scores = _CANDIDATE_RANGE_STD * (2 * levels - 1)
                values = self.predict_quantiles(j, rows[row_indices], ndtr(scores)[:, None]).T
                candidates[row_indices, :, j] = (
                    np.rint(values) if self.columns[j].is_integer else values
                )
                weights[row_indices] *= np.exp(-0.5 * scores**2)
        return candidates, weights
