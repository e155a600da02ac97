"""The scoring kernels, compiled once for each instruction set and precision.

Each lane of a vector holds a different row, so a kernel states the arithmetic of a single row.
The files are included rather than imported, so that the C compiler can inline across them.
"""

import numpy as np

include "common/buffers.pxi"
include "common/validation.pxi"
include "common/vector.pxi"
include "common/elementary.pxi"
include "common/tiles.pxi"
include "common/cholesky.pxi"
include "common/microkernels.pxi"

include "distances/base.pxi"
include "distances/dense.pxi"
include "distances/diagonal.pxi"
include "distances/projection.pxi"
include "distances/low_rank.pxi"

include "scorers/outputs.pxi"
include "scorers/base.pxi"
include "scorers/wrapper.pxi"
include "scorers/transforms.pxi"
include "scorers/error_bound.pxi"
include "scorers/gaussian.pxi"
include "scorers/pruning.pxi"
include "scorers/column_subset.pxi"
include "scorers/distance_output.pxi"
include "scorers/mixture.pxi"
include "scorers/cost.pxi"
include "scorers/screening.pxi"
include "scorers/subgroup.pxi"
include "scorers/componentwise.pxi"

include "linalg.pxi"

DTYPE = np.dtype(np.float32 if IS_FLOAT32 else np.float64)
CALLS_BLAS = bool(USES_BLAS)
# The rounding error bounds depend on the order of summation, which these two determine.
SUM_BLOCK_SIZE = SUM_BLOCK
PANEL_SIZE = PANEL_WIDTH
