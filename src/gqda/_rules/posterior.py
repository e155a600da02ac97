"""From scores to probabilities and labels, in the array API."""

import math
from typing import Any

import numpy as np

from gqda._types import Array


def get_max_score_magnitude(xp: Any, dtype: Any) -> float:
    """Return the magnitude past which rounding in `dtype` may exceed the gaps between scores.

    The CPU kernels apply a more precise test to such rows.
    """
    return 1e14 if xp.finfo(dtype).bits == 32 else 1e24


def append_sentinel_label(classes: Array) -> Array:
    """Append to numeric `classes` the label of an invalid row, for where no error can be raised."""
    kind = classes.dtype.kind
    if kind in "iu":  # the first of −1, −2, ... that is not a class; these wrap if unsigned
        candidates = (-1 - np.arange(len(classes) + 1)).astype(classes.dtype)
        return np.append(classes, candidates[np.isin(candidates, classes).argmin()])
    return np.append(classes, classes.dtype.type(np.nan if kind == "f" else False))


class Posterior:
    """The softmax of (n, K) `scores`.

    With `check_magnitude`, a row whose largest score is below −`get_max_score_magnitude` is
    invalid. The arrays are transposed, as ONNX Runtime takes 5 ns to start each run of K entries.
    """

    def __init__(self, xp: Any, scores: Any, check_magnitude: bool = True) -> None:
        self._xp = xp
        self._scores = scores.T
        maxima = xp.max(self._scores, axis=0)
        if check_magnitude:  # every exponential of an invalid row underflows to 0
            maxima = xp.clip(maxima, -get_max_score_magnitude(xp, scores.dtype), None)
        self._shifted_scores = self._scores - maxima
        self._exponentials = xp.exp(self._shifted_scores)
        self._totals = xp.sum(self._exponentials, axis=0)

    @property
    def is_valid(self) -> Any:
        """An (n,) mask: whether a row's scores are comparable. If not, probabilities are NaN."""
        return self._totals > 0

    @property
    def argmax(self) -> Any:
        """The (n,) index of the first class with the largest score."""
        return self._xp.argmax(self._scores, axis=0)

    @property
    def probabilities(self) -> Any:
        """The (n, K) probabilities."""
        return (self._exponentials / self._totals).T

    @property
    def log_probabilities(self) -> Any:
        """The (n, K) log probabilities."""
        totals = self._xp.where(self.is_valid, self._totals, math.nan)
        return (self._shifted_scores - self._xp.log(totals)).T
