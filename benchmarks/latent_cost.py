"""The time of each score against the number of parameters, beside one E step.

    OMP_NUM_THREADS=1 python -m benchmarks.latent_cost

CPU times exclude the search for the mode, except in "mcmc", which checks itself against it. That
has 32 particles throughout, where its default would take more on the smaller models.
"""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from benchmarks.latent_scores import PLOTTED_SEED, SyntheticCase
from benchmarks.results import create_parser, print_table
from benchmarks.timing import collect_timings
from skmbm.evidence import approximate_log_evidence, compute_log_evidence
from skmbm.latent.patterns import ResponsePatterns
from skmbm.latent.problem import LatentProblem
from skmbm.latent.search import LatentModeSearch

COLUMN_COUNTS = [8, 16, 32, 64, 128, 256, 512]
APPROXIMATIONS = ["bic-map", "cs-map", "laplace-diagonal", "laplace-block", "laplace"]


def time_scores(n_columns):
    case = SyntheticCase(n_columns=n_columns)
    patterns = ResponsePatterns.from_rows(
        case.simulate(PLOTTED_SEED)[0].astype(float), np.full(n_columns, 2)
    )
    problem = LatentProblem(patterns, case.n_classes, LatentModeSearch(20, 500, 1e-9, seed=0))
    prior = np.ones(problem.layout.n_cells)
    theta = problem.find_mode(prior)

    def compute_score(method):  # Uses a new problem, since each caches its last E step.
        approximate_log_evidence(
            LatentProblem(patterns, case.n_classes, problem.search), method, theta, prior
        )

    calls = {"E step": partial(problem.run_e_step, theta)}
    calls |= {name: partial(compute_score, name) for name in APPROXIMATIONS}
    calls["mcmc"] = partial(compute_log_evidence, problem, "mcmc", prior, n_particles=32)
    milliseconds = {
        name: 1000 * min(collect_timings(call, n_repeats=1 if name == "mcmc" else 5))
        for name, call in calls.items()
    }
    return {"parameters": problem.layout.n_parameters, **milliseconds}


def main(argv=None):
    args = create_parser(__doc__, reads_data=False, writes_figures=True).parse_args(argv)
    time_scores(COLUMN_COUNTS[0])  # Loads the kernels.
    table = pd.DataFrame(map(time_scores, COLUMN_COUNTS)).set_index("parameters")
    args.results.mkdir(parents=True, exist_ok=True)
    table.to_csv(args.results / "latent_cost.csv", float_format="%.3g")
    print_table("Milliseconds", table)
    figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
    table.plot(ax=ax, loglog=True, marker="o", xlabel="free parameters", ylabel="milliseconds")
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), reverse=True)
    figure.savefig(args.figures / "latent_cost.png", dpi=90)


if __name__ == "__main__":
    main()
