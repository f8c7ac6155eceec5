"""Structural changes after format 2.

A conversion takes a record whose class and fields are already renamed, and whose nested records are
already converted. It returns the current record, and must not modify its argument or any array.
To request a refit, an estimator's attribute is converted to `NOT_CONVERTIBLE`.
"""

from skmbm.storage.format2 import densities, predictors, rules
from skmbm.storage.format2.experts import convert_gaussian_expert
from skmbm.storage.format2.groups import convert_grouped_model, convert_grouped_training_data
from skmbm.storage.format2.ranges import convert_value_range
from skmbm.storage.format2.tables import convert_column
from skmbm.storage.records import Conversion

# Class name after `CLASS_RENAMES` -> conversion. The class need not exist any more.
CONVERSIONS: dict[str, Conversion] = {
    "Column": convert_column,
    "GaussianExpert": convert_gaussian_expert,
    "ColumnPartition": densities.convert_column_partition,
    "GroupedModel": convert_grouped_model,
    "GroupedTrainingData": convert_grouped_training_data,
    "KernelSpace": densities.convert_kernel_space,
    "ParzenConditional": densities.convert_parzen_conditional,
    "RegressionBlendCalibration": predictors.convert_regression_blend_calibration,
    "ClassificationTargetModel": predictors.convert_target_model,
    "FeaturePreprocessor": predictors.convert_feature_preprocessor,
    "MarginalizedEnsemble": predictors.convert_marginalized_ensemble,
    "RegressionTargetModel": predictors.convert_target_model,
    "StackedEnsemble": predictors.convert_stacked_ensemble,
    "RegressionStacker": predictors.convert_regression_stacker,
    "ValueRange": convert_value_range,
    "ConstraintSet": rules.convert_constraint_set,
    "FunctionalDependency": rules.convert_functional_dependency,
    "LinearIdentity": rules.convert_linear_identity,
    "OrderRule": rules.convert_order_rule,
    "ProductIdentity": rules.convert_product_identity,
}
