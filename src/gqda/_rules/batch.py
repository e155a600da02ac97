"""The context in which the functions of `outputs.py` are evaluated."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gqda._rules.adapted_rule import AdaptedRule, adapt_rule
from gqda._rules.gaussian import Gaussian
from gqda._rules.null_distributions import NullDistribution
from gqda._rules.posterior import Posterior
from gqda._rules.rule import Rule
from gqda._types import Array, Floats

# From (n, p) rows that may hold NaN and their (n, K) distances to: those distances in float64, the
# (n, K) log-determinants on the observed active columns, and the (n,) counts of such columns
type Marginalize = Callable[[Array, Array], tuple[Floats, Floats, Array]]


@dataclass(eq=False, kw_only=True)
class Batch:
    """A block of rows, and the parameters of the model that scores them.

    The methods suit a namespace that accepts NumPy arrays as parameters. A back end whose arrays
    are on a device overrides them. `full_precision` selects float64, if the device has it, instead
    of `dtype`.
    """

    xp: Any
    rows: Any  # (n, p)
    rule: Rule  # holds NumPy arrays
    log_priors: Any  # (K,)
    dtype: str = "float64"  # the model's
    null_distribution: NullDistribution | None = None
    argument: Any = None  # the output's validated argument, such as a cost matrix
    marginalize: Marginalize | None = None  # set only if xp is NumPy and the rows may hold NaN
    check_magnitude: bool = True  # see `Posterior`
    _posterior: Posterior | None = field(default=None, init=False)

    @property
    def gaussian(self) -> Gaussian:
        """`rule`, for the outputs that need distances. A mixture passes its components as such."""
        assert isinstance(self.rule, Gaussian)
        return self.rule

    @property
    def full_precision_rows(self) -> Any:
        """The rows, for terms that are small differences of large values."""
        return self.rows

    def get_posterior(self, scores: Any) -> Posterior:
        """Return the softmax of this batch's (n, K) `scores`, which is computed only once."""
        if self._posterior is None:
            self._posterior = Posterior(self.xp, scores, self.check_magnitude)
        return self._posterior

    def load_parameter(
        self, name: str, build: Callable[[], Any], full_precision: bool = False
    ) -> Any:
        """Return the array or record ``build()`` as arrays of `xp`. `name` is its cache key."""
        return build()

    def load_rule(self, full_precision: bool = False) -> AdaptedRule:
        """Return `rule`, adapted to the precision, with arrays of `xp`."""
        return adapt_rule(self.rule, "float64" if full_precision else self.dtype)

    def prepare_rows(self, rows: Any, adapted: AdaptedRule, full_precision: bool = False) -> Any:
        """Return the (n, p) `rows` as the result of `load_rule` takes them."""
        return adapted.shift_rows(rows)

    def apply_on_host(self, function: Callable[[Array], Array], values: Any) -> Any:
        """Apply an elementwise NumPy `function`, which the array API lacks, to `values`."""
        return function(values)
