# Leave-one-out distances and log-determinants for many shrinkages at once, with a row in each lane.
#
# In the units of the shared covariance, a class has the variance `floor` in all directions but a
# few orthonormal axes, the rows of V. Along axis j its variance is floor/weightⱼ. So
#
#     floor · xᵀΣ⁻¹y = [xᵀy − (Vx)ᵀ(Vy)] + Σⱼ weightⱼ (Vx)ⱼ (Vy)ⱼ,
#
# where the bracket is the term of the orthogonal complement. Leaving out a row with residual r
# turns Σ into Σ − a·rrᵀ. If the row then lies at u from the class mean, Sherman–Morrison gives
#
#     D = uᵀΣ⁻¹u + a(uᵀΣ⁻¹r)² / (1 − a·rᵀΣ⁻¹r),    |Σ| ← |Σ| · (1 − a·rᵀΣ⁻¹r).


cdef inline vec gather_sorted(const double* values, const Py_ssize_t* indices) noexcept nogil:
    """Return values[indices[lane]] in each lane. `indices` are sorted, and usually all equal."""
    cdef vec x = splat(values[indices[0]])
    cdef int lane
    if indices[0] != indices[LANES - 1]:
        for lane in range(1, LANES):
            (<real*>&x)[lane] = values[indices[lane]]
    return x


