"""Episodes as token ids, on the host."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

Ids: TypeAlias = Sequence[int] | np.ndarray  # An array may be a view of another, so nothing writes into one.


@dataclasses.dataclass(frozen=True, eq=False)
class Trajectory:
    """What followed a prompt. The policy saw the prompt and all earlier tokens, unless its context was rewritten.

    Two are equal if they hold the same numbers, whether in lists or in arrays. Arrays of int32 are packed fastest.
    """

    tokens: Ids = ()
    turns: Ids = ()  # For each token, the turn in which the policy chose it, or -1 for context.
    terminated: bool = True  # False if it was cut off.
    # Pairs `(i, context)`, by rising i: from `tokens[i]` on, `context` stands for the prompt and all tokens before i.
    rewrites: Sequence[tuple[int, Ids]] = ()
    # If it was cut off between two turns: all that the policy would have seen next. The bootstrap value is read there.
    next_state: Ids = ()
    # Pairs `(t, ids)`, by rising t: from action t on, the policy chose among `ids`, or among all if that is None.
    allowed: Sequence[tuple[int, Sequence[int] | None]] = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trajectory) and self._values() == other._values()

    def __hash__(self) -> int:
        return hash(self._values())

    def _values(self) -> tuple[Any, ...]:
        rewrites = tuple((i, _as_tuple(context)) for i, context in self.rewrites)
        allowed = tuple((t, None if ids is None else tuple(ids)) for t, ids in self.allowed)
        return *map(_as_tuple, (self.tokens, self.turns, self.next_state)), self.terminated, rewrites, allowed

    @property
    def is_action(self) -> np.ndarray:
        """For each token, whether the policy chose it."""
        return np.asarray(self.turns, np.int32) >= 0

    @property
    def actions(self) -> list[int]:
        return np.asarray(self.tokens, np.int32)[self.is_action].tolist()

    def spans(self, prompt: Ids) -> Iterator[tuple[Ids, int, int]]:
        """Each context, with the start and the stop of the tokens that followed it."""
        start, context = 0, prompt
        for stop, following in self.rewrites:
            yield context, start, stop
            start, context = stop, following
        yield context, start, len(self.tokens)

    def paths(self, prompt: Ids) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
        """Each context with what followed it, and the places of the actions in that. One without any is left out."""
        is_action = self.is_action
        for context, start, stop in self.spans(prompt):
            if places := _as_tuple(len(context) + np.flatnonzero(is_action[start:stop])):
                path = _as_tuple(context) + _as_tuple(self.tokens[start:stop])
                yield path if stop == len(self.tokens) else path[: places[-1] + 1], places

    def within(self, prompt: Ids, limit: int) -> "Trajectory":
        """The episode, cut off where one of its paths would first grow longer than `limit`."""
        is_action = self.is_action
        for context, start, stop in self.spans(prompt):
            cut = start + max(limit - len(context), 0)
            if cut < stop and (stop == len(self.tokens) or is_action[cut:stop].any()):
                places = np.flatnonzero(is_action[:cut])
                kept, num_actions = int(places.max(initial=-1)) + 1, len(places)
                rewrites = [x for x in self.rewrites if x[0] < kept]
                allowed = tuple(x for x in self.allowed if x[0] < num_actions)
                return Trajectory(self.tokens[:kept], self.turns[:kept], False, rewrites, allowed=allowed)
        return self if len(self.next_state) <= limit else dataclasses.replace(self, next_state=())


@dataclasses.dataclass(frozen=True)
class TrajectoryGroup:
    """A prompt of at least one token, and its episodes. Episodes without actions are filler."""

    prompt: Sequence[int]
    trajectories: Sequence[Trajectory] = ()


def trajectory_arrays(groups: Sequence[TrajectoryGroup], shape: tuple[int, int, int]) -> dict[str, np.ndarray]:
    """The arrays `mask`, `turn` and `terminated`, padded with filler to the `[B, G, T]` of `shape`."""
    mask, turn, terminated = np.zeros(shape, bool), np.zeros(shape, np.int32), np.ones(shape[:2], bool)
    for b, group in enumerate(groups):
        for g, episode in enumerate(group.trajectories):
            turns = np.asarray(episode.turns, np.int32)[episode.is_action]
            mask[b, g, : len(turns)], turn[b, g, : len(turns)], terminated[b, g] = True, turns, episode.terminated
    return {"mask": mask, "turn": turn, "terminated": terminated}


def _as_tuple(ids: Ids) -> tuple[int, ...]:
    return tuple(ids.tolist() if isinstance(ids, np.ndarray) else ids)


def concatenate_ids(first: Ids, second: Ids) -> np.ndarray:
    return np.concatenate([np.asarray(first, np.int32), np.asarray(second, np.int32)])
