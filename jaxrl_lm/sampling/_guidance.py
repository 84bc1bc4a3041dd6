"""Guided decoding: a guide with its critics, what they see of the sequences, and checks of the critics' heads."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxrl_lm.errors import UserError, describe_failure
from jaxrl_lm.models import Q_HEADS, HeadInfo, action_values
from jaxrl_lm.runtime import Model
from jaxrl_lm.sampling._model import CachedModel

if TYPE_CHECKING:
    from jaxrl_lm.sampling._decode import Continuations, Decoding

_peek = jax.jit(CachedModel.peek)


@dataclasses.dataclass(frozen=True)
class Guidance:
    """A guide with its critics. It is a static argument, so equal values of it compile once."""

    guide: Any = None
    critics: tuple[Any, ...] = ()  # Each is a function, or a place in the list of models.
    refusals: tuple[tuple[str, str], ...] = ()  # What a guide may not read of the critics, each with the reason.

    @classmethod
    def of(
        cls, policy: Model, guide: Any, critics: Sequence[Any], has_reward: bool = False
    ) -> tuple["Guidance", list[Model]]:
        """Returns the guidance and the models that it needs, with the policy first."""
        models = list(dict.fromkeys([policy, *(x for x in critics if isinstance(x, Model))]))
        places = tuple(models.index(x) if isinstance(x, Model) else _hashable(x) for x in critics)
        return cls(_hashable(guide), places, _refusals(critics, has_reward)), models


@dataclasses.dataclass(frozen=True, eq=False)
class Prefixes:
    """What a guide or a critic function sees: N continuations of each of B prompts, some of which may be padding."""

    _decoding: "Decoding"
    _state: "Continuations"
    _keys: jax.Array | None = None

    @property
    def tokens(self) -> jax.Array:
        """`[B, N, max_new_tokens]`, with 0 past `lengths`."""
        return self._state.tokens

    @property
    def lengths(self) -> jax.Array:
        """`[B, N]`."""
        return self._state.lengths

    @property
    def finished(self) -> jax.Array:
        """`[B, N]`, true after a stop token and at the length limit."""
        return self._state.finished

    @property
    def prompt_tokens(self) -> jax.Array:
        """`[B, P]`, with 0 past `prompt_lengths`."""
        return self._decoding.prompts

    @property
    def prompt_lengths(self) -> jax.Array:
        """`[B]`, and 0 for padding."""
        return self._decoding.models[0].table.lengths

    def values(self) -> jax.Array:
        """`[B, N, objectives]`, with one objective for each critic or reward."""
        self._check_may_read("values")
        return self._decoding.values(self._state)

    def values_after(self, tokens: jax.Array) -> jax.Array:
        """`[B, N, K, objectives]`, after each of `[B, N, K]` next tokens. No cache is copied."""
        self._check_may_read("values")
        decoding, state, flat = self._decoding, self._state, tokens.reshape(len(tokens), -1)
        places = [x for x in decoding.guidance.critics if isinstance(x, int)]
        known = {
            i: decoding.state_values(i, _peek(decoding.models[i], state.tails[i], tokens, state.lengths))
            for i in places
        }
        after = state.bare().repeat(tokens.shape[-1])
        after = decoding.append(after, flat, jnp.zeros(flat.shape), ~after.finished)
        return decoding.values(after, known).reshape(*tokens.shape, -1)

    def q_values(self) -> jax.Array:
        """`[B, N, vocabulary, critics]`: for each critic, the smallest of its Q heads."""
        self._check_may_read("q_values")
        decoding, columns = self._decoding, []
        for i in decoding.guidance.critics:
            if not isinstance(i, int):
                continue
            weights, hidden = decoding.models[i].weights, self._state.hidden[i]
            heads = weights.params.get("heads", {})
            if each := [action_values(heads[x], hidden, weights.decoder.dtype) for x in Q_HEADS if x in heads]:
                columns.append(jnp.stack(each).min(0)[..., : decoding.models[0].weights.vocabulary])
        if not columns or len(columns) < len(decoding.guidance.critics):
            raise UserError(
                "This guide needs a critic with a Q head, as the recipes ilql and monte_carlo_returns make."
            )
        return jnp.stack(columns, -1)

    def critic_logp(self) -> jax.Array:
        """`[B, N, vocabulary]`: the first critic's log-probabilities of the next token, tempered as the policy's."""
        critics = self._decoding.guidance.critics
        if not critics or not isinstance(critics[0], int):
            raise UserError("This guide reads the logits of a second model. Give that model as the first critic.")
        return self._decoding.unguided_logp(critics[0], self._state)

    def look_ahead(self, steps: int, first: jax.Array | int, *, greedy: bool = False) -> "Prefixes":
        """K unguided continuations of each prefix, as `[B, N * K]` prefixes.

        `first` is K, or `[B, N, K]` tokens to begin with. Up to `steps` more are then drawn, or chosen greedily.
        """
        return self._decoding.look_ahead(self._state, self._keys, steps, first, greedy)

    def _check_may_read(self, name: str) -> None:
        if refusal := dict(self._decoding.guidance.refusals).get(name):
            raise UserError(refusal)


def call_guide(name: str, fn: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a guide or a critic function, and reports its failure as the user's error."""
    try:
        return fn(*arguments)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{name} raised {describe_failure(error)}") from error


class _ByIdentity:
    """Wraps a guide or critic that cannot be hashed, and compares it by identity."""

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


def _refusals(critics: Sequence[Any], has_reward: bool) -> tuple[tuple[str, str], ...]:
    """Why a guide may not read the critics' `values` or `q_values`. Which it will read shows only as it runs."""
    values = [
        why_values_unusable("The guide", x, [HeadInfo.PREFIXES], has_reward) for x in head_meanings(critics, ["value"])
    ]
    untrained = [x for x in head_meanings(critics, Q_HEADS) if HeadInfo.PREFIXES not in x.states]
    q_values = [_untrained("The guide", x, HeadInfo.PREFIXES) for x in untrained]
    return (*(("values", x) for x in values if x), *(("q_values", x) for x in q_values))
