"""The fitting methods: the options that each accepts, and the sample of rows that it needs."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple, TypedDict

from gqda._fit.active_columns import embed_parameters
from gqda._fit.auto import fit_auto
from gqda._fit.closed_form import fit_closed_form
from gqda._fit.mixture.pipeline import fit_mixture
from gqda._fit.moments import CovarianceDetail, check_fittable
from gqda._fit.sampling import DEFAULT_SAMPLE_SIZE
from gqda._fit.screening import fit_screening
from gqda._fit.summary import MISSING_VALUES_MESSAGE, SampleLimit, Summary
from gqda._input import check_choice, check_flag, check_fraction, check_integer
from gqda._model.parameters import TUNED_METHODS, Parameters
from gqda._rules.corrections import CORRECTIONS
from gqda._rules.mixture import Mixture
from gqda._types import Correction, Outliers


class Options(TypedDict, total=False):
    """The options of `gqda.fit`. None leaves an option unset."""

    correction: Correction | None
    screen_size: int | None
    shrinkage: float | None
    pooling: float | None
    rank: int | None
    components: int | None
    warp: bool | None
    outliers: Outliers | None
    progress: bool


def _validate_choice(value: Any, name: str, choices: Collection[str]) -> Any:
    """Return `value`, the option `name`, if it is one of `choices`; else raise an error."""
    check_choice(value, name, choices)
    return value


# Each takes an option's value and name, and returns the value to use.
_VALIDATORS: dict[str, Callable[[Any, str], Any]] = {
    "correction": partial(_validate_choice, choices=CORRECTIONS),
    "screen_size": partial(check_integer, minimum=1),
    "shrinkage": check_fraction,
    "pooling": check_fraction,
    "rank": partial(check_integer, minimum=0),
    "components": partial(check_integer, minimum=1),
    "warp": check_flag,
    "outliers": partial(_validate_choice, choices=("auto", "keep")),
}


class _MethodSpec(NamedTuple):
    fit: Callable[..., Parameters]  # takes a Summary and the options
    sample_limit: SampleLimit
    option_names: tuple[str, ...]


_NO_SAMPLE = SampleLimit(0)
_DEFAULT_SAMPLE = SampleLimit(DEFAULT_SAMPLE_SIZE)
# This size allows 10⁹ values, which is also the limit for full covariances.
_SCREENING_SAMPLE = SampleLimit(30 * DEFAULT_SAMPLE_SIZE, only_while_wide=True)

_METHODS = {
    "auto": _MethodSpec(
        fit_auto, _DEFAULT_SAMPLE, ("shrinkage", "pooling", "rank", "outliers", "groups")
    ),
    "mixture": _MethodSpec(
        fit_mixture, _DEFAULT_SAMPLE, ("components", "warp", "rank", "outliers", "groups")
    ),
    "plugin": _MethodSpec(
        partial(fit_closed_form, method="plugin", correction=None), _NO_SAMPLE, ()
    ),
    "generalized": _MethodSpec(
        partial(fit_closed_form, method="generalized"), _NO_SAMPLE, ("correction",)
    ),
    "subgroup": _MethodSpec(
        partial(fit_screening, method="subgroup"), _SCREENING_SAMPLE, ("correction", "screen_size")
    ),
    "componentwise": _MethodSpec(
        partial(fit_screening, method="componentwise"),
        _SCREENING_SAMPLE,
        ("correction", "screen_size"),
    ),
}


class FitConfig(NamedTuple):
    """A method, and the validated options that the user set for it."""

    method: str
    options: dict[str, Any]
    progress: bool

    @classmethod
    def from_arguments(
        cls, method: str, options: Mapping[str, Any], groups: object = None
    ) -> FitConfig:
        """Validate `method`, its `options` and its use of `groups`, before any row is read."""
        check_choice(method, "method", _METHODS)
        unknown_names = options.keys() - Options.__annotations__.keys()
        if unknown_names:
            raise TypeError(f"fit() got an unexpected keyword argument {min(unknown_names)!r}")
        set_options = {name: value for name, value in options.items() if value is not None}
        progress = bool(set_options.pop("progress", False))
        # Every method accepts the default, and a fixed rule accepts "keep", which is what it does.
        implied_outliers = ("auto",) if method in TUNED_METHODS else ("auto", "keep")
        outliers = set_options.get("outliers")
        if isinstance(outliers, str) and outliers in implied_outliers:
            del set_options["outliers"]
        for name in set_options:
            _check_option_applies(name, method)
        if groups is not None:
            _check_option_applies("groups", method)
        validated = {name: _VALIDATORS[name](value, name) for name, value in set_options.items()}
        return cls(str(method), validated, progress)

    @property
    def sample_limit(self) -> SampleLimit:
        return _METHODS[self.method].sample_limit

    def fit(self, summary: Summary, first_pass: Mixture | None = None) -> Parameters:
        """Fit the method to `summary`. A mixture may continue from a `first_pass` on fewer rows."""
        if self.method in TUNED_METHODS:
            summary = _activate_one_constant_column(summary)
        elif summary.moments.has_missing:
            raise ValueError(MISSING_VALUES_MESSAGE)
        elif summary.active:
            # Restore the inactive columns, so that the error for constant columns names them.
            moments = summary.moments.reduce_detail(CovarianceDetail.VARIANCES)
            summary = Summary(moments.embed_columns(*summary.active), sample=None)
        check_fittable(summary.moments)
        options = self.options | ({"first_pass": first_pass} if first_pass else {})
        parameters = _METHODS[self.method].fit(summary, **options)
        return embed_parameters(parameters, summary.active) if summary.active else parameters


def _check_option_applies(name: str, method: str) -> None:
    """Raise ValueError unless `method` accepts the option `name`."""
    if name not in _METHODS[method].option_names:
        accepting = [f'"{other}"' for other, spec in _METHODS.items() if name in spec.option_names]
        raise ValueError(
            f'{name} does not apply to method="{method}", only to {" or ".join(accepting)}.'
        )


def _activate_one_constant_column(summary: Summary) -> Summary:
    """Return `summary` with its first inactive column made active, if it has any.

    Given one constant column, the fit estimates how often a new row violates a constant.
    """
    if not summary.active:
        return summary
    is_active = summary.get_active_mask()
    is_active[is_active.argmin()] = True
    return summary.activate_columns(is_active).flush()
