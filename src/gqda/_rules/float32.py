"""Checking that a rule can be scored accurately in float32."""

from gqda._input import format_label
from gqda._rules.rule import Rule
from gqda._rules.structured import MAX_FLOAT32_AMPLIFICATION
from gqda._types import Array

# Squares of values of these scales stay well within float32's range.
_MIN_VARIANCE = 1e-30
_MAX_VARIANCE = 1e30


def check_float32_accuracy(rule: Rule, classes: Array) -> None:
    """Raise ValueError, naming one of the (K,) `classes`, if `rule` is unsafe in float32."""
    variances, amplifications = rule.estimate_float32_sensitivity()
    is_out_of_range = ((variances < _MIN_VARIANCE) | (variances > _MAX_VARIANCE)).any(1)
    for is_unsafe, cause in (
        (is_out_of_range, "too large or too small in scale"),
        (~(amplifications < MAX_FLOAT32_AMPLIFICATION), "too ill-conditioned"),
    ):
        if is_unsafe.any():
            label = format_label(rule.label_components(classes), int(is_unsafe.argmax()))
            raise ValueError(
                f"The covariance of {label} is {cause} for float32. "
                "Keep the model in float64; it scores float32 rows too."
            )
