"""Measure auto and theory.error_rates on the seven cases of gqda.datasets.make_case.

sections:
  auto    the error at n = 200 and p = 160. "Mixed" multiplies the features by a random Gaussian
          matrix, and "rotated" by a random rotation.
  theory  the predicted less the simulated error on Gaussian rows, as optimal / generalized
"""

from functools import partial

import numpy as np

import gqda
from bench.common import cli
from bench.common.peers.estimators import make_shrunk_qda
from bench.common.tables import format_decimal

CASE_NUMBERS = range(1, 8)
REPLICATION_COUNT = 20
TEST_ROWS_PER_CLASS = 1000
# (rows_per_class, n_features)
AUTO_SIZE = (200, 160)
THEORY_SIZES = [(200, 100), (200, 160), (1000, 100), (500, 400)]

fit_generalized = partial(gqda.fit, method="generalized")


def simulate_errors(case_number, size, fits, transform=None, distribution="t"):
    """Estimate test errors over `REPLICATION_COUNT` draws of a case.

    Parameters
    ----------
    case_number : int
        Selects the case, and seeds the draws.
    size : (rows_per_class, n_features)
    fits : dict
        Functions of X and y that return a classifier, by name.
    transform : ndarray of shape (n_features, n_features), optional
        Multiplies the rows that `fits` and their classifiers receive.
    distribution : str
        As in `make_case`.

    Returns
    -------
    errors : dict
        The mean error of the true parameters, under "optimal", and of each of `fits`.
    case : Case
        The last draw.
    """
    if transform is None:
        transform = np.identity(size[1])
    rng = np.random.default_rng(case_number)
    errors = {name: [] for name in ("optimal", *fits)}
    for _ in range(REPLICATION_COUNT):
        case = gqda.datasets.make_case(case_number, *size, distribution=distribution, rng=rng)
        X_test, y_test = case.sample(TEST_ROWS_PER_CLASS, rng)
        optimal_model = gqda.Model.from_parameters(case.means, case.covariances)
        errors["optimal"].append(np.mean(optimal_model.predict(X_test) != y_test))
        for name, fit in fits.items():
            labels = fit(case.X @ transform, case.y).predict(X_test @ transform)
            errors[name].append(np.mean(labels != y_test))
    return {name: np.mean(values) for name, values in errors.items()}, case


def measure_auto(options):
    _, n_features = AUTO_SIZE
    mixing_matrix = np.random.default_rng(0).normal(size=(n_features, n_features))
    rotation = np.linalg.qr(mixing_matrix).Q
    experiments = [
        ({"auto": gqda.fit, "generalized": fit_generalized}, None),
        ({"auto, mixed": gqda.fit}, mixing_matrix),
        (
            {"auto, rotated": gqda.fit, "Ledoit–Wolf, rotated": make_shrunk_qda("auto").fit},
            rotation,
        ),
    ]
    for case_number in CASE_NUMBERS:
        cells = {"case": case_number}
        for fits, transform in experiments:
            errors, _ = simulate_errors(case_number, AUTO_SIZE, fits, transform)
            cells |= {name: format_decimal(error) for name, error in errors.items()}
        yield cells


def measure_theory(options):
    fits = {"generalized": fit_generalized}
    for case_number in CASE_NUMBERS:
        cells = {"case": case_number}
        for size in THEORY_SIZES:
            rows_per_class, n_features = size
            errors, case = simulate_errors(case_number, size, fits, distribution="normal")
            predicted = gqda.theory.error_rates(case.means, case.covariances, rows_per_class)
            differences = np.subtract(predicted, [errors["optimal"], errors["generalized"]])
            column = f"n = {rows_per_class}, p = {n_features}"
            cells[column] = "{:+.3f} / {:+.3f}".format(*differences)
        yield cells


SECTIONS = {"auto": measure_auto, "theory": measure_theory}


def main():
    cli.run_sections(SECTIONS, cli.make_parser(__doc__, SECTIONS).parse_args())


if __name__ == "__main__":
    main()
