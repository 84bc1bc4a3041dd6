"""A guide with its critics, and checks that their heads were trained for what is asked of them."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from jaxrl_lm.models import Q_HEADS, HeadInfo
from jaxrl_lm.runtime import Model


@dataclasses.dataclass(frozen=True)
class Guidance:
    """What steers decoding. Programs are compiled once for equal values of it."""

    guide: Any = None
    critics: tuple[Any, ...] = ()  # Each is a function, or a place in the list of models.
    objections: tuple[tuple[str, str], ...] = ()  # What a guide may not read of the critics, each with the reason.

    @classmethod
    def of(
        cls, policy: Model, guide: Any, critics: Sequence[Any], has_reward: bool = False
    ) -> tuple["Guidance", list[Model]]:
        """The guidance, and the models that it needs, with the policy first."""
        models = list(dict.fromkeys([policy, *(x for x in critics if isinstance(x, Model))]))
        places = tuple(models.index(x) if isinstance(x, Model) else _hashable(x) for x in critics)
        return cls(_hashable(guide), places, _objections_to_guides(critics, has_reward)), models


class _ByIdentity:
    """Stands for a guide or critic that cannot be hashed, and equals only the stand-ins of the same object."""

    def __init__(self, fn: Any) -> None:
        self._fn = fn
        if hasattr(fn, "init"):
            self.init = fn.init

    def __call__(self, *arguments: Any) -> Any:
        return self._fn(*arguments)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other._fn is self._fn

    def __hash__(self) -> int:
        return id(self._fn)


def _hashable(fn: Any) -> Hashable:
    try:
        hash(fn)
    except TypeError:
        return _ByIdentity(fn)
    return fn


def head_meanings(critics: Sequence[Any], heads: Sequence[str]) -> list[HeadInfo]:
    """How these heads were trained, for the critics that say so."""
    models = [x for x in critics if isinstance(x, Model)]
    return [x.head_info[head] for x in models for head in heads if head in x.head_info]


def why_values_unusable(user: str, meaning: HeadInfo, unfinished: Sequence[str], has_reward: bool) -> str | None:
    """Why `user` cannot read a value head at the `unfinished` states and at the end, or None if it can.

    A reward rates the finished responses, if there is one. The head must then be in its units.
    """
    for state in unfinished:
        if state not in meaning.states:
            hint = " A reward model can be given as the reward instead." if HeadInfo.FINISHED in meaning.states else ""
            return _untrained(user, meaning, state) + hint
    if not has_reward and HeadInfo.FINISHED not in meaning.states:
        return _untrained(user, meaning, HeadInfo.FINISHED) + " A reward can rate those, except in MCTS."
    if has_reward and meaning.units != HeadInfo.REWARDS:
        return (
            f"{describe_head(meaning)} gives {meaning.units}, which cannot be compared with the reward that rates "
            "finished responses. Use a critic of the recipe vas."
        )
    return None


def _untrained(user: str, meaning: HeadInfo, state: str) -> str:
    trained = ", ".join(HeadInfo.STATES.get(x, x) for x in meaning.states)
    return (
        f"{user} needs values of {HeadInfo.STATES[state]}. {describe_head(meaning)} was trained only at {trained}. "
        "The recipe vas trains a value head at every state, and ilql a Q head."
    )


def describe_head(meaning: HeadInfo) -> str:
    return f"The critic's head, from {' and '.join(meaning.losses)},"


def _objections_to_guides(critics: Sequence[Any], has_reward: bool) -> tuple[tuple[str, str], ...]:
    """Why a guide may not read the critics' `values` or `q_values`. Which it will read shows only as it runs."""
    values = [
        why_values_unusable("The guide", x, [HeadInfo.PREFIXES], has_reward) for x in head_meanings(critics, ["value"])
    ]
    untrained = [x for x in head_meanings(critics, Q_HEADS) if HeadInfo.PREFIXES not in x.states]
    q_values = [_untrained("The guide", x, HeadInfo.PREFIXES) for x in untrained]
    return (*(("values", x) for x in values if x), *(("q_values", x) for x in q_values))
