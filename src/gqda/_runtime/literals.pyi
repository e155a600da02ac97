from gqda._types import Floats, Names

def read_literal_rows(
    rows: object, n_features: int, feature_names: Names | None = None
) -> Floats | None: ...
