"""The fitting kernels, compiled once for each instruction set, in float64."""

import numpy as np

include "common/buffers.pxi"
include "common/validation.pxi"
include "common/vector.pxi"
include "common/elementary.pxi"
include "common/tiles.pxi"

include "fitting/scatter.pxi"
include "fitting/soft_scatter.pxi"
include "fitting/slices.pxi"
include "fitting/calibration.pxi"
include "fitting/downdating.pxi"
