"""Measure auto's novelty detection and its error with missing values, on real data sets.

sections:
  one_class       the ROC AUC of one class against the others, averaged over the classes
  unseen_classes  the ROC AUC for the rows of the 30% of classes that were not in training
  missing_values  the error with nan_policy="omit", and with imputed training medians

The splits are those of bench.accuracy.real_data.
"""

import numpy as np
from sklearn.covariance import LedoitWolf
from sklearn.metrics import roc_auc_score

import gqda
from bench.common import cli
from bench.common.datasets import Split, impute_medians, load_splits
from bench.common.metrics import compute_one_class_auc

ONE_CLASS_DATASETS = ["digits", "usps", "banking77_minilm"]
UNSEEN_CLASS_DATASETS = ["clinc150_minilm", "banking77_minilm", "isolet", "usps"]
# (data set, fraction of training values removed, fraction of test values removed)
MISSING_VALUE_PROBLEMS = [
    ("letter", 0, 0.2),
    ("letter", 0.2, 0),
    ("vehicle", 0, 0.2),
    ("vehicle", 0.2, 0),
    ("pima_nan", 0, 0),  # this and the next have missing values of their own
    ("mice_protein", 0, 0),
]


def measure_one_class(options):
    for name in ONE_CLASS_DATASETS:
        X, y, X_test, y_test = load_splits(options.data_directory, name)[0]
        aucs = []
        peer_aucs = []
        for label in np.unique(y):
            class_rows = X[y == label]
            aucs.append(compute_one_class_auc(gqda.fit(class_rows), X_test, y_test == label))
            distances = LedoitWolf().fit(class_rows).mahalanobis(X_test)
            peer_aucs.append(roc_auc_score(y_test != label, distances))
        yield {
            "data": name,
            "AUC, typicality": f"{np.mean(aucs):.4f}",
            "AUC, Ledoit–Wolf distance": f"{np.mean(peer_aucs):.4f}",
        }


def measure_unseen_classes(options):
    for name in UNSEEN_CLASS_DATASETS:
        rng = np.random.default_rng(0)
        typicality_aucs = []
        distance_aucs = []
        for X, y, X_test, y_test in load_splits(options.data_directory, name):
            training_classes = rng.permutation(y.max() + 1)[: round(0.7 * y.max())]
            training_mask = np.isin(y, training_classes)
            model = gqda.fit(X[training_mask], y[training_mask])
            is_unseen = ~np.isin(y_test, training_classes)
            max_typicalities = model.typicality(X_test).max(axis=1)
            min_distances = model.squared_mahalanobis(X_test).min(axis=1)
            typicality_aucs.append(roc_auc_score(is_unseen, -max_typicalities))
            distance_aucs.append(roc_auc_score(is_unseen, min_distances))
        yield {
            "data": name,
            "AUC, maximum typicality": f"{np.mean(typicality_aucs):.3f}",
            "AUC, minimum distance": f"{np.mean(distance_aucs):.3f}",
        }


def measure_missing_values(options):
    for name, train_fraction, test_fraction in MISSING_VALUE_PROBLEMS:
        rng = np.random.default_rng(0)
        omit_errors = []
        imputation_errors = []
        for X, y, X_test, y_test in load_splits(options.data_directory, name, impute=False):
            X = np.where(rng.random(X.shape) < train_fraction, np.nan, X)
            X_test = np.where(rng.random(X_test.shape) < test_fraction, np.nan, X_test)
            labels = gqda.fit(X, y, nan_policy="omit").predict(X_test, nan_policy="omit")
            omit_errors.append(np.mean(labels != y_test))
            imputed = impute_medians(Split(X, y, X_test, y_test))
            labels = gqda.fit(imputed.X_train, y).predict(imputed.X_test)
            imputation_errors.append(np.mean(labels != y_test))
        yield {
            "data": name,
            "training values removed": f"{train_fraction:.0%}",
            "test values removed": f"{test_fraction:.0%}",
            "error, omitted": f"{np.mean(omit_errors):.3f}",
            "error, imputed": f"{np.mean(imputation_errors):.3f}",
        }


SECTIONS = {
    "one_class": measure_one_class,
    "unseen_classes": measure_unseen_classes,
    "missing_values": measure_missing_values,
}


def main():
    parser = cli.make_parser(__doc__, SECTIONS)
    cli.add_data_option(parser, required=True)
    cli.run_sections(SECTIONS, parser.parse_args())


if __name__ == "__main__":
    main()
