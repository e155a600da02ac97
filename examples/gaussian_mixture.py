"""EM for a Gaussian mixture, built on gqda.linalg. Each step matches sklearn's GaussianMixture."""

from typing import NamedTuple

import numpy as np

from gqda import linalg


class Mixture(NamedTuple):
    weights: np.ndarray  # (K,)
    means: np.ndarray  # (K, p)
    covariances: np.ndarray  # (K, p, p)


def run_e_step(X, mixture, workers=None):
    """Return the responsibilities (n, K) of the rows X (n, p), and their mean log-likelihood."""
    factors = linalg.cholesky(mixture.covariances)
    intercepts = (
        np.log(mixture.weights) - (linalg.log_det(factors) + X.shape[1] * np.log(2 * np.pi)) / 2
    )
    # In Fortran order, NumPy reduces over the few components one contiguous column at a time.
    scores = np.empty((len(X), len(factors)), np.result_type(X, factors), order="F")
    linalg.squared_mahalanobis(X, mixture.means, factors, out=scores, workers=workers)
    scores *= -0.5
    scores += intercepts  # log(weight · density)
    # Softmax, in place
    max_scores = scores.max(axis=1, keepdims=True)
    scores -= max_scores
    responsibilities = np.exp(scores, out=scores)
    row_sums = responsibilities.sum(axis=1, keepdims=True)
    responsibilities /= row_sums
    return responsibilities, np.mean(max_scores + np.log(row_sums))


def run_m_step(X, responsibilities, workers=None, reg_covar=1e-6):
    """Return the mixture that maximizes the likelihood of X, given the responsibilities."""
    means, covariances = linalg.scatter(X, responsibilities, workers=workers)
    covariances += reg_covar * np.eye(X.shape[1])  # so that no component collapses on a few rows
    return Mixture(responsibilities.mean(axis=0), means, covariances)


def run_em_step(X, mixture, workers=None):
    """Return the updated mixture, and the mean log-likelihood of X under the given one."""
    responsibilities, log_likelihood = run_e_step(X, mixture, workers)
    return run_m_step(X, responsibilities, workers), log_likelihood


def main():
    rng = np.random.default_rng(0)
    true_means = rng.normal(size=(3, 8))
    transforms = rng.normal(size=(3, 8, 8)) / 3
    X = np.concatenate(
        [
            rng.normal(size=(n_rows, 8)) @ transforms[k] + true_means[k]
            for k, n_rows in enumerate([2000, 3000, 5000])
        ]
    )
    # Initialize with three random rows as the means, and the covariance of all rows.
    _, total_covariance = linalg.scatter(X, np.ones(len(X)))
    mixture = Mixture(
        weights=np.full(3, 1 / 3),
        means=rng.choice(X, 3, replace=False),
        covariances=np.stack([total_covariance] * 3),
    )
    history = [-np.inf]
    for _ in range(200):
        mixture, log_likelihood = run_em_step(X, mixture)
        history.append(log_likelihood)
        if history[-1] - history[-2] < 1e-6:
            break
    print(f"{len(history) - 1} steps: mean log-likelihood {history[1]:.3f} to {history[-1]:.3f}")
    print("weights:", np.sort(mixture.weights).round(2))


if __name__ == "__main__":
    main()
