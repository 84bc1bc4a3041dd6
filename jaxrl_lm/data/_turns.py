"""Rewards for single turns: those of logged episodes, and the labels of TRL's stepwise layout."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl_lm.data._messages import show
from jaxrl_lm.data._scores import is_finite
from jaxrl_lm.models import Text, Tokenizer, is_prefill, is_trained
from jaxrl_lm.runtime import Trajectory

STEPS = "steps"
SEPARATOR = "\n"


def is_stepwise(record: Mapping[str, Any]) -> bool:
    """Whether a row with no other responses has steps. Raises ValueError if they do not fit their labels."""
    steps, labels = record.get("completions"), record.get("labels")
    if labels is None or not isinstance(steps, list) or not all(isinstance(x, str) for x in steps):
        return False
    if not isinstance(labels, list) or len(labels) != len(steps) or not all(map(_is_flag, labels)):
        raise ValueError(f"'labels' must have true or false for each of the {len(steps)} step(s), not {show(labels)}")
    return True


def read_turn_rewards(
    layout: str, prompt: Text, responses: Sequence[Text], columns: Mapping[str, Any]
) -> list[tuple[list[float], bool]]:
    """For each response the rewards of its turns and whether it ended, if the row gives them. Raises ValueError."""
    if layout == STEPS:
        return [([float(x) for x in columns["labels"]], True)]
    if not responses or (given := columns.get("turn_rewards")) is None:
        return []
    lists = given if isinstance(given, list) and given and isinstance(given[0], list) else [given]
    if len(lists) != len(responses):
        raise ValueError(f"'turn_rewards' must have a list for each of the {len(responses)} response(s): {show(given)}")
    ended = columns.get("terminated", True)
    flags = ended if isinstance(ended, list) else [ended] * len(responses)
    if len(flags) != len(responses) or not all(map(_is_flag, flags)):
        raise ValueError(f"'terminated' must be true or false, or a list with one for each response, not {show(ended)}")
    earlier = 0 if isinstance(prompt, str) else sum(x["role"] == "assistant" for x in prompt) - is_prefill(prompt)
    found = []
    for response, rewards, flag in zip(responses, lists, flags, strict=True):
        turns = 1 if isinstance(response, str) else sum(map(is_trained, response))
        fits = isinstance(rewards, list) and len(rewards) in (turns, earlier + turns)
        if not fits or not all(map(is_finite, rewards)):
            wanted = f"a finite number for each of the {turns} trained assistant turn(s)"
            raise ValueError(f"'turn_rewards' must have {wanted}, not {show(rewards)}")
        found.append(([float(x) for x in rewards[len(rewards) - turns :]], bool(flag)))
    return found


def encode_steps(
    tokenizer: Tokenizer, prompt: Text, steps: Sequence[str], separator: str = SEPARATOR
) -> tuple[list[int], list[int]]:
    """Like `Tokenizer.encode_response`. Each step is a turn that ends with `separator`, and no EOS follows."""
    ids: list[int] = []
    turns: list[int] = []
    for turn, step in enumerate(steps):
        # Of a text prompt it only matters whether it is empty.
        own, _ = tokenizer.encode_response("..." if prompt or turn else "", tokenizer.escape(step) + separator)
        own = own[:-1] if own[-1:] == [tokenizer.eos_id] and separator == tokenizer.escape(separator) else own
        ids += own
        turns += [turn] * len(own)
    return ids, turns


def turn_ends(episode: Trajectory) -> list[int]:
    """For each turn, the index of its last action among the episode's actions."""
    runs = itertools.groupby(turn for turn in episode.turns if turn >= 0)
    return [end - 1 for end in itertools.accumulate(len(list(run)) for _, run in runs)]


def whole_turns(episode: Trajectory, length: int) -> int:
    """How many turns end within the first `length` tokens."""
    return next((turn for turn in episode.turns[length:] if turn >= 0), max(episode.turns) + 1)


def first_turns(episode: Trajectory, count: int, prompt: Sequence[int], limit: int) -> Trajectory:
    """The episode cut off after `count` turns, with the state before the next if there is one within `limit`."""
    end = max((i + 1 for i, turn in enumerate(episode.turns) if 0 <= turn < count), default=0)
    state: list[int] = []
    if end and count in episode.turns:
        start = list(episode.turns).index(count)
        at, context = [(0, prompt), *(x for x in episode.rewrites if x[0] <= start)][-1]
        state = [*context, *episode.tokens[at:start]] if at or start > end else []
    rewrites = [x for x in episode.rewrites if x[0] < end]
    return Trajectory(episode.tokens[:end], episode.turns[:end], False, rewrites, state if len(state) <= limit else ())


def _is_flag(x: Any) -> bool:
    return is_finite(x) and x in (0, 1)
