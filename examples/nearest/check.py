"""Check the installed package against SciPy, from several threads."""

from concurrent.futures import ThreadPoolExecutor

import nearest
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal, assert_raises_regex
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

rng = np.random.default_rng(0)
y = rng.integers(3, size=30_000)
X = rng.normal(size=(len(y), 12)) * (1 + y[:, None] / 4) + y[:, None] / 2
class_moments = [(X[y == k].mean(0), np.cov(X[y == k].T, ddof=0)) for k in range(3)]

classifier = nearest.GaussianClassifier(X, np.eye(3)[y])
with ThreadPoolExecutor(4) as pool:
    labels = np.concatenate(list(pool.map(classifier.predict, np.split(X, 20))))
log_densities = [multivariate_normal(*moments).logpdf(X) for moments in class_moments]
assert_array_equal(labels, np.argmax(log_densities, axis=0))

mean, covariance = class_moments[0]
expected = cdist(X, [mean], "mahalanobis", VI=np.linalg.inv(covariance))[:, 0] ** 2
for dtype, tolerance in (np.float64, 1e-12), (np.float32, 1e-5):
    arguments = (array.astype(dtype) for array in (X, mean, np.linalg.cholesky(covariance)))
    assert_allclose(nearest.compute_distances(*arguments), expected, rtol=tolerance)

with assert_raises_regex(ValueError, "not lower triangular"):
    nearest.compute_distances(X, mean, covariance)
with assert_raises_regex(np.linalg.LinAlgError, "not positive definite"):
    nearest.GaussianClassifier(np.ones((5, 2)), np.ones((5, 1)))
print(f"{len(labels):,} labels and distances agree with SciPy's")
