"""The names that skmbm 0.2 stored. They describe released files, so they must never be renamed."""

_BLANKET_PARAMETERS = (
    "conditional bandwidth bandwidth_scale max_kernels blankets n_chains n_sweeps order n_jobs "
    "verbose"
)
_TABLE_PARAMETERS = "groups time rules derived applies censored passthrough"

# The parameters and attributes that each class adds to those of its `BASE_CLASSES`. Any other
# attribute of a stored estimator belongs to the user or to scikit-learn.
ESTIMATOR_FIELDS = {
    "TableEstimator": (
        "categorical_features missing_values random_state schema_ n_features_in_ "
        "feature_names_in_ notes_"
    ),
    "BlanketEstimator": _BLANKET_PARAMETERS,
    "MarkovBlanketModel": (
        f"{_TABLE_PARAMETERS} core_ rulebook_ _rows _weights _seed _keys _grouped _grouped_rows"
    ),
    "GibbsImputer": (
        f"{_TABLE_PARAMETERS} min_value max_value add_indicator keep_empty_features keep_dtypes "
        "model_ range_ bounds_ indicator_features_ dropped_features_"
    ),
    "BlanketPredictor": "estimator model_ predictor_ estimator_ n_outputs_ _ranges",
    "MarkovBlanketRegressor": "min_value max_value _flat _noises _shifts",
    "MarkovBlanketClassifier": "class_weight classes_ _seen",
    "_ParzenEstimator": (
        "bandwidth bandwidth_scale support max_kernels core_ bandwidth_ logarithmic_"
    ),
    "ParzenConditionalDensity": "trend slopes_ target_schema_",
    "ParzenDensity": "",
    "BayesianNetwork": (
        "edges required_edges forbidden_edges max_parents hidden search_effort algorithm "
        "criterion prior n_init max_iter tol trend support max_kernels sampler max_tries n_chains "
        "n_sweeps max_categories n_jobs verbose _imported _model _nodes _seed blankets_ edges_ "
        "labels_by_column_ n_iter_ objectives_ parents_ tables_"
    ),
    "LatentClassModel": (
        "n_classes max_classes prior n_init max_iter tol n_jobs verbose _roles _seed _table "
        "converged_ duplicate_classes_ empty_classes_ ignored_columns_ labels_by_column_ "
        "log_likelihood_ means_ n_classes_ n_iter_ profiles_ scores_ separation_ std_devs_ weights_"
    ),
}

# Attributes that a migration drops: results that are computed on first use, and the empty tuple
# that 0.2 left on a predictor of the other kind when it loaded format 1.
DROPPED_FIELDS = {
    "MarkovBlanketModel": ("_learned",),
    "MarkovBlanketRegressor": ("_importances", "_seen"),
    "MarkovBlanketClassifier": ("_importances", "_noises"),
}

# Fields that are absent from objects that were first stored in format 1.
FIELD_DEFAULTS: dict[str, dict[str, object]] = {
    "Ensemble": {"masses": None},
    "Scaling": {"slips": ()},
}

_BLANKET_BASES = "TableEstimator", "BlanketEstimator"

# The bases from which each stored class inherits fields, most general first.
BASE_CLASSES: dict[str, tuple[str, ...]] = {
    "MarkovBlanketModel": (*_BLANKET_BASES, "CellScorer"),
    "GibbsImputer": (*_BLANKET_BASES, "MultipleImputer", "CellScorer"),
    "MarkovBlanketRegressor": (*_BLANKET_BASES, "BlanketPredictor"),
    "MarkovBlanketClassifier": (*_BLANKET_BASES, "BlanketPredictor"),
    "ParzenConditionalDensity": ("TableEstimator", "_ParzenEstimator"),
    "ParzenDensity": ("TableEstimator", "_ParzenEstimator"),
    "BayesianNetwork": ("TableEstimator",),
    "LatentClassModel": ("TableEstimator",),
    "LinearIdentity": ("Rule",),
    "ProductIdentity": ("Rule",),
    "OneHot": ("Rule",),
    "Order": ("Rule",),
    "Determines": ("Rule",),
    "Censored": ("Rule",),
    "Derived": ("Rule", "FunctionRule"),
    "Applies": ("Rule", "FunctionRule"),
}

# The start of the entry in `TableModel.notes` that says that `rows` is a sample.
SAMPLE_NOTE_PREFIX = "The Markov blanket model learned from a weighted sample"
