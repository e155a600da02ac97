"""The CPU predictor of each kind of rule."""

from gqda._backends.cpu.gaussian import GaussianPredictor
from gqda._backends.cpu.mixture import MixturePredictor
from gqda._backends.cpu.predictor import CpuPredictor
from gqda._backends.cpu.screening import ComponentwisePredictor, SubgroupPredictor
from gqda._backends.predictor import Cache, ModelParameters
from gqda._rules.gaussian import Gaussian
from gqda._rules.mixture import Mixture
from gqda._rules.screening import Componentwise, Subgroup

PREDICTOR_TYPES: dict[str, type[CpuPredictor]] = {
    Gaussian.kind: GaussianPredictor,
    Mixture.kind: MixturePredictor,
    Subgroup.kind: SubgroupPredictor,
    Componentwise.kind: ComponentwisePredictor,
}


def create_cpu_predictor(parameters: ModelParameters, rule_cache: Cache | None) -> CpuPredictor:
    """Return the predictor for `parameters`.

    `rule_cache` may be that of a predictor whose parameters differ only in their priors.
    """
    return PREDICTOR_TYPES[parameters.rule.kind](parameters, rule_cache or Cache())
