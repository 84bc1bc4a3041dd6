"""Episodes in which the policy sees only the latest turns.

A turn is an observation and the reply to it. The prompt's leading system messages always stay, and the rest of the
prompt is the first observation. Once a turn has dropped out, the context is the prompt of a conversation that begins
at the oldest observation that is left, and then the episode's own ids from there on.
"""

import dataclasses
import functools
import itertools
import json
from collections.abc import Sequence

from jaxrl_lm.models import SYSTEM_ROLES, Messages, Text, Tokenizer, is_trained
from jaxrl_lm.runtime._episodes import Trajectory


def restarted_prompt(prompt: Text, observation: Text) -> Text:
    """The prompt of a conversation that begins at a later observation."""
    if isinstance(prompt, str) or isinstance(observation, str):
        return observation
    return [*itertools.takewhile(lambda x: x["role"] in SYSTEM_ROLES, prompt), *observation]


def limit_history(episode: Trajectory, openings: Sequence[Sequence[int]], history: int | None) -> Trajectory:
    """A whole episode, with each turn scored in the context of the latest `history` turns.

    `openings` has the ids of the prompt, and then those of `restart` for each later observation.
    """
    if history is None:
        return episode
    starts = [i for i, (a, b) in enumerate(itertools.pairwise([-1, *episode.turns])) if 0 <= b != a]
    windows = zip(openings[1:], starts[1:], starts[history:], strict=False)
    rewrites = [(start, [*opening, *episode.tokens[oldest:start]]) for opening, oldest, start in windows]
    return dataclasses.replace(episode, rewrites=rewrites) if rewrites else episode


def encode_trajectory(tokenizer: Tokenizer, prompt: Text, response: Text, limit: int | None = None) -> Trajectory:
    """Each turn sees all earlier ones, as the chat template shows them. The turn that passes `limit` is the last."""
    tokens, turns, rewrites = tokenizer.encode_episode(prompt, response, limit)
    return Trajectory(tokens, turns, rewrites=rewrites or ())


class HistoryEncoder:
    """Encodes logged episodes a turn at a time, so the cost grows with their length and not with its square.

    Without a `history`, the turns that follow the first `limit` tokens are left out.
    """

    def __init__(self, tokenizer: Tokenizer, history: int | None, limit: int | None = None) -> None:
        self._tokenizer, self._history, self._limit = tokenizer, history, limit
        self._remembered = functools.lru_cache(4096)(self._encode_turn)

    def __call__(self, prompt: Text, response: Text) -> Trajectory:
        if self._history is None or isinstance(prompt, str) or isinstance(response, str):
            return encode_trajectory(self._tokenizer, prompt, response, self._limit)
        replies = [i for i, message in enumerate(response) if is_trained(message)]
        if len(replies) <= self._history:
            return encode_trajectory(self._tokenizer, prompt, response)
        tokens: list[int] = []
        turns: list[int] = []
        openings: list[list[int]] = []
        before: Text = []
        for turn, (last, i) in enumerate(itertools.pairwise([-1, *replies])):
            observation = response[last + 1 : i]
            opening = restarted_prompt(prompt, observation) if turn else prompt
            # A reply that no later turn sees needs no context after it.
            follows = turn > 0 and self._history > 1
            given, added = (
                (before, response[last : i + 1]) if follows else (opening, response[i if turn else 0 : i + 1])
            )
            encoded = self._remembered(json.dumps([opening, given, added]))
            if encoded is None:
                return _with_own_contexts(self._tokenizer, prompt, response, self._history)
            ids, context, actions = encoded
            tokens += context + actions
            turns += [-1] * len(context) + [turn] * len(actions)
            openings.append(ids)
            before = opening if turn else [*prompt, *observation]
        return limit_history(Trajectory(tokens, turns), openings, self._history)

    def _encode_turn(self, key: str) -> tuple[list[int], list[int], list[int]] | None:
        """The ids of the opening and, of the last reply in `added`, those of its observation and its own.

        None if the chat template changes earlier text.
        """
        opening, given, added = json.loads(key)
        ids, turns, rewrites = self._tokenizer.encode_episode(given, added)
        if rewrites:
            return None
        first = turns.index(turns[-1])
        seen = max((i + 1 for i in range(first) if turns[i] >= 0), default=0)
        return self._tokenizer.encode_prompt(opening), ids[seen:first], ids[first:]


def _with_own_contexts(tokenizer: Tokenizer, prompt: Messages, response: Messages, history: int) -> Trajectory:
    """Each reply after the prompt that the chat template makes of the latest `history` turns."""
    replies = [i for i, message in enumerate(response) if is_trained(message)]
    tokens, turns, rewrites = tokenizer.encode_episode(prompt, response[: replies[0] + 1])
    for turn, i in enumerate(replies[1:], 1):
        opening: Text = prompt
        start = 0
        if (oldest := turn - history + 1) > 0:
            start = replies[oldest]
            opening = restarted_prompt(prompt, response[replies[oldest - 1] + 1 : start])
        earlier = [x | {"weight": 0} if is_trained(x) else x for x in response[start:i]]
        latest = encode_trajectory(tokenizer, opening, [*earlier, response[i]])
        [(path, places)] = latest.paths(tokenizer.encode_prompt(opening))
        rewrites.append((len(tokens), list(path[: places[0]])))
        tokens += latest.actions
        turns += [turn] * len(places)
    return Trajectory(tokens, turns, rewrites=rewrites)
