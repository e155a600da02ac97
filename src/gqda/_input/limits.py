"""Size limits, which are checked before the arrays that they bound are allocated."""

MAX_CLASSES = 50_000
MAX_FEATURES = 10**7
MAX_COVARIANCE_ENTRIES = 10**9
MAX_MEAN_ENTRIES = 250_000_000  # 2 GB, of which a fit holds about ten copies


def check_class_count(n_classes: int) -> None:
    """Raise ValueError if `n_classes` exceeds MAX_CLASSES."""
    # The message omits n_classes, as label encoding stops counting at the limit.
    if n_classes > MAX_CLASSES:
        raise ValueError(
            f"There are more than {MAX_CLASSES:,} classes, which is the limit. "
            "Is the target continuous, or an identifier?"
        )


def check_feature_count(n_features: int) -> None:
    """Raise ValueError if `n_features` exceeds MAX_FEATURES."""
    if n_features > MAX_FEATURES:
        raise ValueError(
            f"X has {n_features:,} features, and the size limit is {MAX_FEATURES:,}. Drop the "
            "empty columns, or hash into fewer."
        )


def check_means_size(n_classes: int, n_features: int) -> None:
    """Raise ValueError if the (K, p) means and variances would exceed MAX_MEAN_ENTRIES."""
    n_entries = n_classes * n_features
    if n_entries > MAX_MEAN_ENTRIES:
        raise ValueError(
            f"The class means would be too large: {n_classes:,} classes of {n_features:,} features "
            f"need K·p = {n_entries:,} numbers, and the size limit is {MAX_MEAN_ENTRIES:,}. "
            "Reduce the features first."
        )


def check_covariance_size(
    n_classes: int, n_features: int, remedy: str = "Reduce the features first."
) -> None:
    """Raise ValueError if (K, p, p) covariances would exceed MAX_COVARIANCE_ENTRIES.

    `remedy` ends the message. Also checks the class count.
    """
    check_class_count(n_classes)
    n_entries = n_classes * n_features**2
    if n_entries > MAX_COVARIANCE_ENTRIES:
        raise ValueError(
            f"Full covariances would be too large: {n_classes:,} classes of {n_features:,} "
            f"features need K·p² = {n_entries:,} numbers, and the size limit is "
            f"{MAX_COVARIANCE_ENTRIES:,}. {remedy}"
        )
