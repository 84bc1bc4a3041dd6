"""Examples that are tokenised as they are drawn, because there are too many to do it before training."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl_lm.data._examples import Encoder, Example, changes
from jaxrl_lm.data._order import digest, fingerprint
from jaxrl_lm.data._store import Lazy
from jaxrl_lm.data._table import Row
from jaxrl_lm.errors import UserError, say
from jaxrl_lm.hosts import map_shared, own_share
from jaxrl_lm.runtime import Trajectory, TrajectoryGroup

_SAMPLE = 256
_SAID = 10  # How many rows are named as they are met, for each reason.
_QUOTED = re.compile(r""" ['"].*['"]""")


class Stream:
    """A row that turns out to be useless stays in `examples`, without episodes, so that no other changes its place.

    If there are only prompts, it would still be sampled from. Another row, chosen at random, then stands in for it.
    """

    def __init__(self, encoder: Encoder, rows: Sequence[Row]) -> None:
        self._encoder, self._table, self._rows = encoder, encoder.table, rows
        self.examples: Sequence[Example] = Lazy(self._example, np.arange(len(rows)))
        self._ready: dict[int, Example] = {}
        self._met = np.zeros(len(rows), bool)
        self._sample = _shared(lambda i: encoder(rows[i], i), range(0, len(rows), max(len(rows) // _SAMPLE, 1)))
        if not (kept := [example for example in self._sample if not example.dropped]):
            why = "".join(f", as {example.dropped}" for example in self._sample[:1])
            raise UserError(f"No usable row is left in a sample of {len(self._sample)}{why}. {self._table.summary()}")
        self.sizing = [*kept, *self._extremes(max(kept, key=lambda x: len(x.group.trajectories)))]

    @property
    def fingerprint(self) -> str:
        """Of every row as it was read, and of the tokens of a sample."""
        return digest([self._table.digest, len(self.examples), fingerprint(self._sample)])

    def take(self, indices: Sequence[int]) -> list[Example]:
        """Some of `examples`, of which each host reads and tokenises its share."""
        ready, self._ready = self._ready, {}
        return _shared(lambda i: ready.get(i) or self._example(i), indices)

    def prepare(self, indices: Sequence[int]) -> None:
        """Makes this host's share of the next `take`. That meets any error again, when all hosts can hear of it."""
        with contextlib.suppress(UserError, OSError):
            for i in {indices[x] for x in own_share(len(indices))} - self._ready.keys():
                self._ready[i] = self._example(i)

    def forecast(self) -> str:
        dropped, truncated = _counts(self._sample).values()
        return (
            f"  streamed: rows are tokenised as they are drawn, and more may be dropped or truncated then. Of a sample "
            f"of {len(self._sample)}, {dropped} would be dropped and {truncated} truncated"
        )

    def account(self, examples: Sequence[Example]) -> dict[str, int]:
        """Tells the table, and the user, of the examples that are drawn for the first time. Gives the counts to log."""
        for example in (x for x in examples if not self._met[x.index]):
            self._met[example.index] = True
            row = self._rows[example.index] if example.dropped else example.row
            for reasons, why in changes(self._table, example):
                reasons[why].append(row.number)
                if (count := len(reasons[why])) <= _SAID:
                    verb, more = "dropped" if example.dropped else "truncated", count == _SAID
                    cause = f"{verb}, as {why}" + ". Further such rows are only counted" * more
                    say(str(self._table.error(row, cause)))
        return _counts(examples)

    def tally(self, steps: Sequence[Mapping[str, Any]]) -> str:
        """The account at the end of a run whose `steps` logged their counts. Those before a resume are among them."""
        dropped, truncated = (sum(step.get(name, 0) for step in steps) for name in _counts([]))
        return (
            f"{self._table.summary()}\n  streamed: this covers the tokens of the {self._met.sum()} rows drawn since "
            f"the last start. In all {len(steps)} steps, {dropped} drawn rows were dropped and {truncated} truncated"
        )

    def _example(self, index: int) -> Example:
        example = self._encode(index)
        if not example.dropped or self._encoder.group_size != 0:
            return example
        other, rng = example, np.random.default_rng(index)
        while other.dropped:
            other = self._encode(int(rng.integers(len(self._rows))))
        return dataclasses.replace(example, row=other.row, group=other.group)

    def _encode(self, index: int) -> Example:
        """Outside the sample, a row that cannot be tokenised is dropped: a run that it stopped could never go on."""
        row = self._rows[index]
        try:
            return self._encoder(row, index)
        except UserError as error:
            why = _QUOTED.sub(" '...'", str(error.__cause__))  # Or each row would be a reason of its own.
            return Example(row, TrajectoryGroup([0]), False, dropped=why, index=index)

    def _extremes(self, like: Example) -> list[Example]:
        """The longest prompt and the longest responses that any row can have."""
        size, limit = len(like.group.trajectories), self._encoder.max_length
        groups = [
            TrajectoryGroup([0] * (limit - length), [Trajectory([g] * length, [0] * length) for g in range(size)])
            for length in ((1, limit - 1) if size else (0,))
        ]
        return [Example(like.row, group, False, index=like.index) for group in groups]


def _shared(make: Callable[[int], Example], indices: Sequence[int]) -> list[Example]:
    found = map_shared(lambda i: (vars((example := make(i)).row), example.as_plain()), indices)
    return [Example.from_plain(Row(**row), rest) for row, rest in found]


def _counts(examples: Sequence[Example]) -> dict[str, int]:
    return {
        "dropped_rows": sum(bool(x.dropped) for x in examples),
        "truncated_rows": sum(bool(x.losses) for x in examples),
    }
