"""Classify embeddings into many classes: python examples/embeddings.py [FILE.npz]

The file contains arrays X, with one embedding per row, and y. Without it, the data is simulated.
"""

import io
import sys
import time

import numpy as np

import gqda


def simulate_embeddings(n_classes=60, rows_per_class=30, n_features=192, rank=4):
    """Return unit vectors X and labels y. Each class has its own mean and `rank` directions."""
    rng = np.random.default_rng(0)
    y = np.arange(n_classes).repeat(rows_per_class)
    means = rng.normal(size=(n_classes, n_features))
    directions = rng.normal(size=(n_classes, rank, n_features))
    X = means[y] + np.einsum("ir,irj->ij", rng.normal(size=(len(y), rank)), directions[y])
    X += 3 * rng.normal(size=X.shape)
    return X / np.linalg.norm(X, axis=1, keepdims=True), y


if len(sys.argv) > 1:
    dataset_name = sys.argv[1]
    with np.load(dataset_name) as data:
        X = data["X"].astype(float)
        y = data["y"]
else:
    dataset_name = "simulated embeddings"
    X, y = simulate_embeddings()

train, test = np.split(np.random.default_rng(0).permutation(len(y)), [int(0.7 * len(y))])
model = gqda.fit(X[train], y[train])
n_classes, n_features = model.means.shape
print(f"{dataset_name}: {len(train):,} training rows, {n_features} features, {n_classes} classes")
if model.rank is None:
    print("auto chose a full covariance for each class")
else:
    print(f"auto chose one shared covariance, plus a term of rank {model.rank} for each class")

X_test = X[test]
start_time = time.perf_counter()
labels = model.predict(X_test)
elapsed_seconds = time.perf_counter() - start_time
print(f"accuracy on {len(X_test):,} new rows: {np.mean(labels == y[test]):.3f}")
print(f"scored {len(X_test) / elapsed_seconds:,.0f} rows per second")

file = io.BytesIO()
model.save(file)
file_megabytes = len(file.getvalue()) / 1e6
dense_megabytes = 8 * n_classes * n_features**2 / 1e6
print(f"file: {file_megabytes:.1f} MB, where full covariances take {dense_megabytes:.1f} MB")