def compute_leave_one_out(
    const double[:, ::1] projected_residuals, const double[:, ::1] projected_shifts,
    const double[:, :] axis_weights, const double[:, ::1] cross_products,
    const double[:, ::1] squared_shifts, const Py_ssize_t[::1] axis_bounds,
    const double[:, :, :] class_terms, const double[:, ::1] row_terms,
    const Py_ssize_t[::1] row_labels, const Py_ssize_t[::1] class_labels, double[:, :, :] distances,
    double[:, :, :] log_dets,
):
    """Fill the (G, K, n) `distances` and `log_dets`, for G shrinkages, K classes and n rows.

    The rows come from C classes, labelled from 0. δ is the mean of a row's class minus that of
    class k. The K classes have d axes in all.

    projected_residuals (d, n): Vr
    projected_shifts (d, C): Vδ
    axis_weights (G, d): weightⱼ
    cross_products (K, n): rᵀδ
    squared_shifts (K, C): δᵀδ
    axis_bounds (K + 1,): class k has the axes from axis_bounds[k] to axis_bounds[k + 1]
    class_terms (3, G, K): floor; c, the weight of the class's own covariance in Σ; and log|Σ|
    row_terms (4, n): rᵀr; a/floor, for every class; the additional a/c for the row's own class,
        or 0 if the row is not left out of it; and u/r for the row's own class
    row_labels (n,): each row's label, sorted
    class_labels (K,): the label of each of the K classes, or −1 if it is not among the C
    """
    cdef Py_ssize_t n_rows = row_terms.shape[1]
    cdef Py_ssize_t n_classes = cross_products.shape[0]
    cdef Py_ssize_t n_shrinkages = class_terms.shape[1]
    cdef Py_ssize_t n_axes = projected_residuals.shape[0]
    cdef Py_ssize_t n_labels = projected_shifts.shape[1]
    check_range("row_terms.shape[1]", n_rows, 1)
    check_shape("projected_residuals", projected_residuals, (n_axes, n_rows))
    check_shape("projected_shifts", projected_shifts, (n_axes, n_labels))
    check_shape("axis_weights", axis_weights, (n_shrinkages, n_axes))
    check_shape("cross_products", cross_products, (n_classes, n_rows))
    check_shape("squared_shifts", squared_shifts, (n_classes, n_labels))
    check_equal("len(axis_bounds)", axis_bounds.shape[0], n_classes + 1)
    check_equal("axis_bounds[-1] - axis_bounds[0]", axis_bounds[n_classes] - axis_bounds[0], n_axes)
    check_shape("class_terms", class_terms, (3, n_shrinkages, n_classes))
    check_equal("len(row_terms)", row_terms.shape[0], 4)
    check_equal("len(row_labels)", row_labels.shape[0], n_rows)
    check_range("row_labels[-1]", row_labels[n_rows - 1], 0, n_labels - 1)
    check_equal("len(class_labels)", class_labels.shape[0], n_classes)
    check_shape("distances", distances, (n_shrinkages, n_classes, n_rows))
    check_shape("log_dets", log_dets, (n_shrinkages, n_classes, n_rows))
    check_equal("distances.strides[2]", distances.strides[2], sizeof(double))
    check_equal("log_dets.strides[2]", log_dets.strides[2], sizeof(double))

    cdef AlignedMemory scratch = allocate_aligned(3 * n_axes, sizeof(vec))
    cdef vec* axis_products = <vec*>scratch.data  # u², ur and r² along each axis
    cdef Py_ssize_t[LANES] labels
    cdef Py_ssize_t k, g, j, v, start, first_axis, rank
    cdef vec r, u, uu, ur, rr, complement_uu, complement_ur, complement_rr, cross_product
    cdef vec float_labels = splat(0)
    cdef vec u_over_r, shared_downdate, class_downdate, downdate, factor, det_ratio
    cdef uvec is_true_class
    cdef int lane
    with nogil:
        for k in range(n_classes):
            first_axis = axis_bounds[k] - axis_bounds[0]
            rank = axis_bounds[k + 1] - axis_bounds[k]
            for v in range(ceil_div(n_rows, LANES)):
                start = v * LANES
                for lane in range(LANES):
                    labels[lane] = row_labels[min(start + lane, n_rows - 1)]
                    (<real*>&float_labels)[lane] = labels[lane]
                is_true_class = vec_equal(float_labels, splat(class_labels[k]))
                shared_downdate = load_slice(&row_terms[1, 0], start, n_rows)
                class_downdate = vec_select(
                    is_true_class, load_slice(&row_terms[2, 0], start, n_rows), splat(0)
                )
                u_over_r = vec_select(
                    is_true_class, load_slice(&row_terms[3, 0], start, n_rows), splat(1)
                )
                # u = u_over_r·r + δ, and δ is 0 wherever u_over_r is not 1.
                complement_rr = load_slice(&row_terms[0, 0], start, n_rows)
                cross_product = load_slice(&cross_products[k, 0], start, n_rows)
                complement_ur = u_over_r * complement_rr + cross_product
                complement_uu = u_over_r * complement_ur + cross_product + gather_sorted(
                    &squared_shifts[k, 0], labels
                )
                for j in range(rank):
                    r = load_slice(&projected_residuals[first_axis + j, 0], start, n_rows)
                    u = u_over_r * r + gather_sorted(&projected_shifts[first_axis + j, 0], labels)
                    axis_products[3 * j] = u * u
                    axis_products[3 * j + 1] = u * r
                    axis_products[3 * j + 2] = r * r
                    complement_uu -= u * u
                    complement_ur -= u * r
                    complement_rr -= r * r
                # A row that is left out lies in the span of its class's axes, up to rounding.
                if rank:
                    factor = vec_select(vec_less(splat(0), class_downdate), splat(0), splat(1))
                    complement_uu *= factor
                    complement_ur *= factor
                    complement_rr *= factor
                for g in range(n_shrinkages):
                    uu = complement_uu
                    ur = complement_ur
                    rr = complement_rr
                    for j in range(rank):
                        factor = splat(axis_weights[g, first_axis + j])
                        uu += factor * axis_products[3 * j]
                        ur += factor * axis_products[3 * j + 1]
                        rr += factor * axis_products[3 * j + 2]
                    downdate = shared_downdate + class_downdate * splat(
                        class_terms[1, g, k] / class_terms[0, g, k]
                    )
                    det_ratio = vec_max(splat(1) - downdate * rr, splat(1e-14))
                    uu = vec_max(uu + downdate * ur * ur / det_ratio, splat(0))
                    store_slice(
                        &distances[g, k, 0], start, n_rows, uu * splat(1 / class_terms[0, g, k])
                    )
                    # log(det_ratio) to first order. In a class with fewer rows than features, the
                    # exact term is about log(floor), which would leak the row's label.
                    store_slice(
                        &log_dets[g, k, 0], start, n_rows,
                        det_ratio + splat(class_terms[2, g, k] - 1),
                    )
