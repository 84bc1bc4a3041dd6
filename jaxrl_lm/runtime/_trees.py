"""Lays out the episodes of a group as prefix trees, depth first, so that each shared token appears once.

An episode is one path from a root, or one for each time that its context was rewritten. Paths share a node only if
they agree on the set of tokens that it was chosen from, so each node has one distribution.

Measuring a group takes a few array operations for each path. Only the host that needs a tree lays it out.
"""

import dataclasses
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_lm.errors import UserError
from jaxrl_lm.runtime._episodes import Ids, Trajectory, TrajectoryGroup

# In a group with sets, each token carries above this many bits the number of the set that it was chosen from, or 0.
_TOKEN_BITS = 32
TokenSet = tuple[int, ...]


class Path(NamedTuple):
    """A context with what followed it, which includes at least one action."""

    key: bytes  # Those of `ids`. In their order, each path shares most with its neighbours.
    ids: np.ndarray
    is_action: np.ndarray  # For each of the `ids` after the context.
    episode: int  # Its index in the group.
    steps: range  # The indices of the path's actions among the episode's.
    # Only an episode's last path has one. It stays in the path's tree, so one microbatch gives all of its readouts.
    next_state: np.ndarray | None
    size: int  # Of a tree that holds only this path and its next state.


@dataclasses.dataclass(frozen=True)
class Outline:
    """A group's paths in order, and the sizes of its whole tree."""

    paths: list[Path]
    shares: list[int]  # How many tokens each path has in common with the one before it.
    allowed: list[TokenSet]  # The group's sets, in the order of their numbers.
    size: int
    visible: int  # The sum, over the nodes, of how many each attends to.
    actions: int  # Without those that a path shares with the one before it.


class Piece(NamedTuple):
    """Some or all of a group's paths, which are laid out as one tree."""

    group: int
    paths: list[Path]
    allowed: list[TokenSet]
    size: int  # The room that it has in its row, which is at least the number of its nodes.


class Tree(NamedTuple):
    """N nodes in depth-first order. Node i has node j as an ancestor, or is j, exactly when `j <= i < end[j]`.

    Paths that begin with different tokens have different roots.
    """

    tokens: np.ndarray  # [N]
    depths: np.ndarray  # [N]
    end: np.ndarray  # [N] one past the last node of each subtree
    parents: np.ndarray  # [N] and 0 at a root
    sets: np.ndarray  # [N] the index in `allowed` of the set that each token was chosen from, or -1
    actions: np.ndarray  # The nodes that are an action of some path, rising.


