"""The float64 scoring module: scoring.pyx, and the scorer for rows with missing values.

That scorer has no float32 build. It subtracts the missing features' term from a distance, and
float32 has too few digits for the cancellation.
"""

include "scoring.pyx"
include "distances/marginal.pxi"
include "scorers/marginal.pxi"
