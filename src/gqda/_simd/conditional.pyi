from gqda._types import Array, Floats

def impute_deviations(
    deviations: Floats,
    missing_mask: Array,
    row_order: Array,
    precision_indices: Array,
    precisions: Floats,
    weights: Floats,
    scatters: Floats,
) -> None: ...
