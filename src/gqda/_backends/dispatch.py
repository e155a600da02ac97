"""From a call of a scoring method to a back end."""

from typing import Any

import numpy as np

from gqda._backends.array_api import ArrayApiPredictor
from gqda._backends.cpu.predictor import CpuPredictor
from gqda._backends.cpu.threads import check_workers
from gqda._backends.output_specs import OutputSpec
from gqda._backends.predictor import Predictor, ScoringOptions
from gqda._input import ArrayAdapter, Table, as_table, get_array_adapter
from gqda._runtime.literals import read_literal_rows
from gqda._types import NanPolicy, Rows


def compute_output(
    predictor: CpuPredictor,
    output: OutputSpec,
    Z: Rows,
    nan_policy: NanPolicy = "raise",
    workers: int | None = None,
    argument: Any = None,
) -> Any:
    """Return `output` for the rows `Z`, in any container, given a model's CPU `predictor`.

    A small NumPy array goes to its kernel in one step. One row takes under 2 µs in all, so nothing
    that comes before that step may call a function in the default case.
    """
    omit_missing = nan_policy != "raise" and predictor.validate_nan_policy(nan_policy)
    if workers is not None and not (type(workers) is int and workers > 0):
        check_workers(workers)
    kernel = predictor.direct_kernels.get(output) or predictor.select_direct_kernel(
        output, omit_missing, argument
    )
    literal_rows = None
    if kernel is not None:
        scorer, kernel_output = kernel
        result = scorer.score_small_batch(Z, kernel_output, predictor.labels)
        if result is not None:
            return result
        literal_rows = read_literal_rows(Z, predictor.n_features, predictor.feature_names)
        if literal_rows is not None:
            result = scorer.score_small_batch(literal_rows, kernel_output, predictor.labels)
            if result is not None:
                return result

    options = ScoringOptions(omit_missing, workers, argument)
    if literal_rows is not None:
        table = predictor.make_table(literal_rows)._replace(names=predictor.feature_names)
        return predictor.compute(output, table, options)
    adapter = get_array_adapter(Z)
    if adapter is None:
        return predictor.compute(output, predictor.make_table(Z), options)
    backend = select_backend(predictor, output, adapter)
    if backend is not predictor:
        return backend.compute(output, predictor.make_table(Z), options)

    # Another library's array, on the CPU kernels: through a view, or copied a chunk at a time
    view = adapter.get_numpy_view()
    rows = as_table(Z, any_shape=True) if view is None else view
    result = compute_output(predictor, output, rows, nan_policy, workers, argument)
    if output.unpack:
        return tuple(map(adapter.from_host, result))
    if output.is_label and not adapter.is_representable(predictor.parameters.classes):
        return result
    return adapter.from_host(np.asarray(result))


def select_backend(
    predictor: CpuPredictor, output: OutputSpec, adapter: ArrayAdapter
) -> Predictor[Table]:
    """Return the predictor that computes `output` for the array that `adapter` wraps.

    That is the array API back end if the array is on an accelerator or needs gradients, and that
    back end supports the output and the model's dtype. Otherwise it is the CPU `predictor`.
    """
    if adapter.is_on_cpu and not adapter.tracks_gradients:
        return predictor
    backend = ArrayApiPredictor(predictor, adapter)
    if not backend.supports_output(output):
        return predictor
    # The CPU kernels cannot give gradients, so the array API back end raises for a missing dtype.
    return backend if adapter.tracks_gradients or backend.supports_dtype() else predictor
