"""asv: fitting."""

import numpy as np

import gqda

from .synthetic import make_gaussian_classes


class Fit:
    params = (
        [(150, 4, 3), (1_000_000, 8, 3), (20_000, 16, 26), (5000, 64, 10), (10_000, 256, 5)],
        ["plugin", "generalized", "auto", "mixture"],
    )
    param_names = ("(rows, features, classes)", "method")

    def setup(self, shape, method):
        self.X, self.y = make_gaussian_classes(*shape)

    def time_fit(self, shape, method):
        gqda.fit(self.X, self.y, method)


class FitThreads:
    params = ([12, 64], [1, 2])
    param_names = ("features", "workers")

    def setup(self, n_features, workers):
        self.X, self.y = make_gaussian_classes(1_000_000, n_features, 3)

    def time_fit(self, n_features, workers):
        gqda.fit(self.X, self.y, "plugin", workers=workers)


class FitWide:
    params = ([(126, 12_625, 4), (200, 50_000, 2)], ["auto", "subgroup", "componentwise"])
    param_names = ("(rows, features, classes)", "method")

    def setup(self, shape, method):
        self.X, self.y = make_gaussian_classes(*shape, separation=10)

    def time_fit(self, shape, method):
        gqda.fit(self.X, self.y, method)

    def peakmem_fit(self, shape, method):
        gqda.fit(self.X, self.y, method)


class FitGroups:
    params = ([(40, 30, 2), (500, 64, 10)], [True, False])
    param_names = ("(groups of 20 rows, features, classes)", "groups given")

    def setup(self, shape, has_groups):
        group_means, group_labels = make_gaussian_classes(*shape, separation=3)
        groups = np.arange(len(group_labels)).repeat(20)
        self.X = np.random.default_rng(1).normal(group_means[groups], 0.3)
        self.y = group_labels[groups]
        self.groups = groups if has_groups else None

    def time_fit(self, shape, has_groups):
        gqda.fit(self.X, self.y, groups=self.groups)
