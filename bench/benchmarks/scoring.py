"""asv: scoring, on one thread unless stated. A shape is (features, classes)."""

import numpy as np

import gqda

from .synthetic import add_missing_values, make_feature_names, make_gaussian_classes, make_problem


class _Scoring:
    """Times `self.model` on `self.X_test`, which the `setup` of a subclass assigns."""

    def build_model(self, shape, method, n_rows=None, separation=1.0):
        X, y, self.X_test = make_problem(*shape, n_rows, separation)
        self.model = gqda.fit(X, y, method)

    def time_predict(self, *_):
        self.model.predict(self.X_test, workers=1)

    def time_predict_proba(self, *_):
        self.model.predict_proba(self.X_test, workers=1)


class Batch(_Scoring):
    params = ([(8, 3), (16, 26), (32, 2), (64, 10), (256, 2), (256, 5)], ["plugin", "auto"])
    param_names = ("shape", "method")
    setup = _Scoring.build_model


class Wide(_Scoring):
    params = ([(1024, 2), (1024, 3)], ["plugin"])
    param_names = ("shape", "method")
    setup = _Scoring.build_model


class Screening(_Scoring):
    params = ([(100, 2), (1024, 2)], ["subgroup", "componentwise"], [500])
    param_names = ("shape", "method", "rows")
    setup = _Scoring.build_model


class FewRows(_Scoring):
    params = ([(8, 3), (64, 10), (256, 5)], ["plugin"], [1, 2, 10, 100])
    param_names = ("shape", "method", "rows")
    setup = _Scoring.build_model


class Pruning(_Scoring):
    params = ([(200, 12)], ["plugin"], [5000], [1, 12])
    param_names = ("shape", "method", "rows", "separation")
    setup = _Scoring.build_model


class Float32(_Scoring):
    params = ([(64, 10), (256, 2), (1024, 3)],)
    param_names = ("shape",)

    def setup(self, shape):
        self.build_model(shape, "plugin")
        self.model = self.model.astype(np.float32)
        self.X_test = self.X_test.astype(np.float32)


class Structured(_Scoring):
    params = ([(384, 150), (617, 26), (256, 5)], [0, 4, 16], [1, 2000], ["float64", "float32"])
    param_names = ("shape", "rank", "rows", "dtype")

    def setup(self, shape, rank, n_rows, dtype):
        n_train_rows = 40 * shape[1]
        X, y = make_gaussian_classes(n_train_rows + n_rows, *shape, separation=4)
        self.model = gqda.fit(X[:n_train_rows], y[:n_train_rows], rank=rank).astype(dtype)
        self.X_test = X[n_train_rows:].astype(dtype)


class Linear(_Scoring):
    params = ([(16, 100), (384, 150), (256, 1000)],)
    param_names = ("shape",)

    def setup(self, shape):
        n_features, n_classes = shape
        self.X_test = make_gaussian_classes(5000, n_features, n_classes)[0]
        covariances = np.broadcast_to(np.cov(self.X_test.T), (n_classes, n_features, n_features))
        self.model = gqda.Model.from_parameters(self.X_test[:n_classes], covariances)


class FewerRowsThanFeatures(_Scoring):
    params = ([(12_625, 4), (50_000, 2)], ["auto", "subgroup", "componentwise"])
    param_names = ("shape", "method")

    def setup(self, shape, method):
        X, y = make_gaussian_classes(400, *shape, separation=10)
        self.model = gqda.fit(X[:200], y[:200], method)
        self.X_test = X[200:]

    def peakmem_predict(self, *_):
        self.model.predict(self.X_test, workers=1)


class ConstantColumns(_Scoring):
    params = ([(32, 2), (64, 10)], [2, 30])
    param_names = ("shape", "constant columns")

    def setup(self, shape, constant_count):
        X, y, self.X_test = make_problem(*shape)
        X[:, :constant_count] = 0
        self.X_test[:, :constant_count] = 0
        self.model = gqda.fit(X, y)


