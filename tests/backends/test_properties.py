"""Seeded property tests of the kernels, which run without bounds checks."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from support import references
from support.references import METHODS

import gqda

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
dtypes = st.sampled_from(["f8", "f4", ">f8", "f2", "i2"])
layouts = st.sampled_from(["C", "F", "reversed", "strided", "strided F", "unaligned", "broadcast"])


def copy_with_layout(array, layout):
    """Copy `array` to a buffer with the given `layout` and no trailing padding.

    The layout "broadcast" repeats the first row, with a stride of 0.
    """
    if layout == "reversed":
        return np.flip(np.flip(array).copy())
    if layout.startswith("strided"):
        shape = [2 * size + 1 for size in array.shape]
        buffer = np.full(shape, 99, array.dtype, order="F" if "F" in layout else "C")
        view = buffer[(slice(2, None, 2),) * array.ndim]
        view[...] = array
        return view
    if layout == "unaligned":
        view = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
        view[...] = array
        return view
    if layout == "broadcast":
        return np.broadcast_to(array[:1].copy(), array.shape)
    return np.array(array, order=layout)


@given(
    rng=generators,
    n_rows=st.integers(0, 130),
    p=st.integers(1, 90),
    n_classes=st.integers(2, 20),
    log10_condition=st.integers(0, 9),
    dtype=dtypes,
    layout=layouts,
)
def test_dense_scoring_matches_reference(
    kernel, rng, n_rows, p, n_classes, log10_condition, dtype, layout
):
    means, covariances = references.make_gaussians(
        rng, p, n_classes, condition=10.0**log10_condition, separation=10 ** rng.uniform(-1, 3)
    )
    model = gqda.Model.from_parameters(means, covariances)
    Z = references.draw_rows(rng, means, covariances, n_rows)[0]
    Z = copy_with_layout(Z.astype(dtype), layout)
    expected = references.compute_distances(Z, means, covariances)
    tolerance = 1e-14 * 10**log10_condition + 1e-11
    assert_allclose(model.squared_mahalanobis(Z), expected, rtol=tolerance, atol=1e-12)
    scores = model.scores(Z)
    assert_allclose(model.predict_proba(Z), softmax(scores, axis=1), atol=1e-7)
    assert_array_equal(model.predict(Z), scores.argmax(1))
    if log10_condition < 5:
        float32_distances = model.astype(np.float32).squared_mahalanobis(Z)
        assert_allclose(float32_distances, expected, rtol=1e-3, atol=1e-4)


@given(
    rng=generators,
    p=st.integers(1, 40),
    n_classes=st.integers(2, 6),
    n_extra_rows=st.integers(0, 300),
    dtype=dtypes,
    layout=layouts.filter(lambda name: name != "broadcast"),
)
def test_plugin_covariances_match_numpy(kernel, rng, p, n_classes, n_extra_rows, dtype, layout):
    y = rng.permutation(np.arange(n_classes * (p + 10) + n_extra_rows) % n_classes)
    X = copy_with_layout((100 * rng.normal(size=(len(y), p))).astype(dtype), layout)
    model = gqda.fit(X, y, "plugin")
    expected = [np.atleast_2d(np.cov(X[y == k].astype(float).T)) for k in range(n_classes)]
    assert_allclose(model.covariances, expected, rtol=0, atol=1e-9)


@settings(max_examples=25)
@given(
    rng=generators,
    method=st.sampled_from(["subgroup", "componentwise"]),
    p=st.integers(1, 20),
    n_classes=st.integers(2, 4),
    n_rows=st.integers(1, 35),
    layout=layouts,
    data=st.data(),
)
def test_screening_scores_match_reference(kernel, rng, method, p, n_classes, n_rows, layout, data):
    screen_size = data.draw(st.integers(1, p))
    X, y = references.draw_rows(rng, *references.make_gaussians(rng, p, n_classes), 40 * n_classes)
    model = gqda.fit(X, y, method, screen_size=screen_size)
    Z = copy_with_layout(rng.normal(size=(n_rows, p)), layout)
    expected = references.compute_screening_scores(
        Z[-2:], X, y, method, screen_size, "asymptotic", model.priors
    )
    assert_allclose(model.scores(Z)[-2:], expected, atol=1e-9)
    assert_allclose(model.explain(Z).scores, model.scores(Z), atol=1e-9)
    assert np.median(np.abs(model.astype(np.float32).scores(Z) - model.scores(Z))) < 1e-3


@given(
    rng=generators,
    n_matrices=st.integers(0, 40),
    p=st.integers(1, 70),
    dtype=st.sampled_from(["f8", "f4"]),
    layout=layouts,
    overwrite=st.booleans(),
)
def test_cholesky_matches_numpy(kernel, rng, n_matrices, p, dtype, layout, overwrite):
    loadings = rng.normal(size=(n_matrices, p, 2 * p + 4))
    matrices = copy_with_layout((loadings @ loadings.transpose(0, 2, 1)).astype(dtype), layout)
    expected = np.linalg.cholesky(matrices.astype(float))
    overwrite &= layout not in ("unaligned", "broadcast")
    factors = gqda.linalg.cholesky(matrices, overwrite_a=overwrite)
    assert (factors is matrices) == overwrite
    assert_allclose(factors, expected, atol=1e-12 if dtype == "f8" else 1e-4)


@given(
    rng=generators,
    n_rows=st.integers(0, 60),
    p=st.integers(1, 50),
    n_classes=st.integers(1, 18),
    layout=layouts,
    out_layout=layouts.filter(lambda name: name not in ("broadcast", "unaligned")),
)
def test_squared_mahalanobis_matches_reference(
    kernel, rng, n_rows, p, n_classes, layout, out_layout
):
    means, covariances = references.make_gaussians(rng, p, n_classes)
    Z = copy_with_layout(rng.normal(size=(n_rows, p)), layout)
    out = copy_with_layout(np.zeros((n_rows, n_classes)), out_layout)
    factors = copy_with_layout(np.linalg.cholesky(covariances), out_layout)
    assert gqda.linalg.squared_mahalanobis(Z, means, factors, out) is out
    expected = references.compute_distances(Z, means, covariances)
    assert_allclose(out, expected, rtol=1e-10, atol=1e-12)


@given(
    rng=generators,
    method=st.sampled_from(METHODS),
    p=st.integers(1, 12),
    n_classes=st.integers(2, 5),
    n_splits=st.integers(1, 9),
)
def test_fit_is_invariant_to_scaling_row_order_relabeling_and_chunking(
    rng, method, p, n_classes, n_splits
):
    X, y = references.draw_rows(rng, *references.make_gaussians(rng, p, n_classes), 40 * n_classes)
    weights = rng.uniform(0.5, 2, len(y))
    expected = gqda.fit(X, y, method, sample_weight=weights).predict_proba(X)
    scales = 10 ** rng.uniform(-30, 30, p)
    new_labels = rng.permutation(n_classes)
    X_transformed = (X + rng.normal(size=p)) * scales
    row_order = rng.permutation(len(y))
    split_indices = np.sort(rng.integers(len(y), size=n_splits))
    statistics = gqda.Statistics()
    for chunk in np.split(row_order, split_indices):
        statistics.update(X_transformed[chunk], new_labels[y[chunk]], 1e9 * weights[chunk])
    actual = statistics.fit(method).predict_proba(X_transformed)[:, new_labels]
    assert_allclose(actual, expected, atol=1e-6)


@given(
    rng=generators,
    n_rows=st.integers(2, 25),
    p=st.integers(1, 30),
    n_classes=st.integers(2, 6),
    n_values=st.sampled_from([1, 2, 3, 1000]),
    is_weighted=st.booleans(),
)
def test_auto_gives_valid_outputs_for_degenerate_data(
    kernel, rng, n_rows, p, n_classes, n_values, is_weighted
):
    """The data has very small classes, tied values, duplicate rows and constant columns."""
    X = rng.integers(n_values, size=(n_rows, p)) * (rng.random(p) < 0.8)
    y = np.r_[0, 1, rng.integers(n_classes, size=n_rows - 2)]
    weights = 10 ** rng.uniform(-9, 9, n_rows) if is_weighted else None
    model = gqda.fit(X, y, sample_weight=weights)
    Z = np.r_[X, rng.normal(size=(5, p))]
    assert_allclose(model.predict_proba(Z).sum(1), 1)
    assert ((model.typicality(Z) >= 0) & (model.typicality(Z) <= 1)).all()
    assert 0 <= model.leave_one_out_error <= 1
