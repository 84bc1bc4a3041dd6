"""Adapts a method to the stale samples of `rollout.max_lag`, or refuses it."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxrl_lm import advantages, metrics
from jaxrl_lm.data import Example
from jaxrl_lm.errors import UserError
from jaxrl_lm.losses import needs_weights
from jaxrl_lm.mdp import decoupled_logp
from jaxrl_lm.signatures import EMPTY
from jaxrl_lm.training._arrays import POLICY
from jaxrl_lm.training._binding import Arrays, Bound, bind
from jaxrl_lm.training._method import Method

_OTHER_PROGRAMS = ("rollout.fn", "env.fn", "auxiliary", "selection.pick.fn", "selection.replay.fn")
_WEIGHT_INPUTS = ("logp", "old_logp", "sampler_logp", "mask")
_HOW_TO_CHOOSE = (
    "Set rollout.lag_weights=true to multiply each action's gradient by old / sampler, which suits a sum over actions, "
    "or false if the method holds for samples of any policy or corrects for them itself."
)


@dataclasses.dataclass(frozen=True, eq=False)
class _Decoupled(Bound):
    """A loss that gets `decoupled_logp` as its `logp`."""

    loss: Bound

    def __call__(self, arrays: Arrays) -> Any:
        return self.loss(arrays | {"logp": decoupled_logp(*(arrays[name] for name in _WEIGHT_INPUTS))})


def with_lag(config: ConfigDict, method: Method) -> Method:
    """The method with importance weights on the losses that need them, and with metrics that allow for the lag."""
    _check_program(config, method)
    terms = {
        name: (weight, _decoupled(loss) if _is_weighted(config, method, loss) else loss)
        for name, (weight, loss) in method.terms.items()
    }
    own = {"rollout.max_lag": bind("rollout.max_lag", {"fn": metrics.lags})}
    for name, metric in method.metrics.items():
        is_replaced = metric.fn is metrics.on_policy and config.source == POLICY
        own[name] = bind(metric.section, {"fn": metrics.stale_samples}) if is_replaced else metric
    method = dataclasses.replace(method, terms=terms, metrics=own)
    return method.requiring(metrics.stale_samples, "old_logp") if config.passes * config.minibatches > 1 else method


def _check_program(config: ConfigDict, method: Method) -> None:
    causes = [f"{key} is set" for key in _OTHER_PROGRAMS if config[key] is not None]
    causes += [f"this method takes {name}" for name in ("ref_rewards", "segment_value") if name in method.from_source]
    if config.source == "data" and not causes:
        causes.append("with source=data nothing is sampled")
    if causes:
        raise UserError(
            f"rollout.max_lag carries only the plain samples of the default program, but {causes[0]}. "
            "Set rollout.max_lag to 0."
        )


def check_columns(examples: Iterable[Example]) -> None:
    """Refuses rows whose columns a checkpoint would change. Only those that are given in Python can have such."""
    for row in (example.row for example in examples):
        for name, value in row.columns.items():
            if not all(map(_is_plain, jax.tree.leaves(value))):
                raise UserError(
                    f"With rollout.max_lag, checkpoints hold rows, but the column {name} of row {row.number} is "
                    f"{value!r:.60}. Use numbers and text, in lists and dictionaries."
                )


def _is_plain(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return is_array or isinstance(value, str | bytes | int | float)


def _is_weighted(config: ConfigDict, method: Method, loss: Bound) -> bool:
    if "logp" not in loss.inputs:
        return False
    if config.rollout.lag_weights is not None:
        return bool(config.rollout.lag_weights)
    is_needed = needs_weights(loss.fn, loss.inputs)
    if is_needed is None:
        raise UserError(
            f"{loss} may assume that its samples are of the present policy, and with rollout.max_lag they are not. "
            f"{_HOW_TO_CHOOSE} If neither is so, set rollout.max_lag to 0."
        )
    if is_needed and config.source != POLICY:
        raise UserError(
            f"With source={config.source}, weights for rollout.max_lag would also correct for that role, which {loss} "
            f"does not do without a lag. {_HOW_TO_CHOOSE}"
        )
    if not is_needed or "advantage" not in loss.inputs:
        return is_needed
    stages = [x for x in method.stages.values() if "sampler_logp" in x.inputs and x.fn is not advantages.sampler_mask]
    for stage in stages:
        if stage.fn is not advantages.sampler_correction:
            raise UserError(f"{stage} takes sampler_logp, so it may correct for rollout.max_lag. {_HOW_TO_CHOOSE}")
    return not stages


def _decoupled(loss: Bound) -> Bound:
    inputs = {**loss.inputs, **dict.fromkeys(_WEIGHT_INPUTS, EMPTY)}
    return _Decoupled(loss.section, loss.name, loss.fn, inputs, loss.defaults, loss.values, loss)
