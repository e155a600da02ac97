"""Rerun the simulation study of Yang and Cheng (2018), and plot error against n.

Each replication draws a new problem, its training rows and 200 test rows. The output directory
receives the figures, and a CSV file of every mean and standard error.
"""

import csv
import math
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import gqda
from bench.common import cli
from bench.common.environment import configure_environment, limit_threads

# The values of n, and the default number of replications
PRESETS = {"quick": ((50, 100, 200, 400), 10), "full": ((50, 100, 200, 400, 700, 1000), 1000)}
DIMENSION_RATIOS = (0.1, 0.5, 0.8)  # p / n
FIXED_FEATURE_COUNTS = (5, 15, 25, 40)
SCREENING_METHODS = ("subgroup", "componentwise")
SPARSE_CASES = (5, 6, 7)  # in which few features differ between the classes
TEST_ROWS_PER_CLASS = 100
SHARD_COUNT = 3  # of the training rows, in the control rules

LINE_STYLES = {
    "optimal": "k-",
    "plugin": "C7.-",
    "generalized": "C0.-",
    "subgroup": "C2.-",
    "componentwise": "C1.-",
    "rows split, averaged": "C3x--",
    "rows split, voted": "C4+:",
}
SCREEN_SIZE_LINE_STYLES = {
    **{name: LINE_STYLES[name] for name in ("optimal", *SCREENING_METHODS)},
    "subgroup, 5√p": "C2x--",
    "componentwise, 5√p": "C1x--",
}


class Problem(NamedTuple):
    case: int
    n: int  # rows per class
    p: int
    variant: str = ""  # or "unequal means" or "unequal sizes"


class Panel(NamedTuple):
    title: str
    problems: list[Problem]  # in increasing order of n


class FigureLayout(NamedTuple):
    line_styles: dict[str, str]  # by rule
    panel_rows: list[list[Panel]]


def fit_models(problem, case):
    """Return the model of each rule for `case`, a draw of `problem`, by name."""
    statistics = gqda.Statistics(sample_size=0).update(case.X, case.y)
    fit = partial(statistics.fit, priors="uniform")
    models = {method: fit(method) for method in ("plugin", "generalized", *SCREENING_METHODS)}
    models["optimal"] = gqda.Model.from_parameters(case.means, case.covariances)
    if problem.case in SPARSE_CASES:
        screen_size = min(problem.p, 5 * math.isqrt(problem.p))
        for method in SCREENING_METHODS:
            models[f"{method}, 5√p"] = fit(method, screen_size=screen_size)
    return models


def predict_from_shards(case, X_test):
    """Fit the generalized rule to each of `SHARD_COUNT` shards of the training rows.

    Returns the labels of X_test by the mean score difference and by majority vote, by name.
    """
    margins = []
    for index in range(SHARD_COUNT):
        shard = slice(index, None, SHARD_COUNT)
        model = gqda.fit(case.X[shard], case.y[shard], "generalized", priors="uniform")
        margins.append(model.scores(X_test, workers=1) @ [-1, 1])
    return {
        "rows split, averaged": np.mean(margins, axis=0) > 0,
        "rows split, voted": np.sign(margins).mean(axis=0) > 0,
    }


def run_replication(problem, rng):
    """Return each rule's test error on one draw of `problem`, by name."""
    class_sizes = (problem.n, 2 * problem.n) if problem.variant == "unequal sizes" else problem.n
    mean_shift = 0.6 if problem.variant == "unequal means" else 0
    case = gqda.datasets.make_case(
        problem.case, class_sizes, problem.p, mean_shift=mean_shift, rng=rng
    )
    X_test, y_test = case.sample(TEST_ROWS_PER_CLASS, rng)
    models = fit_models(problem, case)
    predictions = {name: model.predict(X_test, workers=1) for name, model in models.items()}
    if problem.n // SHARD_COUNT > problem.p:  # otherwise a shard's covariances are singular
        predictions |= predict_from_shards(case, X_test)
    return {name: np.mean(labels != y_test) for name, labels in predictions.items()}


def simulate_problem(problem, replication_count):
    """Return each rule's mean error on `problem` and its standard error, by name."""
    rng = np.random.default_rng([problem.case, problem.n, problem.p, *problem.variant.encode()])
    replications = [run_replication(problem, rng) for _ in range(replication_count)]
    estimates = {}
    for name in replications[0]:
        errors = np.array([replication[name] for replication in replications])
        estimates[name] = errors.mean(), errors.std(ddof=1) / np.sqrt(replication_count)
    return estimates


