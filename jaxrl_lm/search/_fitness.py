"""Checks that a critic's heads were trained for what a search asks of them."""

from collections.abc import Sequence
from typing import Any

from jaxrl_lm.errors import UserError
from jaxrl_lm.models import HeadInfo
from jaxrl_lm.sampling import describe_head, head_meanings, why_values_unusable
from jaxrl_lm.search._beams import Beam, BestOfN, ValueBeam


def check_for_search(search: Any, critics: Sequence[Any], has_reward: bool) -> None:
    """Refuses a value head by which the search cannot rank."""
    if search is None or isinstance(search, Beam) or (isinstance(search, BestOfN) and has_reward):
        return
    name = type(search).__name__
    states = (
        []
        if isinstance(search, BestOfN)
        else [HeadInfo.STEPS if getattr(search, "separator", None) else HeadInfo.PREFIXES]
    )
    for meaning in head_meanings(critics, ["value"]):
        if objection := why_values_unusable(name, meaning, states, has_reward):
            raise UserError(objection)
        if isinstance(search, ValueBeam) and search.aggregate == "product" and meaning.units == HeadInfo.LOG_ODDS:
            raise UserError(
                f"{describe_head(meaning)} gives log-odds, whose product means nothing. Use aggregate=min or last."
            )
