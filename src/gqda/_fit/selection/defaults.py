"""The statistical thresholds of auto and mixture, each with its reason.

A name in [brackets] is the heuristic in bench/accuracy/ablation.py that measures the threshold;
docs/accuracy.md has that table. Numerical tolerances and work limits stand beside their code.
"""

# Evidence, shared by several steps
SIGNIFICANCE = 0.01  # of each test, over all columns
MIN_EVIDENCE_ROWS = 5  # for a mode, a rare level, or a per-class covariance [tiny classes]
FREQUENT_FRACTION = 0.1  # of the rows; a value this frequent is part of the distribution
LARGE_SAMPLE_ROWS = 200  # of which two lie beyond the 1% point, so a quantile can be tabulated
AMPLE_ROWS_PER_FEATURE = 50  # a row's leverage is then 2%, too little to overfit [ample rows]
PROBE_ROWS = 12  # a class; they miss a property of a third of its rows once in 130 fits

# Outliers [outliers]
OUTLIER_GAP = 10  # ratio of consecutive sorted deviations; no clean benchmark set has one
OUTLIER_TAIL_ROWS = 10  # nonzero deviations below a gap, so that a sparse column's values are safe

# Missing values
EM_TOLERANCE = 0.3  # standard errors of a mean or variance, which adds 9% to its squared error
EM_MAX_CYCLES = 20  # of SQUAREM, three EM steps each
EM_ROWS_PER_FEATURE = 3  # with fewer, a regression imputes a row from itself [EM shrinkage]
MIN_SCORED_ROWS = 50  # of a class's most complete rows; each incomplete one needs a fold

# Repeated rows and weights
TIE_PROBABILITY_RATIO = 1 / 20  # a row this likely under its columns' marginals repeats by nature
TIE_WEIGHT_RATIO = 32  # over its class's upper decile; such a row is a point mass, not a copy
MAX_ROW_FRACTION = 0.8  # of a class; a heavier row collapses its covariance [point masses]

# Dependent rows
SERIAL_CORRELATION = 0.3  # at lag 1, where AR(1) rows are worth half their number [series]
BLOCKS_PER_CLASS = 8  # runs or clusters to hold out; fewer clusters are taken for modes
MAX_LEVELS = 10  # of a discrete column, in which rows agree by nature [continuous columns]
COPY_DISTANCE_RATIO = 2  # between a cluster's width and the distance to the next row [clusters]
MAX_COPIES = 10  # near copies of a row; a larger cluster may be a mode
MIN_MIXTURE_SUBJECTS = 20  # clusters over all classes; a mixture takes fewer for its modes
CLUSTER_JUMP = 1.25  # of merge heights, where real groups end [natural cluster count]
DEPENDENT_LOSS_RATIO = 8  # of the loss on unseen clusters to that on single rows [coarser groups]
DEPENDENT_LOSS_FLOOR = 0.015  # nats a row, so that the ratio is stable near a loss of 0
INDEPENDENT_LOSS_RATIO = 1.7  # that ratio on independent rows, which lose neighbours too
UNINFORMATIVE_LOSS = 0.85  # of log K; clusters that predict each other no better are modes

# Validation and search; costs are in nats over all held-out rows
FOLDS = 10  # [ten folds]
SEARCH_ROWS = 2000  # to hold out at least; an error rate then has a standard error under 0.012
PLAUSIBLE_NATS = 4.0  # a candidate this much worse has 2% of the best one's posterior weight
NEGLIGIBLE_LOSS_SHARE = 0.005  # of the loss, which a model that scores faster may give up,
NEGLIGIBLE_NATS = 1.0  # plus this absolute amount
STOP_SHARE = 0.15  # of the best loss, which a further step along a path seldom gains [early stop]
LIGHT_TAIL_NATS = 2.0  # what one atypical new row can cost a Gaussian [light tails' prior]
DENSITY_NATS = 4.0  # for each nat a feature of density; decides if no row errs [density cost]
DENSITY_GAIN = 0.05  # nats a feature, for which less shrinkage is worth another step
NOISE_F_STATISTIC = 2.0  # noise has a median near 1.2; above this, most features matter

# Calibration
TAIL_DEGREES_OF_FREEDOM = 5.0  # of Student's t; the smallest integer with a finite kurtosis
OFFSET_PRIOR_STD = 1.5  # nats; 3 gave small classes noisier offsets [offsets]
MAX_CLASSES_WITH_OFFSETS = 200  # Newton's method takes their number squared for each row

# Typicality
NOVELTY_SHRINKAGE = 0.2  # at least, times p/(p + n), for one class [novelty shrinkage]
NOVELTY_GAIN = 0.5  # nats a feature that waive it, as a direction of low variance gains
ONE_CLASS_SPARSE_FRACTION = 0.5  # of rows with a rare value; 0.1 cost digits 0.02 of ROC area
# The next two each cut false alarms at 0.01 by about a third, on 6 to 30 log-normal rows a class.
SPREAD_INFLATION = 3.5  # Student's 1% point over the normal one is about exp(3.5·Var log s)
MIN_TAIL_INDEX = 0.5  # of distances; log-normal columns give about 1.3 at the 1% point
ROWS_PER_TAIL_INDEX = 50  # that earn a tail index higher by 1 [tail index bound]

# Mixture
MIN_COMPONENT_ROWS = 8  # with 4, the error on eight real sets was no lower
MIN_MODE_SEPARATION = 6  # standard deviations, at which two Gaussians overlap by 0.1%
MAX_OVERLAP_FRACTION = 0.25  # of rows near the boundary between components that are modes
MAX_NO_IMPROVEMENT = 2  # consecutive counts; a chequerboard needs many at once [second count]
MODE_DENSITY_GAIN = 0.3  # nats a row, for which modes are kept though they decide no label
MIXTURE_POWER = 0.4  # of the mean over a class's components; 1 is the plain sum [power mean]
WARP_CHANCE_GAIN = 4  # over n: what a normal sample's squared correlation can gain by chance
