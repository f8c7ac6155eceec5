"""The marginal likelihood scores beside "mcmc", in the experiments of Chickering and Heckerman.

    python -m benchmarks.latent_scores DATA [--cases ...]

Each synthetic case changes one parameter of the base case: 400 rows, 64 binary columns, 4 classes.
Each seed draws another table, and seeds the fit. On the real tables it seeds only the fit.
"""

from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import expit, gammaln, logit

from benchmarks.results import create_parser, print_table
from skmbm import LatentClassModel, NotPositiveDefiniteError
from skmbm.evidence import EVIDENCE_METHODS
from skmbm.plot import plot_class_scores


class SyntheticCase(NamedTuple):
    n_rows: int = 400
    n_columns: int = 64
    n_classes: int = 4
    prior: float = 1.0
    logit_std: float | None = None  # of each class's log odds around the first class's
    zero_fraction: float = 0.0  # fraction of probabilities that are exactly 0

    def simulate(self, seed):
        """Return a table and its rows' classes."""
        rng = np.random.default_rng(seed)
        weights = rng.dirichlet(np.ones(self.n_classes))
        probabilities = rng.random((self.n_classes, self.n_columns))
        noise = rng.normal(size=probabilities.shape)
        uniforms = rng.random(probabilities.shape)
        if self.logit_std is not None:
            probabilities[1:] = expit(logit(probabilities[0]) + self.logit_std * noise[1:])
        probabilities[uniforms < self.zero_fraction] = 0.0
        classes = rng.choice(self.n_classes, self.n_rows, p=weights)
        return rng.random((self.n_rows, self.n_columns)) < probabilities[classes], classes


SYNTHETIC_CASES = {
    "base": SyntheticCase(),
    "100-rows": SyntheticCase(n_rows=100),
    "1600-rows": SyntheticCase(n_rows=1600),
    "8-columns": SyntheticCase(n_columns=8),
    "24-columns": SyntheticCase(n_columns=24),
    "8-classes": SyntheticCase(n_classes=8),
    "spread-0.5": SyntheticCase(logit_std=0.5),
    "spread-1": SyntheticCase(logit_std=1.0),
    "prior-0.1": SyntheticCase(prior=0.1),
    "prior-4": SyntheticCase(prior=4.0),
    "zeros": SyntheticCase(zero_fraction=0.1),
}
REAL_CASES = ["soybean_small", "audiology", "lung_cancer"]
CASES = [*SYNTHETIC_CASES, *REAL_CASES]
EXTRA_CLASSES = 2
SEEDS = [0, 1, 2]
PLOTTED_SEED = 2  # The other two draw a class of ten rows or fewer.


def score_table(case, seed, data_directory):
    config = SYNTHETIC_CASES.get(case, SyntheticCase())
    if case in REAL_CASES:
        X = pd.read_csv(data_directory / f"{case}.csv")
        classes = X.pop("class")
    else:
        X, classes = config.simulate(seed)
    options = {"prior": config.prior, "random_state": seed}
    metadata = {"case": case, "seed": seed, "true": len(set(classes))}
    metadata["auto"] = LatentClassModel(**options).fit(X).n_classes_
    for n_classes in range(1, config.n_classes + EXTRA_CLASSES + 1):
        model = LatentClassModel(n_classes, **options).fit(X)
        row = metadata | {"n_classes": n_classes, "separation": model.separation_}
        for method in EVIDENCE_METHODS:
            try:
                row[method] = model.log_evidence(X, method)
            except NotPositiveDefiniteError:
                row[method] = np.nan
        yield row | {"std_error": row["mcmc"].std_error}


def report_scores(scores):
    by_table = scores.set_index("n_classes").groupby(["case", "seed"], sort=False)
    peaks = by_table[["true", "auto"]].first().join(by_table[list(EVIDENCE_METHODS)].idxmax())
    peaks_by_case = peaks.astype(str).groupby("case", sort=False).agg(" ".join)
    print_table("Number of classes at each score's peak, for each seed", peaks_by_case)
    synthetic = peaks.drop(index=REAL_CASES, errors="ignore")
    signs = np.sign(synthetic.sub(synthetic["mcmc"], axis=0))
    sign_labels = {"fewer": -1, "as many": 0, "more": 1}
    counts = pd.DataFrame({name: (signs == sign).sum() for name, sign in sign_labels.items()})
    print_table("Synthetic tables by the number of classes, against mcmc's", counts)

    scores = scores.join(peaks["mcmc"].rename("peak"), on=["case", "seed"]).set_index("case")
    errors = scores[list(EVIDENCE_METHODS[:-1])].sub(scores["mcmc"], axis=0)
    errors[["std_error", "separation"]] = scores[["std_error", "separation"]]
    for offset in (0, 1):
        rows = errors[scores["n_classes"] == scores["peak"] + offset]
        medians = rows.groupby("case", sort=False).median()
        medians.loc["all synthetic"] = rows.drop(index=REAL_CASES, errors="ignore").median()
        print_table(f"Median of score minus mcmc, {offset} classes past mcmc's peak", medians)
    print(f"\nFits: {len(scores)}")
    print(
        "Hessians that are not positive definite:",
        scores[list(EVIDENCE_METHODS)].isna().sum().sum(),
    )
    print("Standard errors above 1:", (scores["std_error"] > 1).sum())
    # Without its k!, Cheeseman-Stutz is a lower bound (Jensen) against which to check mcmc.
    shortfall = errors["cs-map"] - gammaln(scores["n_classes"] + 1) - 3 * scores["std_error"]
    print("mcmc over three standard errors below the lower bound:", (shortfall > 0.01).sum())


def plot_scores(scores, cases, path):
    scores = scores[scores["seed"] == PLOTTED_SEED]
    cases = [case for case in cases if case in set(scores["case"])]
    if not cases:
        return
    n_rows = len(cases) // 4 + 1  # The last axes hold the legend.
    figure, axes = plt.subplots(n_rows, 4, figsize=(13, 3 * n_rows), layout="constrained")
    for case, ax in zip(cases, axes.flat, strict=False):
        table = scores[scores["case"] == case]
        plot_class_scores(table, ax=ax).get_legend().remove()
        peaks = table[list(EVIDENCE_METHODS)].max()
        margin = max(peaks.max() - peaks.min(), 20)
        ax.set(title=case, ylim=(peaks.min() - 0.6 * margin, peaks.max() + 0.1 * margin))
    for ax in axes.flat[len(cases) :]:
        ax.axis("off")
    axes.flat[-1].legend(*axes.flat[0].get_legend_handles_labels(), loc="center")
    figure.savefig(path, dpi=80)


def main(argv=None):
    args = create_parser(__doc__, writes_figures=True, cases=CASES).parse_args(argv)
    path = args.results / "latent_scores.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    tables = dict(list(pd.read_csv(path).groupby("case"))) if path.exists() else {}
    for case in args.cases:
        rows = [row for seed in SEEDS for row in score_table(case, seed, args.data_directory)]
        tables[case] = pd.DataFrame(rows)
        all_scores = pd.concat([tables[case] for case in CASES if case in tables])
        all_scores.to_csv(path, index=False, float_format="%.2f")
    scores = pd.read_csv(path)
    report_scores(scores)
    plot_scores(scores, SYNTHETIC_CASES, args.figures / "latent_synthetic.png")
    plot_scores(scores, REAL_CASES, args.figures / "latent_real.png")


if __name__ == "__main__":
    main()
