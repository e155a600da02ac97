# cython: boundscheck=False, freethreading_compatible=True
"""A separate package that fits Gaussians and classifies rows by likelihood, without the GIL."""

import numpy as np

from cython cimport floating

from gqda.cython_linalg cimport (
    Prepared, check, cholesky, log_det, prepare, prepared_mahalanobis, release, scatter,
    squared_mahalanobis,
)


cdef class GaussianClassifier:
    """Fit one Gaussian to X (n, p) for each column of `weights` (n, K)."""

    cdef Prepared* prepared
    cdef double[::1] log_dets
    cdef Py_ssize_t n_features

    def __cinit__(self, const double[:, ::1] X not None, const double[:, ::1] weights not None):
        cdef Py_ssize_t n = X.shape[0]
        cdef Py_ssize_t p = X.shape[1]
        cdef Py_ssize_t K = weights.shape[1]
        cdef double[:, ::1] means = np.empty((K, p))
        cdef double[:, :, ::1] matrices = np.empty((K, p, p))  # covariances, then their factors
        if weights.shape[0] != n:
            raise ValueError(f"weights has {weights.shape[0]} rows, expected len(X)={n}.")
        self.log_dets = np.empty(K)
        self.n_features = p
        with nogil:
            check(scatter(&X[0, 0], &weights[0, 0], n, K, p, &means[0, 0], &matrices[0, 0, 0]))
            check(cholesky(&matrices[0, 0, 0], K, p, NULL))
            check(log_det(&matrices[0, 0, 0], K, p, &self.log_dets[0]))
            check(prepare(&means[0, 0], &matrices[0, 0, 0], K, p, &self.prepared))

    def __dealloc__(self):
        release(self.prepared)

    def predict(self, const double[:, ::1] X not None):
        """Return the index of the Gaussian with the highest density at each row of X (n, p)."""
        cdef Py_ssize_t i, k
        cdef Py_ssize_t n = X.shape[0]
        cdef Py_ssize_t K = self.log_dets.shape[0]
        cdef double[:, ::1] losses = np.empty((n, K))  # −2 log(density), up to a constant
        cdef Py_ssize_t[::1] labels = np.zeros(n, np.intp)
        if X.shape[1] != self.n_features:
            raise ValueError(f"X has {X.shape[1]} columns, expected n_features={self.n_features}.")
        with nogil:
            check(prepared_mahalanobis(self.prepared, &X[0, 0], n, &losses[0, 0]))
            for i in range(n):
                for k in range(K):
                    losses[i, k] += self.log_dets[k]
                    if losses[i, k] < losses[i, labels[i]]:
                        labels[i] = k
        return np.asarray(labels)


def compute_distances(
    const floating[:, ::1] X, const floating[::1] mean, const floating[:, ::1] factor
):
    """Return the squared Mahalanobis distances from X (n, p) to one Gaussian, in X's dtype."""
    cdef Py_ssize_t n = X.shape[0]
    cdef Py_ssize_t p = X.shape[1]
    cdef floating[::1] out = np.empty(n, np.asarray(X).dtype)
    if not p == mean.shape[0] == factor.shape[0] == factor.shape[1]:
        raise ValueError(
            f"mean and factor have shapes ({mean.shape[0]},) and "
            f"({factor.shape[0]}, {factor.shape[1]}), expected ({p},) and ({p}, {p})."
        )
    with nogil:
        check(squared_mahalanobis(&X[0, 0], &mean[0], &factor[0, 0], n, 1, p, &out[0]))
    return np.asarray(out)
