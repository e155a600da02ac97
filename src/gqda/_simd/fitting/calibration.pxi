# Fitting a temperature τ and class offsets b to held-out scores by Newton's method, with one row in
# each lane. With h as in ScoreTransform, the logit of a row for class k is
#
#     log priorₖ + bₖ − ½τ(scaleₖ·h(D) + log|Σ| + interceptₖ)

from libc.math cimport log
from libc.string cimport memcpy, memset

from gqda._kernels cimport solve_positive_definite, subtract_outer_products

# The prior on τ is Gamma(1 + PRIOR_SHAPE, PRIOR_RATE · typical margin). It keeps τ positive, and
# finite when no row is misclassified, at any scale of the scores. Margins whose variance is below
# MIN_VARIATION times their squared mean separate the classes reliably, so the rate is then reduced.
cdef double PRIOR_SHAPE = 0.1
cdef double PRIOR_RATE = 0.3
cdef double MIN_VARIATION = 0.1

cdef enum:
    MAX_LOSS_EVALUATIONS = 100


cdef inline double sum_lanes(vec x) noexcept nogil:
    cdef double total = 0
    cdef int lane
    for lane in range(LANES):
        total += (<real*>&x)[lane]
    return total


@cython.final
cdef class Calibrator:
    """Calibrates successive candidate models on the same n rows. It is not thread-safe.

    `class_indices` and `weights` are (n,), and `log_priors` is (K,). The offsets have a normal
    prior of standard deviation `offset_std`; if that is 0, they are fixed at 0. After `fit`,
    `temperature` and `offsets` hold the solution.
    """

    cdef readonly double temperature
    cdef Py_ssize_t n_rows, n_vectors, n_classes, n_offsets
    cdef double offset_precision, temperature_rate, total_weight
    cdef double scaled_temperature  # τ times the typical margin, from the previous fit
    cdef const double[::1] log_priors, class_weights
    cdef AlignedMemory vector_memory, scalar_memory
    cdef vec* weights  # (n_vectors,), with 0 in the unused lanes
    cdef vec* class_indices  # (n_vectors,)
    cdef vec* scores  # (n_vectors, K), minus the score of the row's true class
    cdef vec* hessian_factor  # (K, n_vectors): √weight · probability
    cdef vec* class_work  # (3, K) scratch
    cdef double* biases  # (K,): log prior + offset
    cdef double* parameters  # (n_offsets + 1,): the offsets, then τ; Newton's scratch follows

    def __cinit__(self, class_indices, weights, log_priors, double offset_std):
        cdef const double[::1] float_indices = class_indices.astype(np.float64)
        cdef const double[::1] row_weights = weights
        cdef Py_ssize_t n_rows = len(class_indices)
        cdef Py_ssize_t n_classes = len(log_priors)
        cdef Py_ssize_t v
        check_range("len(class_indices)", n_rows, 1)
        check_range("len(log_priors)", n_classes, 2)
        check_shape("weights", weights, (n_rows,))
        check_indices("class_indices", class_indices, n_classes)
        self.log_priors = log_priors
        self.class_weights = np.bincount(class_indices, weights, n_classes)
        self.n_rows = n_rows
        self.n_vectors = ceil_div(n_rows, LANES)
        self.n_classes = n_classes
        self.n_offsets = n_classes if offset_std else 0
        self.offset_precision = 1 / (offset_std * offset_std) if offset_std else 0
        self.total_weight = weights.sum()
        self.scaled_temperature = 1
        self.vector_memory = allocate_aligned(
            2 * self.n_vectors * (n_classes + 1) + 3 * n_classes, sizeof(vec)
        )
        self.weights = <vec*>self.vector_memory.data
        self.class_indices = self.weights + self.n_vectors
        self.scores = self.class_indices + self.n_vectors
        self.hessian_factor = self.scores + self.n_vectors * n_classes
        self.class_work = self.hessian_factor + self.n_vectors * n_classes
        self.scalar_memory = allocate_aligned(
            n_classes + (self.n_offsets + 1) * (self.n_offsets + 5), sizeof(double)
        )
        self.biases = <double*>self.scalar_memory.data
        self.parameters = self.biases + n_classes
        memset(self.parameters, 0, self.n_offsets * sizeof(double))
        for v in range(self.n_vectors):
            self.weights[v] = load_slice(&row_weights[0], v * LANES, n_rows)
            self.class_indices[v] = load_slice(&float_indices[0], v * LANES, n_rows)

    @property
    def offsets(self):
        return [self.parameters[k] if self.n_offsets else 0.0 for k in range(self.n_classes)]

    def fit(
        self, const double[:, ::1] distances, const double[:, ::1] log_dets,
        const double[::1] scales, const double[::1] intercepts, double degrees_of_freedom,
        double tolerance, double incumbent_loss,
    ):
        """Find the posterior mode, and return the weighted sum of the log loss there.

        `distances` and `log_dets` are (K, n); `scales` and `intercepts` are (K,). With
        degrees_of_freedom=0, h(D) = D. The iteration stops when the Newton decrement is at most
        `tolerance`, or at most half the excess of the loss over `incumbent_loss`.
        """
        cdef double loss, typical_margin
        check_shape("distances", distances, (self.n_classes, self.n_rows))
        check_shape("log_dets", log_dets, (self.n_classes, self.n_rows))
        check_equal("len(scales)", scales.shape[0], self.n_classes)
        check_equal("len(intercepts)", intercepts.shape[0], self.n_classes)
        with nogil:
            typical_margin = self.load_scores(
                distances, log_dets, &scales[0], &intercepts[0], degrees_of_freedom
            )
            # A warm start from the previous solution halves the number of steps.
            self.parameters[self.n_offsets] = self.scaled_temperature / typical_margin
            loss = self.minimize_objective(tolerance, incumbent_loss)
            self.scaled_temperature = self.temperature * typical_margin
        return loss

    cdef double load_scores(
        self, const double[:, ::1] distances, const double[:, ::1] log_dets, const double* scales,
        const double* intercepts, double degrees_of_freedom,
    ) noexcept nogil:
        """Set `scores` and `temperature_rate` from fit's arguments. Return the typical margin."""
        # Both statistics use the reciprocals of the margins, so a distant class has no influence.
        cdef Py_ssize_t v, k
        cdef vec* scores
        cdef vec score, true_score, max_other_score, reciprocal
        cdef vec reciprocal_sums = splat(0)
        cdef vec squared_sums = splat(0)
        cdef vec inverse_dof = splat(1 / degrees_of_freedom if degrees_of_freedom else 0)
        cdef double margin, variation
        cdef uvec is_true_class
        for v in range(self.n_vectors):
            scores = self.scores + v * self.n_classes
            true_score = splat(0)
            max_other_score = splat(-INFINITY)
            for k in range(self.n_classes):
                score = load_slice(&distances[k, 0], v * LANES, self.n_rows)
                if degrees_of_freedom:
                    score = vec_log(splat(1) + score * inverse_dof)
                score = splat(scales[k]) * score + splat(intercepts[k])
                score = splat(-0.5) * (score + load_slice(&log_dets[k, 0], v * LANES, self.n_rows))
                is_true_class = vec_equal(self.class_indices[v], splat(k))
                true_score = vec_select(is_true_class, score, true_score)
                max_other_score = vec_select(
                    is_true_class, max_other_score, vec_max(max_other_score, score)
                )
                scores[k] = score
            for k in range(self.n_classes):
                scores[k] -= true_score
            reciprocal = splat(1) / (vec_abs(true_score - max_other_score) + splat(1))
            reciprocal_sums += self.weights[v] * reciprocal
            squared_sums += self.weights[v] * reciprocal * reciprocal
        margin = self.total_weight / sum_lanes(reciprocal_sums)
        variation = sum_lanes(squared_sums) / self.total_weight * margin * margin - 1
        self.temperature_rate = PRIOR_RATE * max(
            margin * min((variation / MIN_VARIATION) ** 2, 1.0), 1.0
        )
        return margin

    cdef double compute_log_loss(
        self, const double* parameters, double* gradient, double* hessian
    ) noexcept nogil:
        """Return the log loss at `parameters`. Write its `gradient` and lower `hessian`."""
        cdef Py_ssize_t n_classes = self.n_classes
        cdef Py_ssize_t n_offsets = self.n_offsets  # also the index of τ
        cdef Py_ssize_t size = n_offsets + 1
        cdef Py_ssize_t v, k
        cdef vec* odds = self.class_work
        cdef vec* expected_weights = odds + n_classes  # Σ weight · probability
        cdef vec* cross_derivatives = expected_weights + n_classes  # ∂²/∂τ∂bₖ
        cdef const vec* scores
        cdef vec temperature = splat(parameters[n_offsets])
        cdef vec zero = splat(0)
        cdef vec log_normalizers = zero
        cdef vec slopes = zero  # ∂/∂τ
        cdef vec curvatures = zero  # ∂²/∂τ²
        cdef vec max_logit, total, inverse_total, mean_score, deviation, mass, weight, root_weight
        cdef double loss = 0
        for k in range(n_classes):
            self.biases[k] = self.log_priors[k] + (parameters[k] if n_offsets else 0)
            loss -= self.class_weights[k] * self.biases[k]
            expected_weights[k] = cross_derivatives[k] = zero
        for v in range(self.n_vectors):
            scores = self.scores + v * n_classes
            weight = self.weights[v]
            max_logit = splat(-INFINITY)
            total = zero
            mean_score = zero
            for k in range(n_classes):
                odds[k] = temperature * scores[k] + splat(self.biases[k])
                max_logit = vec_max(max_logit, odds[k])
            for k in range(n_classes):
                deviation = odds[k] - max_logit
                # Small odds are flushed to 0, so that no product below is subnormal.
                odds[k] = vec_select(vec_less(deviation, splat(-60)), zero, vec_exp(deviation))
                total += odds[k]
                mean_score += odds[k] * scores[k]
            log_normalizers += weight * (vec_log(total) + max_logit)
            inverse_total = splat(1) / total
            mean_score *= inverse_total
            slopes += weight * mean_score
            root_weight = vec_sqrt(weight) * inverse_total
            weight *= inverse_total
            for k in range(n_classes):
                mass = weight * odds[k]
                deviation = scores[k] - mean_score
                expected_weights[k] += mass
                cross_derivatives[k] += mass * deviation
                curvatures += mass * deviation * deviation
                self.hessian_factor[k * self.n_vectors + v] = root_weight * odds[k]
        memset(hessian, 0, size * size * sizeof(double))
        if n_offsets:
            subtract_outer_products(
                <double*>self.hessian_factor, n_offsets, self.n_vectors * LANES, hessian, size
            )
        for k in range(n_offsets):
            gradient[k] = sum_lanes(expected_weights[k]) - self.class_weights[k]
            hessian[k * size + k] += sum_lanes(expected_weights[k])
            hessian[n_offsets * size + k] = sum_lanes(cross_derivatives[k])
        gradient[n_offsets] = sum_lanes(slopes)
        hessian[n_offsets * size + n_offsets] = sum_lanes(curvatures)
        return loss + sum_lanes(log_normalizers)

    cdef double add_prior_penalty(
        self, const double* parameters, double* gradient, double* hessian
    ) noexcept nogil:
        """Return the negative log prior at `parameters`, and add its derivatives."""
        cdef Py_ssize_t n_offsets = self.n_offsets
        cdef Py_ssize_t size = n_offsets + 1
        cdef Py_ssize_t k
        cdef double temperature = parameters[n_offsets]
        cdef double penalty = self.temperature_rate * temperature - PRIOR_SHAPE * log(temperature)
        gradient[n_offsets] += self.temperature_rate - PRIOR_SHAPE / temperature
        hessian[n_offsets * size + n_offsets] += PRIOR_SHAPE / (temperature * temperature)
        for k in range(n_offsets):
            penalty += self.offset_precision * parameters[k] * parameters[k] / 2
            gradient[k] += self.offset_precision * parameters[k]
            hessian[k * size + k] += self.offset_precision
        return penalty

    cdef double minimize_objective(self, double tolerance, double incumbent_loss) noexcept nogil:
        """Run Newton's method with backtracking on `parameters`, and return the log loss."""
        cdef Py_ssize_t n_offsets = self.n_offsets
        cdef Py_ssize_t size = n_offsets + 1
        cdef Py_ssize_t k, _
        cdef double* parameters = self.parameters
        cdef double* gradient = parameters + size
        cdef double* step = parameters + 2 * size
        cdef double* trial = parameters + 3 * size
        cdef double* hessian = parameters + 4 * size
        cdef double step_length = 0
        cdef double best_objective = INFINITY
        cdef double best_loss = INFINITY
        cdef double loss, objective, decrement, max_decrease
        memcpy(trial, parameters, size * sizeof(double))
        for _ in range(MAX_LOSS_EVALUATIONS):
            loss = self.compute_log_loss(trial, gradient, hessian)
            objective = loss + self.add_prior_penalty(trial, gradient, hessian)
            if objective <= best_objective + 1e-9:  # near the mode, rounding hides the descent
                best_objective = objective
                best_loss = loss
                self.temperature = trial[n_offsets]
                memcpy(parameters, trial, size * sizeof(double))
                memcpy(step, gradient, size * sizeof(double))
                if not solve_positive_definite(hessian, step, size):
                    break
                decrement = 0
                for k in range(size):
                    decrement += step[k] * gradient[k]
                if not decrement > max(tolerance, 0.5 * (loss - incumbent_loss)):
                    return loss - decrement / 2 if loss > incumbent_loss else loss
                max_decrease = 0.8 * parameters[n_offsets]  # keeps τ positive
                step_length = (
                    max_decrease / step[n_offsets] if step[n_offsets] > max_decrease else 1
                )
            elif step_length > 1e-6:
                step_length *= 0.4
            else:
                break
            for k in range(size):
                trial[k] = parameters[k] - step_length * step[k]
        return best_loss
