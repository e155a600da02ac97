"""Fit and score real data: python examples/quickstart.py [FILE.npz]

The file contains arrays X and y. Without it, this reads the handwritten digits that scikit-learn
ships (collected by E. Alpaydin), whose constant pixels make every class's covariance singular.
"""

import sys
import timeit
from importlib.util import find_spec

import numpy as np

import gqda

if len(sys.argv) > 1:
    with np.load(sys.argv[1]) as data:
        X = data["X"]
        y = data["y"]
else:
    from sklearn.datasets import load_digits

    X, y = load_digits(return_X_y=True)

train, test = np.split(np.random.default_rng(0).permutation(len(y)), [int(0.7 * len(y))])
gqda.show_config()

model = gqda.fit(X[train], y[train])
print(model)

X_test = X[test]
labels = model.predict(X_test)
print(f"error on {len(X_test)} new rows: {np.mean(labels != y[test]):.3f}")


def measure_throughput(predict):
    """Return the rows per second of `predict`: the best of five calls on 20,000 rows."""
    batch = X_test[np.arange(20_000) % len(X_test)]
    return len(batch) / min(timeit.repeat(lambda: predict(batch), number=1, repeat=5))


throughput = measure_throughput(model.predict)
print(f"gqda scores {throughput:,.0f} rows per second")
if find_spec("sklearn"):
    from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

    sklearn_qda = QuadraticDiscriminantAnalysis(solver="eigen", shrinkage=0.1)
    sklearn_qda.fit(X[train], y[train])
    speedup = throughput / measure_throughput(sklearn_qda.predict)
    sklearn_error = np.mean(sklearn_qda.predict(X_test) != y[test])
    print(f"that is {speedup:.0f} times scikit-learn's QDA, whose error is {sklearn_error:.3f}")

print(f"\nWhy the first new row was classified as {labels[0]}:\n{model.explain(X_test[0])}")
