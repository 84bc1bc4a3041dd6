"""Replay: the built-in program that adds a row's earlier episodes to its group, and the buffer that holds them."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl_lm.mdp import REPLAYED
from jaxrl_lm.rollouts._episode import Episode, Group
from jaxrl_lm.rollouts._lm import LM
from jaxrl_lm.rollouts._padding import best_first
from jaxrl_lm.rollouts._plain import from_bytes, to_bytes
from jaxrl_lm.rollouts._row import RoleTokenizer, Row
from jaxrl_lm.rollouts._selection import Rule, own_episodes

REPLAY_BUFFER = "selection.replay"  # Its key in `state`.

Visit = tuple[int, int, int, int]  # A serial number, the number of a row, and how many episodes and tokens it gave.


class ReplayBuffer:
    """A view of a dictionary from each visit of a row, the oldest first, to its episodes as bytes.

    As bytes a token takes about 8 of them, and a step sends the other hosts only the visits that it adds.
    """

    def __init__(self, entries: dict[Visit, bytes], codecs: Mapping[str, RoleTokenizer]) -> None:
        self._entries, self._codecs = entries, codecs
        self._by_row: dict[int, list[Visit]] = collections.defaultdict(list)
        for visit in entries:
            self._by_row[visit[1]].append(visit)

    @property
    def tokens(self) -> int:
        return sum(visit[3] for visit in self._entries)

    def episodes(self, number: int) -> list[Episode]:
        """Those of a row, the newest first. They have no `row`, whose columns may be large."""
        return [x for visit in reversed(self._by_row[number]) for x in from_bytes(self._entries[visit], self._codecs)]

    def add(self, by_row: Mapping[int, Sequence[Episode]], capacity: int | None = None) -> None:
        """Stores a visit of each row, and drops those that hold none of its latest `capacity` episodes."""
        first = 1 + max((visit[0] for visit in self._entries), default=0)
        for serial, (number, episodes) in enumerate(by_row.items(), first):
            visits = self._by_row[number]
            if episodes:
                visits.append((serial, number, len(episodes), sum(map(_stored_tokens, episodes))))
                self._entries[visits[-1]] = to_bytes([x.replace(row=None) for x in episodes])
            while capacity and sum(visit[2] for visit in visits[1:]) >= capacity:
                del self._entries[visits.pop(0)]

    def shrink(self, max_tokens: int) -> None:
        """Drops the oldest visits until at most `max_tokens` are left."""
        excess = self.tokens - max_tokens
        for visit in list(self._entries):
            if excess <= 0:
                break
            excess -= visit[3]
            self._by_row[visit[1]].remove(visit)
            del self._entries[visit]


def _stored_tokens(episode: Episode) -> int:
    """With its prompt, and any other contexts."""
    contexts = [episode._prompt_ids, *(context for _, context in episode._trajectory.rewrites)]
    return len(episode._tokens) + sum(map(len, contexts))


async def with_replay(
    rows: list[Row],
    lm: LM,
    rng: np.random.Generator,
    state: dict[Any, Any],
    *,
    program: Any,
    rule: Rule,
    size: int,
    capacity: int = 32,
    max_tokens: int | None = None,
) -> list[Group]:
    """Puts stored episodes of each group's row after its first `size`, and stores the group's own.

    Args:
      program: makes the groups.
      rule: chooses among a row's latest `capacity` episodes.
      size: how many episodes a group has before those.
      capacity: how many a row keeps.
      max_tokens: bounds the whole buffer.
    """
    groups = [best_first(group, size) for group in await lm.run(program, rows)]
    buffer = ReplayBuffer(state.setdefault(REPLAY_BUFFER, {}), lm._session.models.codecs)
    numbers = [group[0].row.number if group[0].row else 0 for group in groups]
    stored = [buffer.episodes(number)[:capacity] for number in numbers]
    results, new = [], {}
    for group, number, episodes, order in zip(groups, numbers, stored, rule(stored, rng), strict=False):
        replayed = [episodes[i] if i < len(episodes) else group[0][:0] for i in order]
        lm.count("replayed", sum(i < len(episodes) for i in order))
        results.append(group.replace([*group, *(x.replace(kind=REPLAYED, row=group[0].row) for x in replayed)]))
        # A group comes best first, and must not seem to have been sampled in that order.
        own = own_episodes(group)
        new[number] = [own[g] for g in rng.permutation(len(own))][:capacity]
    buffer.add(new, capacity)
    if max_tokens is not None:
        buffer.shrink(max_tokens)
    lm.count("replay_tokens", buffer.tokens)
    return results
