"""Turns values on spans of characters into rewards on tokens."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_lm.models import Tokenizer, common_prefix_length
from jaxrl_lm.runtime import Trajectory

_LONGEST_RUN = 16  # Of tokens that each end inside a character.


def token_bounds(tokenizer: Tokenizer, episode: Trajectory, stop_ids: Sequence[int]) -> tuple[str, np.ndarray]:
    """The text of the turns, one after another, and `[actions, 2]` offsets into it. A control token covers nothing."""
    text, bounds = "", []
    turns = np.asarray(episode.turns)[episode.is_action].tolist()
    for _, pairs in itertools.groupby(zip(turns, episode.actions, strict=True), lambda pair: pair[0]):
        ids, first, decoded = [token for _, token in pairs], 0, [""]
        for t in range(1, len(ids) + 1):
            decoded.append(piece := tokenizer.decode(ids[first:t], stop_ids if t == len(ids) else ()))
            if piece.endswith("\ufffd") and t < len(ids) and t - first < _LONGEST_RUN:
                continue
            for token, (before, after) in zip(ids[first:t], itertools.pairwise(decoded), strict=True):
                start, end = common_prefix_length(before, piece), min(len(after), len(piece))
                end = end if tokenizer.decode([token], ()) else start  # It may stand inside a character.
                bounds.append((len(text) + start, len(text) + end))
            text, first, decoded = text + piece, t, [""]
    return text, np.array(bounds, int).reshape(-1, 2)


def check_spans(spans: Any, length: int) -> list[tuple[int, int, float]]:
    """Raises ValueError with the first that is not `(start, end, value)` within a text of `length`."""
    if not isinstance(spans, list | tuple):
        raise ValueError(spans)
    for span in spans:
        match span:
            case (numbers.Integral() as start, numbers.Integral() as end, numbers.Real() as value) if 0 <= int(
                start
            ) <= int(end) <= length and math.isfinite(value):
                pass
            case _:
                raise ValueError(span)
    return [(int(start), int(end), float(value)) for start, end, value in spans]


def spread(spans: Sequence[tuple[int, int, float]], bounds: np.ndarray) -> np.ndarray:
    """Each token's lowest value among the spans that it overlaps, or 0.

    An empty span stands for the one token before it, and at the end of the text for the last action.
    """
    starts, ends = bounds.T
    rewards, real = np.full(len(bounds), np.inf, np.float32), starts < ends
    for start, end, value in spans:
        if start < end:
            chosen = np.flatnonzero(real & (starts < end) & (start < ends))
        elif end < ends[-1]:
            chosen = np.append(0, np.flatnonzero(real & (starts < end)))[-1:]
        else:
            chosen = np.array([len(bounds) - 1] * int(end == ends[-1]), int)  # Further on, the text was cut off.
        rewards[chosen] = np.minimum(rewards[chosen], value)
    return np.where(np.isinf(rewards), np.float32(0), rewards)
