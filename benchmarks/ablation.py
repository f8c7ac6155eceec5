"""Disable each optional mechanism in turn, and compare the scoreboards with and without it.

Each module in `benchmarks.mechanisms` defines `SWITCHES`, which maps names to functions that return
a patch, and `SCOREBOARDS`, the scoreboards that those can affect. `--mechanisms` takes names of the
form `module.switch`, or glob patterns such as 'blend.*'.

`baseline` and `ablated` are means over a scoreboard's cases. All scores are losses, so a `ratio`
(`ablated` / `baseline`) above 1 means that the mechanism helps. `worst_ratio` is the largest ratio
of one case. The score `cpu_seconds` is the time of the whole scoreboard. The mechanism
`control.reseed` disables nothing and changes `random_state`, so its ratios show the noise.
"""

import importlib
import pkgutil
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from fnmatch import fnmatchcase
from typing import NamedTuple

import pandas as pd
from threadpoolctl import threadpool_limits

import skmbm
from benchmarks import mechanisms
from benchmarks.results import ResultStore, create_parser, print_table
from benchmarks.scoreboards import CASES, SIZES, run_scoreboard
from benchmarks.timing import time_call


class Switch(NamedTuple):
    create_patch: Callable
    scoreboards: tuple[str, ...]
    seed: int = 0


BASELINE = Switch(nullcontext, tuple(CASES))


def load_switches():
    """Return the control and the switches of every mechanisms module, by qualified name."""
    switches = {"control.reseed": BASELINE._replace(seed=1)}
    for module_info in pkgutil.iter_modules(mechanisms.__path__):
        module = importlib.import_module(f"{mechanisms.__name__}.{module_info.name}")
        for name, create_patch in module.SWITCHES.items():
            switches[f"{module_info.name}.{name}"] = Switch(create_patch, module.SCOREBOARDS)
    return switches


def measure_switch(switch, scoreboard, data_directory, size):
    """Return the scores and the CPU time under `switch`, as a series indexed by (score, case)."""
    with switch.create_patch(), threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        scores, seconds = time_call(run_scoreboard, scoreboard, data_directory, size, switch.seed)
    return pd.Series(scores | {("cpu_seconds", "all"): seconds}).rename_axis(["score", "case"])


def compare_scores(baseline, ablated):
    """Yield one row per score from two results of `measure_switch`; 0 / 0 counts as 1."""

    def compute_ratios(table):
        return (table.ablated / table.baseline).mask(table.ablated == table.baseline, 1.0)

    # An ablated score that became NaN counts as an infinite loss.
    ablated = ablated.reindex(baseline.index, fill_value=float("inf"))
    by_case = pd.DataFrame({"baseline": baseline, "ablated": ablated})
    means = by_case.groupby("score").mean()
    means["ratio"] = compute_ratios(means)
    for score, row in means.iterrows():
        case_ratios = compute_ratios(by_case.loc[score])
        worst = {"worst_ratio": case_ratios.max(), "worst_case": case_ratios.idxmax()}
        yield {"score": score} | row.to_dict() | worst


def main(argv=None):
    parser = create_parser(__doc__, scoreboards=CASES)
    parser.add_argument("--mechanisms", nargs="*", default=["*"], metavar="PATTERN")
    parser.add_argument("--size", choices=list(SIZES), default="small")
    args = parser.parse_args(argv)
    all_switches = load_switches()
    switches = {}
    for pattern in args.mechanisms:
        matches = {name: all_switches[name] for name in all_switches if fnmatchcase(name, pattern)}
        if not matches:
            parser.error(f"--mechanisms {pattern!r} matches none of {', '.join(all_switches)}")
        switches |= matches
    store = ResultStore(args.results, "ablation", ["size", "scoreboard", "mechanism", "score"])
    if switches:
        skmbm.warm_up()  # Otherwise the baseline's time would include loading the kernels.
    failures = []
    for scoreboard in args.scoreboards:
        arguments = scoreboard, args.data_directory, SIZES[args.size]
        if names := [name for name in switches if scoreboard in switches[name].scoreboards]:
            baseline = measure_switch(BASELINE, *arguments)
        for name in names:
            print(scoreboard, name, file=sys.stderr, flush=True)
            try:
                ablated = measure_switch(switches[name], *arguments)
            except Exception:  # A mechanism may prevent an exception; the other runs continue.
                traceback.print_exc()
                failures.append(f"{name} on {scoreboard}")
                continue
            key = {"size": args.size, "scoreboard": scoreboard, "mechanism": name}
            store.save(*(key | row for row in compare_scores(baseline, ablated)))
    results = store.read().query("size == @args.size and scoreboard in @args.scoreboards")
    for scoreboard, rows in results.groupby("scoreboard"):
        ratios = rows.pivot(index="mechanism", columns="score", values="ratio")
        print_table(f"{scoreboard}: score without the mechanism over score with it", ratios)
    if failures:
        sys.exit(f"These runs raised an exception: {', '.join(failures)}")


if __name__ == "__main__":
    main()
