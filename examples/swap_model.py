"""Score from many threads while the model is replaced. No lock is needed."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import gqda


class ModelService:
    def __init__(self, path):
        self.path = path
        self.reload_model()

    def reload_model(self):
        self.model = gqda.load(self.path)  # if this fails, the old model remains in use

    def handle_request(self, rows):
        model = self.model  # read once, so that the whole response comes from one model
        return model.method, model.predict_proba(rows, workers=1)


case = gqda.datasets.make_case(5, n=500, p=30, rng=0)
models = {method: gqda.fit(case.X, case.y, method) for method in ("generalized", "auto")}

with tempfile.TemporaryDirectory() as model_directory, ThreadPoolExecutor(8) as pool:
    path = Path(model_directory) / "model.npz"
    models["generalized"].save(path)
    service = ModelService(path)
    futures = []
    for model in [models["auto"], models["generalized"]] * 10:
        futures += [pool.submit(service.handle_request, case.X) for _ in range(50)]
        model.save(path)  # atomic: a reader sees either the old file or the new one
        service.reload_model()

for future in futures:
    method, probabilities = future.result()
    np.testing.assert_array_equal(probabilities, models[method].predict_proba(case.X))
print(f"{len(futures)} responses, each identical to the output of one model")