def make_layouts(class_sizes):
    """Return the `FigureLayout` of each figure, by name, with n taken from `class_sizes`."""

    def make_ratio_panels(case, variant=""):
        title = f"case {case}, {variant}" if variant else f"case {case}"
        return [
            Panel(
                f"{title}, p/n = {ratio}",
                [Problem(case, n, round(ratio * n), variant) for n in class_sizes],
            )
            for ratio in DIMENSION_RATIOS
        ]

    def make_fixed_p_panels(case):
        return [
            Panel(f"case {case}, p = {p}", [Problem(case, n, p) for n in class_sizes])
            for p in FIXED_FEATURE_COUNTS
        ]

    sparse_rows = [make_ratio_panels(case) for case in SPARSE_CASES]
    unequal_rows = [make_ratio_panels(1, "unequal means"), make_ratio_panels(2, "unequal sizes")]
    return {
        "easy": FigureLayout(LINE_STYLES, [make_ratio_panels(case) for case in (1, 2, 3, 4)]),
        "hard": FigureLayout(LINE_STYLES, sparse_rows),
        "unequal": FigureLayout(LINE_STYLES, unequal_rows),
        "fixed-p": FigureLayout(LINE_STYLES, [make_fixed_p_panels(case) for case in (1, 3, 5)]),
        "screen-size": FigureLayout(SCREEN_SIZE_LINE_STYLES, sparse_rows),
    }


def list_panels(layout):
    return [panel for row in layout.panel_rows for panel in row]


def simulate_layouts(layouts, replication_count):
    """Return the result of `simulate_problem` for each problem in `layouts`, by problem."""
    panels = [panel for layout in layouts for panel in list_panels(layout)]
    problems = sorted({problem for panel in panels for problem in panel.problems})
    simulate = partial(simulate_problem, replication_count=replication_count)
    with ProcessPoolExecutor(initializer=limit_threads, initargs=(1,)) as pool:
        estimates = tqdm(pool.map(simulate, problems), desc="problems", total=len(problems))
        return dict(zip(problems, estimates, strict=True))


def save_figure(layout, results, path):
    """Plot the mean errors in `results` as `layout` specifies, and save the figure to `path`."""
    row_count = len(layout.panel_rows)
    figure = Figure((10, 2.3 * row_count + 0.8), layout="constrained")
    axes = figure.subplots(row_count, len(layout.panel_rows[0]), sharex=True, sharey="row")
    lines = {}
    for ax, panel in zip(axes.flat, list_panels(layout), strict=True):
        for name, style in layout.line_styles.items():
            problems = [problem for problem in panel.problems if name in results[problem]]
            if problems:
                class_sizes = [problem.n for problem in problems]
                errors = [results[problem][name][0] for problem in problems]
                (lines[name],) = ax.plot(class_sizes, errors, style, linewidth=1.2)
        ax.set_title(panel.title, fontsize="medium")
        ax.grid(alpha=0.3)
    for ax in axes[:, 0]:
        ax.set(ylim=(0, None), ylabel="error")
    for ax in axes[-1]:
        ax.set_xlabel("n, rows a class")
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=90)


def save_csv(results, path):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*Problem._fields, "rule", "error", "standard_error"])
        for problem, estimates in results.items():
            for name, estimate in estimates.items():
                writer.writerow([*problem, name, *np.round(estimate, 4)])


def main():
    parser = cli.make_parser(__doc__)
    parser.add_argument("preset", choices=PRESETS, help="n up to 400 if quick, or 1,000 if full")
    parser.add_argument(
        "--replications", type=int, metavar="N", help="default: 10 if quick, or 1,000 if full"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("build/study"),
        dest="output_directory",
        metavar="DIRECTORY",
        help="default: build/study",
    )
    options = parser.parse_args()
    class_sizes, replication_count = PRESETS[options.preset]
    if options.replications is not None:
        replication_count = options.replications
    if replication_count < 2:
        parser.error(f"a standard error needs --replications >= 2, got {replication_count}")
    configure_environment()
    output_directory = options.output_directory
    output_directory.mkdir(parents=True, exist_ok=True)
    layouts = make_layouts(class_sizes)
    results = simulate_layouts(layouts.values(), replication_count)
    save_csv(results, output_directory / "study.csv")
    for name, layout in layouts.items():
        save_figure(layout, results, output_directory / f"study-{name}.png")
    print(f"{replication_count} replications; figures and study.csv are in {output_directory}")


if __name__ == "__main__":
    main()
