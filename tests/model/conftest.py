"""Fixtures for the tests of `Model`."""

from itertools import product

import pytest
from support import references, rules

import gqda


@pytest.fixture
def three_class_data(rng):
    """Rows and labels: 200 rows of three balanced Gaussian classes, in five features."""
    means, covariances = references.make_gaussians(rng, p=5, n_classes=3)
    return references.draw_rows(rng, means, covariances, n_rows=200)


@pytest.fixture
def model_path(tmp_path, clean_data):
    """The path of model.npz, which holds an auto model of `clean_data`."""
    path = tmp_path / "model.npz"
    gqda.fit(*clean_data).save(path)
    return path


@pytest.fixture(params=list(product(rules.COVARIANCES, [None, 5.0])), ids=str)
def calibrated_model(request, rng):
    """A calibrated model with priors (1, 0, 2) / 3 and 8 columns, excluding columns 0, 2 and 5."""
    kind, degrees_of_freedom = request.param
    rule, _ = rules.make_gaussian(rng, kind, p=5, n_classes=3, rank=2)
    rule = rules.replace_adjustment(
        rule,
        weights=rng.uniform(0.5, 2, 3),
        biases=rng.normal(size=3),
        temperature=0.6,
        degrees_of_freedom=degrees_of_freedom,
    )
    rule = rules.add_excluded_columns(rng, rule, active_columns=[1, 3, 4, 6, 7], n_features=8)
    return rules.make_model(rule, priors=[1, 0, 2])
