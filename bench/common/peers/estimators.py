"""The configurations of scikit-learn that gqda is compared with."""

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

MAX_SVM_SEARCH_ROWS = 2500


def make_shrunk_qda(shrinkage):
    """Return a QDA that accepts singular classes. A `shrinkage` of "auto" is Ledoit–Wolf's."""
    return QuadraticDiscriminantAnalysis(solver="eigen", shrinkage=shrinkage, tol=0)


def make_shrunk_lda(shrinkage):
    return LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage)


def make_qda_search():
    """Return a 3-fold grid search of QDA's shrinkage."""
    grid = {"shrinkage": [1e-6, 1e-4, 0.01, 0.05, 0.2, 0.5, 0.9]}
    return GridSearchCV(make_shrunk_qda(None), grid, cv=3)


def make_logistic_search():
    """Return a 3-fold grid search of logistic regression's C, on standardized features."""
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    return GridSearchCV(pipeline, {"logisticregression__C": [0.01, 0.1, 1, 30]}, cv=3)


def tune_svm(X, y):
    """Return an unfitted RBF SVM on standardized features, with C and gamma chosen for X and y.

    The 3-fold grid search uses the first `MAX_SVM_SEARCH_ROWS` rows.
    """
    grid = {"svc__C": [1, 10, 100], "svc__gamma": np.array([0.25, 1, 4]) / X.shape[1]}
    svm = make_pipeline(StandardScaler(), SVC())
    search = GridSearchCV(svm, grid, cv=3, refit=False)
    search.fit(X[:MAX_SVM_SEARCH_ROWS], y[:MAX_SVM_SEARCH_ROWS])
    return svm.set_params(**search.best_params_)
