# The test of whether the rounding error in a row's distances could change its label.


@cython.final
cdef class RoundingErrorBound:
    """The error in class k's distance D is at most relative[k]·|D| + absolute[k]·(r² + p).

    Here r² is the row's squared radius, capped at `max_squared_radius`, and p is `n_features`.
    Computing a difference of two scores from the distances adds at most `score_error`.
    """

    cdef AlignedMemory relative, absolute
    cdef Py_ssize_t n_classes
    cdef real n_features, score_error, max_squared_radius

    def __cinit__(
        self, relative, absolute, Py_ssize_t n_features, double score_error,
        double max_squared_radius,
    ):
        self.n_classes = len(relative)
        self.n_features = n_features
        self.score_error = score_error
        self.max_squared_radius = max_squared_radius
        self.relative = copy_as_reals("relative", relative, self.n_classes)
        self.absolute = copy_as_reals("absolute", absolute, self.n_classes)

    cdef inline vec flag_near_ties(
        self, ScoreTransform transform, const vec* distances, vec squared_radius
    ) noexcept nogil:
        """Return 0 where one class's lowest possible score exceeds all others' highest, else NaN.

        The distance of class k is distances[k · TILE_VECTORS].
        """
        cdef const real* relative = <real*>self.relative.data
        cdef const real* absolute = <real*>self.absolute.data
        cdef vec error_scale = (
            vec_min(squared_radius, splat(self.max_squared_radius)) + splat(self.n_features)
        )
        cdef vec min_distance = splat(0 if transform.inverse_dof else -INFINITY)
        cdef vec max_lower = splat(-INFINITY)
        cdef vec max_upper = splat(-INFINITY)
        cdef vec second_upper = splat(-INFINITY)
        cdef vec distance, error, upper
        cdef Py_ssize_t k
        for k in range(self.n_classes):
            distance = distances[k * TILE_VECTORS]
            error = splat(relative[k]) * vec_abs(distance) + splat(absolute[k]) * error_scale
            max_lower = vec_max(max_lower, transform.compute_score(k, distance + error))
            upper = transform.compute_score(k, vec_max(min_distance, distance - error))
            second_upper = vec_max(second_upper, vec_min(max_upper, upper))
            max_upper = vec_max(max_upper, upper)
        # Below this scale, nothing overflows float32.
        cdef uvec is_in_range = vec_less(error_scale, splat(1e12 if IS_FLOAT32 else INFINITY))
        cdef uvec is_decided = vec_less(second_upper + splat(self.score_error), max_lower)
        return vec_select(is_in_range & is_decided, splat(0), splat(NAN))
