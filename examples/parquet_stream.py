"""Fit from a Parquet file one batch at a time, in constant memory. Needs pyarrow."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import gqda

case = gqda.datasets.make_case(2, n=100_000, p=16, rng=0)
feature_names = [f"x{j}" for j in range(16)]

with tempfile.TemporaryDirectory() as data_directory:
    path = Path(data_directory) / "rows.parquet"
    table = pa.table([*case.X.T, case.y], [*feature_names, "label"])
    pq.write_table(table, path, row_group_size=20_000)

    statistics = gqda.Statistics()
    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches(batch_size=20_000):
            statistics.update(batch.select(feature_names), batch["label"])

model = statistics.fit()
print(statistics, model, sep="\n")

# The streamed fit matches a fit on all rows at once.
X_test = case.X[:1000]
np.testing.assert_allclose(model.scores(X_test), gqda.fit(case.X, case.y).scores(X_test), rtol=1e-6)