def outline(group: TrajectoryGroup) -> Outline:
    paths, allowed = find_paths(group)
    paths.sort(key=operator.attrgetter("key"))
    sequences = [path.ids for path in paths]
    shares = _shares(sequences)
    actions = 0
    for path, shared in zip(paths, shares, strict=True):
        past_context = shared - len(path.ids) + len(path.is_action)
        actions += int(np.count_nonzero(path.is_action[past_context:])) if past_context > 0 else len(path.steps)
    if any(path.next_state is not None for path in paths):
        sequences = _sequences(paths)
        added = list(zip(_shares(sequences), map(len, sequences), strict=True))
    else:
        added = list(zip(shares, map(len, sequences), strict=True))
    size = sum(stop - start for start, stop in added)
    visible = sum((stop - start) * (start + stop + 1) // 2 for start, stop in added)
    return Outline(paths, shares, allowed, size, visible, actions)


def find_paths(group: TrajectoryGroup) -> tuple[list[Path], list[TokenSet]]:
    """The group's paths, and its sets of allowed tokens in the order of their numbers."""
    dtype = np.int64 if any(episode.allowed for episode in group.trajectories) else np.int32
    prompt = np.asarray(group.prompt, dtype)
    numbers: dict[TokenSet, int] = {}
    return [x for g, own in enumerate(group.trajectories) for x in _paths(g, own, prompt, numbers)], list(numbers)


def _paths(index: int, episode: Trajectory, prompt: np.ndarray, numbers: dict[TokenSet, int]) -> Iterator[Path]:
    dtype, is_action = prompt.dtype, episode.is_action
    tokens = np.asarray(episode.tokens, dtype)
    if episode.allowed:
        tokens = _with_sets(tokens, np.flatnonzero(is_action), episode.allowed, numbers)
    done, total = 0, int(np.count_nonzero(is_action))
    for context, start, stop in episode.spans(prompt):
        count = int(np.count_nonzero(is_action[start:stop])) if episode.rewrites else total
        if not count:
            continue
        if stop < len(tokens):  # Nothing reads what followed the last action in this context.
            stop = start + int(np.flatnonzero(is_action[start:stop])[-1]) + 1
        key = np.asarray(context, dtype).tobytes() + tokens[start:stop].tobytes()
        ids, steps = np.frombuffer(key, dtype), range(done, done + count)
        next_state, size, done = None, len(ids), steps.stop
        if done == total and len(episode.next_state):
            next_state, added = _following(ids, episode.next_state)
            size += added
        yield Path(key, ids, is_action[start:stop], index, steps, next_state, size)


def _with_sets(
    tokens: np.ndarray,
    places: np.ndarray,
    allowed: Sequence[tuple[int, Sequence[int] | None]],
    numbers: dict[TokenSet, int],
) -> np.ndarray:
    """The tokens with a set's number on each action. New sets are added to `numbers`."""
    marked = tokens.copy()
    for (start, ids), (stop, _) in itertools.pairwise([*allowed, (len(places), None)]):
        if ids is None or not len(own := places[start:stop]):
            continue
        if outside := set(tokens[own].tolist()).difference(ids):
            raise UserError(f"An episode has the token {min(outside)} as an action, but does not allow it there.")
        marked[own] += numbers.setdefault(tuple(ids), len(numbers) + 1) << _TOKEN_BITS
    return marked


def _following(ids: np.ndarray, next_state: Ids) -> tuple[np.ndarray, int]:
    """A path's next state, with the path's sets on the tokens that they share, and how many nodes it adds."""
    state = np.array(next_state, ids.dtype)
    shared = _shared_length(token_ids(ids), state)
    state[:shared] = ids[:shared]
    return state, len(state) - shared


def token_ids(ids: np.ndarray) -> np.ndarray:
    """Without the numbers of their sets, which are in the bits that int32 drops."""
    return ids.astype(np.int32, copy=False)


def used_sets(piece: Piece) -> list[int]:
    """The indices in `allowed` of the sets that the piece's actions were chosen from, rising."""
    if not piece.allowed:
        return []
    numbers = np.unique(np.concatenate([path.ids for path in piece.paths]) >> _TOKEN_BITS)
    return (numbers[numbers > 0] - 1).tolist()


def _shared_length(a: np.ndarray, b: np.ndarray) -> int:
    size = min(len(a), len(b))
    differs = a[:size] != b[:size]
    first = int(differs.argmax())
    return first if differs[first] else size


def _shares(sequences: Sequence[np.ndarray]) -> list[int]:
    return [0, *map(_shared_length, sequences, sequences[1:])] if sequences else []


def _sequences(paths: Sequence[Path]) -> list[np.ndarray]:
    """The different paths and next states, in order."""
    found = {path.key: path.ids for path in paths}
    found |= {path.next_state.tobytes(): path.next_state for path in paths if path.next_state is not None}
    return [found[key] for key in sorted(found)]


def _walk(piece: Piece) -> Iterator[tuple[np.ndarray, int, np.ndarray]]:
    """Each sequence, how much it shares with the last, and its nodes. Those that it adds come next, depth first."""
    sequences = _sequences(piece.paths)
    nodes, size = np.zeros(0, np.int32), 0
    for ids, shared in zip(sequences, _shares(sequences), strict=True):
        start, size = size, size + len(ids) - shared
        nodes = np.concatenate([nodes[:shared], np.arange(start, size, dtype=np.int32)])
        yield ids, shared, nodes


def _actions(path: Path, nodes: np.ndarray) -> np.ndarray:
    return nodes[-len(path.is_action) :][path.is_action]


def locate(piece: Piece) -> Iterator[tuple[Path, np.ndarray, int]]:
    """Each path, the nodes of its actions, and the last node of its next state or else of its actions."""
    nodes_of = {ids.tobytes(): nodes for ids, _, nodes in _walk(piece)}
    for path in piece.paths:
        actions = _actions(path, nodes_of[path.key])
        yield path, actions, int((actions if path.next_state is None else nodes_of[path.next_state.tobytes()])[-1])


def lay_out(piece: Piece) -> Tree:
    marked, depths, end, parents = np.zeros((4, piece.size), np.int64)
    nodes_of, size = {}, 0
    for ids, shared, nodes in _walk(piece):
        added = slice(size, size + len(ids) - shared)
        marked[added], depths[added], size = ids[shared:], np.arange(shared, len(ids)), added.stop
        end[nodes], parents[nodes[1:]] = size, nodes[:-1]
        nodes_of[ids.tobytes()] = nodes
    is_action = np.zeros(size, bool)
    for path in piece.paths:
        is_action[_actions(path, nodes_of[path.key])] = True
    tokens, sets = token_ids(marked[:size]), (marked[:size] >> _TOKEN_BITS) - 1
    return Tree(tokens, depths[:size], end[:size], parents[:size], sets, np.flatnonzero(is_action))
