"""Finds out what a run's heads will mean, by differentiating its losses on a made-up batch."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxrl_lm import losses, models, rewards
from jaxrl_lm.errors import UserError
from jaxrl_lm.models import HeadInfo, HeadInfos, locate_model
from jaxrl_lm.runtime import WIDE_OUTPUTS
from jaxrl_lm.training._arrays import HEAD_OF, array_name
from jaxrl_lm.training._binding import Arrays, Bound
from jaxrl_lm.training._chains import output_of
from jaxrl_lm.training._method import Method
from jaxrl_lm.training._plan import Plan

# The made-up episodes have two turns of two actions. These are the states before and after each action.
_TURNS = (0, 0, 1, 1)
_BEFORE, _AFTER = (
    (HeadInfo.PROMPTS, HeadInfo.PREFIXES, HeadInfo.STEPS, HeadInfo.PREFIXES),
    (HeadInfo.PREFIXES, HeadInfo.STEPS, HeadInfo.PREFIXES, HeadInfo.FINISHED),
)
_NOT_BY_ACTION = ("preference", "reward_terms")


def head_meanings(plan: Plan) -> dict[str, HeadInfos]:
    """For each role that the run saves. A head that the run does not train keeps the meaning that it came with."""
    found: dict[str, HeadInfos] = {}
    for name in plan.exported:
        role, own = plan.roles[name], {}
        for head in role.model.params.get("heads", ()):
            trainers = [x for x in plan.streams if head in map(HEAD_OF.get, x.trained_readouts.get(name, ()))]
            if trainers:
                own[head] = _together([_trained_meaning(plan, method, name, head) for method in trainers])
            else:
                own[head] = models.read_head_info(locate_model(role.path)).get(head)
        found[name] = {head: x for head, x in own.items() if x is not None}
    return found


def _together(meanings: Sequence[HeadInfo | None]) -> HeadInfo | None:
    """The meaning of a head that several streams train. It has none unless they agree on its units."""
    known = [x for x in meanings if x is not None]
    if len(known) < len(meanings) or len({x.units for x in known}) > 1:
        return None
    states = tuple(state for state in models.HeadInfo.STATES if any(state in x.states for x in known))
    return HeadInfo(tuple(name for x in known for name in x.losses), states, known[0].units)


def _trained_meaning(plan: Plan, method: Method, role: str, head: str) -> HeadInfo | None:
    """None if the made-up batch does not tell, as when a vocabulary function reads the head."""
    readouts = [x for x in method.trained_readouts[role] if HEAD_OF[x] == head]
    if WIDE_OUTPUTS.keys() & set(readouts):
        return None
    arrays, states, trainers = _made_up_batch(plan, method), set(), []
    names = {array_name(role, x): _BEFORE if x == "value" else _AFTER for x in readouts if x != "value_ahead"}
    for loss in method.losses:
        taken = tuple(name for name in names if name in loss.inputs)
        try:
            gradients = _gradients(method, loss, taken, arrays) if taken else {}
        except UserError:
            if not plan.has_program:
                raise
            return None  # It needs arrays or groups that only the program's own batches have.
        reached = {names[name][t] for name, x in gradients.items() for t in np.nonzero(np.asarray(x))[-1]}
        if reached:
            states |= reached
            trainers.append(loss)
    if not trainers:
        return None
    ordered = tuple(x for x in models.HeadInfo.STATES if x in states)
    return HeadInfo(tuple(x.name for x in trainers), ordered, _units(method, trainers))


def _gradients(method: Method, loss: Bound, names: tuple[str, ...], arrays: Arrays) -> Arrays:
    def value(readouts: Arrays, arrays: Arrays) -> jax.Array:
        staged, _ = method.run_stages(arrays, method.first_memory())
        return loss(staged | readouts)

    return jax.jit(jax.grad(value))({name: arrays[name] for name in names}, arrays)


def _units(method: Method, trainers: list[Bound]) -> str:
    if any(x.fn in (losses.success_critic, losses.process_reward_model) for x in trainers):
        return models.HeadInfo.LOG_ODDS
    stages = [stage for name, stage in method.stages.items() if output_of(name) == "reward"]
    return models.HeadInfo.SHAPED if any(x.fn is not rewards.kl_penalty for x in stages) else models.HeadInfo.REWARDS


def _made_up_batch(plan: Plan, method: Method) -> Arrays:
    """The arrays of a step, with random numbers. Each episode's rewards add up to less than 1."""
    size, group_size, actions = plan.rollouts.programs.shape
    group_size = max(group_size, 2) if plan.has_program else group_size  # Its groups may be of any size.
    blank = plan.rollouts.pad([], method.stream, (size, group_size, actions)).arrays
    shape = (*blank["mask"].shape[:2], len(_TURNS))
    rng = np.random.default_rng(0)

    def draw(size: tuple[int, ...]) -> np.ndarray:
        return rng.uniform(0.01, 1 / len(_TURNS), size).astype(np.float32)

    arrays: Arrays = {"step": np.int32(0), "key": jax.random.key(0)}
    for name, x in blank.items():
        own = shape if x.shape == blank["mask"].shape and name not in _NOT_BY_ACTION else x.shape
        arrays[name] = draw(own) if x.dtype.kind == "f" else np.resize(x, own)
    for name, own in sorted(method.readout_shapes(shape).items()):
        arrays[name] = draw(own) * (-1 if name.endswith("logp") else 1)
    return arrays | {"mask": np.ones(shape, bool), "turn": np.full(shape, _TURNS, np.int32)}
