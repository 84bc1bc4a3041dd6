"""Finds, for each row, a response that was written for another prompt."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

from jaxrl_lm.data._examples import Example, cut_episode
from jaxrl_lm.data._store import Lazy
from jaxrl_lm.errors import UserError
from jaxrl_lm.runtime import Trajectory

_TRIES = 1000
_STREAMED_TRIES = 16  # For a text that differs. Each try tokenises a row.


def other_responses(
    train: Sequence[Example], held_out: Sequence[Example], max_length: int
) -> Callable[[Example], Trajectory]:
    """Gives an example of either split a response from the nearest row before it that has another prompt.

    If possible, its text is none that the prompt has itself: in any row or, in a stream, in this one. The choice does
    not depend on the batches. A row whose last 1,000 predecessors all have its prompt gets filler.
    """
    is_streamed = isinstance(train, Lazy)
    known = mismatched(held_out, max_length) | ({} if is_streamed else mismatched(train, max_length))

    def find(example: Example) -> Trajectory:
        if id(example.row) in known:
            return known[id(example.row)]
        own = {tuple(x.tokens) for x in example.group.trajectories}
        return _other(train, example.index, example, own, _STREAMED_TRIES, max_length) if own else Trajectory()

    if is_streamed:
        _check(any(find(train[i]).tokens for i in range(0, len(train), len(train) // 8 + 1)))
    return find


def mismatched(examples: Sequence[Example], max_length: int) -> dict[int, Trajectory]:
    """By the `id` of each row."""
    own: dict[tuple[int, ...], set[tuple[int, ...]]] = {}
    for example in examples:
        own.setdefault(tuple(example.group.prompt), set()).update(tuple(x.tokens) for x in example.group.trajectories)
    found = {
        id(x.row): _other(examples, i, x, own[tuple(x.group.prompt)], _TRIES, max_length)
        for i, x in enumerate(examples)
    }
    _check(not examples or any(episode.tokens for episode in found.values()))
    return found


def _check(found: bool) -> None:
    if not found:
        raise UserError("auxiliary=mismatched needs rows with different prompts, in held-out data too.")


def _other(
    examples: Sequence[Example], i: int, example: Example, own: Collection[tuple[int, ...]], tries: int, max_length: int
) -> Trajectory:
    def candidates() -> Iterator[Trajectory]:
        for back in range(1, min(len(examples), _TRIES + 1)):
            if (group := examples[i - back].group).trajectories and group.prompt != example.group.prompt:
                yield group.trajectories[
                    i % len(group.trajectories)
                ]  # Taking turns, for chosen and rejected responses alike.

    other = next((x for x in itertools.islice(candidates(), tries) if tuple(x.tokens) not in own), None)
    other = other or next(candidates(), Trajectory())
    return cut_episode(Trajectory(other.tokens, other.turns, other.terminated), max_length - len(example.group.prompt))
