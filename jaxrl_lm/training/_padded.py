"""The batch of one stream, and how hosts that have each padded their own groups put it together."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrl_lm.hosts import gather
from jaxrl_lm.rollouts import Group, as_trajectories, run_length_decode, run_length_encode
from jaxrl_lm.runtime import Trajectory, TrajectoryGroup
from jaxrl_lm.training._binding import Arrays


@dataclasses.dataclass(frozen=True)
class Padded:
    """At most B groups, each in its final order. All but `episodes` is the same on every host."""

    episodes: list[Group]  # In a training step, only those that this host has padded.
    groups: list[TrajectoryGroup]  # As they are packed.
    arrays: Arrays
    rows: list[int]  # The number of each group's row, or 0 if it has none.
    origins: set[Any]  # Of the episodes of kind 0: a role, a temperature and a step, or None.

    @classmethod
    def of(cls, groups: Sequence[Group], arrays: Arrays) -> "Padded":
        rows = [group[0].row.number if group[0].row else 0 for group in groups]
        origins = {x._origin for group in groups for x in group if x._length and not x._is_auxiliary}
        return cls(list(groups), list(map(as_trajectories, groups)), arrays, rows, origins)

    def is_sampled_by(self, role: str, temperature: float, step: int) -> bool:
        """Whether all episodes of kind 0 are plain samples of that role."""
        return self.origins <= {(role, temperature, step)}


def join_hosts(pad_own: Callable[[], Padded], filler: Arrays) -> Padded:
    """The hosts' batches, one after another. All hosts call this together.

    Args:
      pad_own: gives this host's groups, with arrays that have no room for others. If it fails, all hosts do.
      filler: the arrays of the whole batch without any group. They are filled in place.
    """

    episodes: list[Group] = []

    def describe() -> list[Any]:
        own = pad_own()
        episodes.extend(own.trajectories)
        changes = {name: _changes(x, filler[name][: len(x)]) for name, x in own.arrays.items()}
        return [changes, _describe_groups(own.groups), own.rows, list(own.origins)]

    groups: list[TrajectoryGroup] = []
    rows: list[int] = []
    origins: set[Any] = set()
    for changes, described, their_rows, their_origins in gather(describe):
        part = {name: x[len(rows) : len(rows) + len(their_rows)] for name, x in filler.items()}
        for name, x in part.items():
            _apply(x, *changes[name])
        groups += _restore_groups(part, *described)
        rows += their_rows
        origins.update(their_origins)
    return Padded(episodes, groups, filler, rows, origins)


def _changes(array: np.ndarray, filler: np.ndarray) -> tuple[bytes, bytes]:
    """A bit for each entry that differs from the filler's, and those entries. If most do: no bits, and all entries."""
    bits = f"u{array.itemsize}"
    differs = array.view(bits) != filler.view(bits)
    count = np.count_nonzero(differs)
    if 2 * count > array.size:
        return b"", array.tobytes()
    return (np.packbits(differs).tobytes(), array[differs].tobytes()) if count else (b"", b"")


def _apply(filler: np.ndarray, places: bytes, entries: bytes) -> None:
    """The inverse of `_changes`."""
    values = np.frombuffer(entries, filler.dtype)
    if places:
        filler[np.unpackbits(np.frombuffer(places, np.uint8), count=filler.size).view(bool).reshape(filler.shape)] = (
            values
        )
    elif entries:
        filler[...] = values.reshape(filler.shape)


def _describe_groups(groups: Sequence[TrajectoryGroup]) -> list[Any]:
    """What the arrays do not say of the groups. Of an episode of one turn, `action` has all the tokens."""
    episodes = [x for group in groups for x in group.trajectories]
    has_turns = [bool(np.any(x.turns)) for x in episodes]
    longer, nothing = list(itertools.compress(episodes, has_turns)), np.zeros(0, np.int32)
    return [
        [[np.array(group.prompt, np.int32).tobytes(), len(group.trajectories)] for group in groups],
        [len(x.tokens) for x in episodes],
        has_turns,
        np.concatenate([nothing, *(x.tokens for x in longer)], dtype=np.int32).tobytes(),
        run_length_encode(np.concatenate([nothing, *(x.turns for x in longer)], dtype=np.int32)),
        {i: (x.rewrites, x.next_state, x.allowed) for i, x in enumerate(episodes) if _has_more(x)},
    ]


def _has_more(episode: Trajectory) -> bool:
    return bool(episode.rewrites or len(episode.next_state) or episode.allowed)


def _restore_groups(
    arrays: Arrays,
    prompts: Sequence[tuple[bytes, int]],
    lengths: Sequence[int],
    has_turns: Sequence[bool],
    token_bytes: bytes,
    turn_runs: Any,
    more: dict[int, tuple[Any, ...]],
) -> list[TrajectoryGroup]:
    """The inverse of `_describe_groups`, given the groups' arrays. Nothing is copied."""
    tokens, turns = np.frombuffer(token_bytes, np.int32), run_length_decode(turn_runs)
    one_turn = np.zeros(arrays["action"].shape[2], np.int32)
    groups, i, start = [], 0, 0
    for (prompt, size), actions, terminated in zip(
        prompts, arrays["action"], arrays["terminated"].tolist(), strict=True
    ):
        episodes = []
        for g in range(size):
            if has_turns[i]:
                own = tokens[start : start + lengths[i]], turns[start : start + lengths[i]]
                start += lengths[i]
            else:
                own = actions[g, : lengths[i]], one_turn[: lengths[i]]
            episodes.append(Trajectory(*own, terminated[g], *more.get(i, ())))
            i += 1
        groups.append(TrajectoryGroup(tuple(np.frombuffer(prompt, np.int32).tolist()), episodes))
    return groups
