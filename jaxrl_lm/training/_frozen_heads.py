"""Checks that a frozen value head was trained for what a built-in stage reads from it."""

from collections.abc import Mapping

from jaxrl_lm import advantages
from jaxrl_lm.errors import UserError
from jaxrl_lm.models import HeadInfo, locate_model, read_head_info
from jaxrl_lm.training._arrays import array_name
from jaxrl_lm.training._method import Streams
from jaxrl_lm.training._roles import Role

# By stage: its readout, the state at which it reads that, whether it takes log-odds, and a recipe for such a head.
_NEEDS = (
    (advantages.a_lol, "value", HeadInfo.PROMPTS, False, "vas"),
    (advantages.success_advantage, "value_after", HeadInfo.FINISHED, True, "success_critic"),
)


def check_frozen_heads(streams: Streams, roles: Mapping[str, Role]) -> None:
    """Refuses a head whose record shows other states or units. Those of a user's own loss are not known."""
    frozen = {name: role for name, role in roles.items() if name not in streams.trained and not role.follows}
    stages = [stage for method in streams for stage in method.stages.values()]
    for fn, readout, state, takes_log_odds, recipe in _NEEDS:
        for name, role in frozen.items():
            readers = [x for x in stages if x.fn is fn and array_name(name, readout) in x.inputs]
            if not readers or role.model._shapes_only:
                continue
            meaning = read_head_info(locate_model(role.path)).get("value")
            if meaning is None:
                continue
            has_known_units = meaning.units == HeadInfo.LOG_ODDS or all(
                x.startswith("jaxrl_lm.") for x in meaning.losses
            )
            has_other_units = has_known_units and (meaning.units == HeadInfo.LOG_ODDS) != takes_log_odds
            if has_other_units or state not in meaning.states:
                wanted = "log-odds of success" if takes_log_odds else "expected rewards"
                trained = ", ".join(HeadInfo.STATES.get(x, x) for x in meaning.states)
                raise UserError(
                    f"{readers[0]} needs {wanted} at {HeadInfo.STATES[state]}, but the value head of {role.path} gives "
                    f"{meaning.units} at {trained}. Train the role {name} with the recipe {recipe}."
                )
