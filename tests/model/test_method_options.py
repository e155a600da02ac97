"""Validation of `method` and its options in `gqda.fit`."""

import pytest

import gqda


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("plugin", {"correction": "asymptotic"}, "correction does not apply"),
        ("auto", {"screen_size": 2}, "screen_size does not apply"),
        ("generalized", {"shrinkage": 0.0}, "shrinkage does not apply"),
        ("subgroup", {"screen_size": 4}, "at most the number of features, 3"),
        ("subgroup", {"screen_size": 0}, "at least 1"),
        ("subgroup", {"screen_size": 1.5}, "must be an integer"),
        ("generalized", {"correction": "best"}, "correction must be one of"),
        ("auto", {"pooling": 1.5}, "pooling must be from 0 to 1"),
        ("auto", {"shrinkage": "auto"}, "shrinkage must be a number"),
        ("qda", {}, "method must be one of"),
    ],
)
def test_fit_rejects_invalid_options(clean_data, method, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gqda.fit(*clean_data, method, **options)
