"""Which rows are held out, and in which order the others are drawn."""

import hashlib
import json
from collections.abc import Sequence

import grain
import numpy as np

from jaxrl_lm.data._examples import Example
from jaxrl_lm.data._table import Row
from jaxrl_lm.errors import UserError
from jaxrl_lm.runtime import Trajectory


class Order:
    """Batches of row indices, epoch after epoch. An epoch has every row once, so its last batch may be short."""

    def __init__(self, size: int, batch_size: int, seed: int | None) -> None:
        indices = grain.MapDataset.range(size)
        self._indices = (indices if seed is None else indices.shuffle(seed)).repeat()
        self._size, self._batch_size = size, batch_size
        self.batches_per_epoch = -(-size // batch_size)

    def batch(self, position: int) -> list[int]:
        """The batch that comes after `position` rows have been drawn."""
        return [self._indices[i] for i in range(position, position + self.count(position))]

    def count(self, position: int) -> int:
        """How many rows that batch has."""
        return min(self._batch_size, self._size - position % self._size)


def hold_out(rows: Sequence[Row], amount: float) -> np.ndarray:
    """True for at least `amount` rows, or that share of them if it is below 1.

    Rows with the same prompt stay together. The choice depends on the prompts alone, so runs that differ in their seed
    are evaluated on the same rows.
    """
    wanted = min(max(round(amount * len(rows) if amount < 1 else amount), 1), len(rows))
    topics = ((x.prompt if x.given_prompt is None else x.given_prompt) or x.responses or x.columns for x in rows)
    digests = np.fromiter((int(digest(x)[:16], 16) for x in topics), np.uint64, len(rows))
    held = digests <= np.partition(digests, int(wanted) - 1)[int(wanted) - 1]
    if held.all():
        raise UserError(f"eval.holdout={amount} leaves none of the {len(rows)} rows to train on. Lower it.")
    return held


def fingerprint(examples: Sequence[Example]) -> str:
    """Changes whenever a row, the order of rows or their tokenisation does."""
    return digest(
        [digest([x.row.own_columns, x.group.prompt, list(map(_ids, x.group.trajectories))]) for x in examples]
    )


def _ids(episode: Trajectory) -> list[object]:
    return [episode.tokens, episode.turns, *filter(None, (episode.rewrites, episode.next_state))]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
