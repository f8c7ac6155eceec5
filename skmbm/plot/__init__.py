"""Plots of tables and fitted models. Requires the ``plot`` extra."""

from skmbm.plot.distributions import plot_conditional_density, plot_traces
from skmbm.plot.imputed import plot_observed_and_imputed
from skmbm.plot.latent import plot_class_profiles, plot_class_scores
from skmbm.plot.missingness import plot_missingness
from skmbm.plot.network import plot_edge_strength, plot_graph
from skmbm.plot.series import plot_series

__all__ = [
    "plot_class_profiles",
    "plot_class_scores",
    "plot_conditional_density",
    "plot_edge_strength",
    "plot_graph",
    "plot_missingness",
    "plot_observed_and_imputed",
    "plot_series",
    "plot_traces",
]