class MissingValues:
    params = ([(16, 2), (16, 26), (64, 10), (256, 5)], [None, 4], [0, 1, 12])
    param_names = ("shape", "rank", "missing values per row")

    def setup(self, shape, rank, missing_count):
        X, y, X_test = make_problem(*shape)
        self.model = gqda.fit(X, y, "plugin") if rank is None else gqda.fit(X, y, rank=rank)
        self.X_test = add_missing_values(X_test, missing_count)

    def time_predict_proba(self, *_):
        self.model.predict_proba(self.X_test, nan_policy="omit", workers=1)


class OtherOutputs:
    params = ([(16, 26), (256, 5)],)
    param_names = ("shape",)

    def setup(self, shape):
        X, y, self.X_test = make_problem(*shape, n_test_rows=2000)
        self.model = gqda.fit(X, y)

    def time_typicality(self, shape):
        self.model.typicality(self.X_test, workers=1)

    def time_costs(self, shape):
        self.model.predict(self.X_test, 1 - np.eye(shape[1]), workers=1)

    def time_explain(self, shape):
        self.model.explain(self.X_test, workers=1)

    def time_log_density(self, shape):
        self.model.log_density(self.X_test, workers=1)

    def time_contributions(self, shape):
        self.model.contributions(self.X_test)


class OneRow:
    def setup(self):
        import pandas
        import pyarrow

        X, y, (self.row,) = make_problem(n_features=12, n_classes=3, n_test_rows=1)
        names = make_feature_names(12)
        self.costs = 1 - np.eye(3)
        self.model = gqda.fit(pandas.DataFrame(X, columns=names), y)
        self.row_list = self.row.tolist()
        self.row_dict = dict(zip(names, self.row_list, strict=True))
        self.frame = pandas.DataFrame([self.row_dict])
        self.arrow_table = pyarrow.table(self.frame)

    def time_typicality(self):
        self.model.typicality(self.row)

    def time_costs(self):
        self.model.predict(self.row, self.costs)

    def time_list(self):
        self.model.predict_proba(self.row_list)

    def time_dict(self):
        self.model.predict_proba(self.row_dict)

    def time_pandas(self):
        self.model.predict_proba(self.frame)

    def time_arrow(self):
        self.model.predict_proba(self.arrow_table)


class Mixture(_Scoring):
    params = ([(10, 2), (64, 10)], [False, True], [1, 10_000])
    param_names = ("shape", "warp", "rows")

    def setup(self, shape, warp, n_rows):
        X, y, self.X_test = make_problem(*shape, n_rows)
        self.model = gqda.fit(X, y, "mixture", components=4, warp=warp)

    def time_typicality(self, *_):
        self.model.typicality(self.X_test, workers=1)


class Threads:
    params = ([1000, 100_000, 1_000_000], [1, 2])
    param_names = ("rows", "workers")

    def setup(self, n_rows, workers):
        X, y, self.X_test = make_problem(n_features=32, n_classes=5, n_test_rows=n_rows)
        self.model = gqda.fit(X, y, "plugin")

    def time_predict_proba(self, n_rows, workers):
        self.model.predict_proba(self.X_test, workers=workers)


class Interfaces:
    def setup(self):
        import dask.array
        import pandas

        X, y, self.X_test = make_problem(n_features=37, n_classes=4, n_test_rows=200_000)
        self.estimator = gqda.sklearn.QDAClassifier("plugin", workers=1).fit(X, y)
        self.frame = pandas.DataFrame(self.X_test)
        blocks = dask.array.from_array(self.X_test, (25_000, 37))
        self.graph = gqda.dask.predict(self.estimator.model_, blocks)

    def time_sklearn(self):
        self.estimator.predict(self.X_test)

    def time_pandas(self):
        self.estimator.model_.predict(self.frame, workers=1)

    def time_dask(self):
        self.graph.compute(scheduler="sync")
