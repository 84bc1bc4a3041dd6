"""Tokenises rows and fits them to a length limit."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl_lm.data._dialects import QUESTIONS, TRANSCRIPTS
from jaxrl_lm.data._messages import tokenizer_for
from jaxrl_lm.data._table import Row, Table
from jaxrl_lm.data._turns import SEPARATOR, STEPS, encode_steps, first_turns, turn_ends, whole_turns
from jaxrl_lm.errors import UserError
from jaxrl_lm.hosts import map_shared
from jaxrl_lm.models import (
    Text,
    Tokenizer,
    common_prefix_length,
    is_prefill,
    is_trained,
    to_conversation,
    without_early_turns,
)
from jaxrl_lm.runtime import HistoryEncoder, Trajectory, TrajectoryGroup

# From a row to its group, within the length limit, and whether it had to be shortened.
Tokenize = Callable[[Row], tuple[TrajectoryGroup, bool]]


class UnusableRow(Exception):
    """Raised while a row is tokenised, with the reason, to have it dropped and counted."""


@dataclasses.dataclass(frozen=True)
class Example:
    row: Row
    group: TrajectoryGroup
    truncated: bool  # Whether it lost tokens.
    losses: tuple[str, ...] = ()  # What it lost, in words.
    dropped: str | None = None  # Why, if it is left with no episodes.
    index: int = 0  # Its place among streamed examples.

    def as_plain(self) -> list[Any]:
        """All but the row, to send to other hosts."""
        episodes = [vars(x) for x in self.group.trajectories]
        return [self.group.prompt, episodes, self.truncated, self.losses, self.dropped, self.index]

    @classmethod
    def from_plain(cls, row: Row, plain: Sequence[Any]) -> "Example":
        prompt, episodes, *rest = plain
        return cls(row, TrajectoryGroup(prompt, [Trajectory(**x) for x in episodes]), *rest)


@dataclasses.dataclass
class Encoder:
    """Tokenises a row's prompt and its first `group_size` responses.

    No prompt with a response is longer than `max_length`. A row that is too long first loses the start of its prompt,
    down to half of the limit, and then the ends of its responses. All its responses keep the same prompt. Messages
    lose only whole turns, and the row is dropped if that is not enough.
    """

    table: Table
    tokenizer: Tokenizer
    max_length: int
    group_size: int | None = None
    drop_identical: bool = False
    history: int | None = None
    step_separator: str | None = None
    tokenize: Tokenize | None = None  # In place of the policy's own way.

    def __post_init__(self) -> None:
        table, needed = self.table, 1 if self.group_size is None else self.group_size
        if not needed and table.layout == "plain text" and not self.tokenize:
            raise UserError(f"{table.name} holds plain text, which has no prompts. Rename the key 'text' to 'prompt'.")
        if self.drop_identical:
            table.drop_identical(self.group_size)
        for row in table.specimens:
            if len(row.responses) < needed:
                cause = f"this method needs {needed} response(s) per prompt (group_size), but the row has"
                raise table.error(row, f"{cause} {len(row.responses)}. The data holds {table.layout}")
        # Whoever wrote these layouts formatted nothing for this model, so their text is as literal as a message's.
        self._is_literal = bool({QUESTIONS, TRANSCRIPTS} & set(table.dialects))
        self._encode_response = HistoryEncoder(self.tokenizer, self.history, self.max_length)

    def __call__(self, row: Row, index: int = 0) -> Example:
        try:
            group, lost_start, lost_end = (*self.tokenize(row), False) if self.tokenize else self._fit(row)
        except UserError as error:
            raise self.table.error(row, error) from error
        except UnusableRow as reason:
            return Example(row, TrajectoryGroup([0]), False, dropped=str(reason), index=index)
        if why := self._useless(row, group, lost_start):
            return Example(row, TrajectoryGroup(group.prompt), False, dropped=why, index=index)
        limit = self.max_length
        is_list = self.table.layout == "ranked responses" and 0 < (self.group_size or 0) < len(row.responses)
        lost = "the prompt lost its start" if isinstance(row.prompt, str) else "the prompt lost early turns"
        losses = {
            f"{'it was shortened' if self.tokenize else lost} to fit {limit} tokens": lost_start,
            f"a response lost its end to fit {limit} tokens": lost_end,
            f"only the first group_size={self.group_size} responses are used": is_list,
        }
        return Example(row, group, lost_start or lost_end, tuple(filter(losses.get, losses)), index=index)

    def all(self, rows: Sequence[Row]) -> list[Example]:
        """The examples that are kept. The table learns what was cut or dropped."""
        found = map_shared(lambda row: self(row).as_plain(), rows)
        examples = [Example.from_plain(row, x) for row, x in zip(rows, found, strict=True)]
        for example in examples:
            for reasons, why in changes(self.table, example):
                reasons[why].append(example.row.number)
        return [example for example in examples if not example.dropped]

    def _fit(self, row: Row) -> tuple[TrajectoryGroup, bool, bool]:
        limit = self.max_length
        group, lost_start = self._with_fitted_prompt(row)
        if isinstance(row.twin_prompt, list):  # The two pairs of a row stay or go together.
            self._with_fitted_prompt(dataclasses.replace(row, prompt=row.twin_prompt))
        kept, episodes = group.prompt, group.trajectories
        cut = [x if x.rewrites and self.history else cut_episode(x, limit - len(kept)) for x in episodes]
        cut = [x.within(kept, limit) if x.rewrites else x for x in cut]
        if not row.logged:
            return TrajectoryGroup(kept, cut), lost_start, cut != episodes
        # A part of a turn would pass for a whole one without a reward, so it goes too.
        lost_end = False
        for g, (episode, (rewards, ended)) in enumerate(zip(episodes, row.logged, strict=False)):
            count = min(whole_turns(episode, len(cut[g].tokens)), len(rewards))
            lost_end |= count < len(rewards)
            cut[g] = episode if ended and count == len(rewards) else first_turns(episode, count, kept, limit)
        return TrajectoryGroup(kept, cut), lost_start, lost_end

    def _with_fitted_prompt(self, row: Row) -> tuple[TrajectoryGroup, bool]:
        """The whole responses after a prompt that leaves them room, and whether that prompt was shortened."""
        tokenizer = self.tokenizer if isinstance(row.prompt, str) else tokenizer_for(self.tokenizer, row.columns)
        prompt, responses = _with_context_in_prompt(self._literal(row, row.prompt), self._responses(row))
        whole = self._group(row, tokenizer, prompt, responses)
        longest = max((len(next(x.paths(()))[0] if self.history else x.tokens) for x in whole.trajectories), default=0)
        room = prompt_room(self.max_length, longest)
        if len(whole.prompt) <= room:
            return whole, False
        if isinstance(prompt, str):
            return TrajectoryGroup(cut_prompt(whole.prompt, room, tokenizer.bos_id), whole.trajectories), True
        # The prompt from which a reply is sampled may open a thinking block that these responses go without.
        room += len(tokenizer.encode_prompt(prompt)) - len(whole.prompt)
        kept = without_early_turns(prompt, lambda shorter: len(tokenizer.encode_prompt(shorter)) <= room)
        group = whole if kept == prompt else self._group(row, tokenizer, kept, responses)
        check_last_turn(len(group.prompt), max(map(_first_turn_length, group.trajectories), default=0), self.max_length)
        return group, kept != prompt

    def _group(self, row: Row, tokenizer: Tokenizer, prompt: Text, responses: Sequence[Text]) -> TrajectoryGroup:
        prompt_ids = tokenizer.encode_prompt(prompt)
        if self.table.layout == STEPS and responses:
            steps, separator = row.columns["completions"], self.step_separator or SEPARATOR
            episodes = [Trajectory(*encode_steps(tokenizer, prompt, steps, separator))]
        else:
            encode_response = self._encode_response
            if tokenizer is not self.tokenizer:
                encode_response = HistoryEncoder(tokenizer, self.history, self.max_length)
            episodes = [encode_response(prompt, response) for response in responses]
        logged = zip(episodes, row.logged, strict=False)
        # An episode that is longer than the limit may lack its last turns.
        is_short = any(len(x.tokens) <= self.max_length and len(turn_ends(x)) < len(y) for x, (y, _) in logged)
        if is_short or not all(episode.actions for episode in episodes):
            raise UserError("a response has no tokens, and the tokenizer has no EOS to end it with")
        return _with_shared_prompt(prompt_ids, episodes)

    def _responses(self, row: Row) -> list[Text]:
        responses = [self._literal(row, response) for response in row.responses[: self.group_size]]
        for g, response in enumerate(responses):
            if isinstance(response, str):
                continue
            if not any(map(is_trained, response)):
                raise UnusableRow("a response has no reply that is marked for training")
            if row.logged and not row.logged[g][1] and response[-1]["role"] != "assistant":
                responses[g] = [*response, {"role": "assistant", "content": "..."}]  # Only to find the state before it.
        return responses

    def _literal(self, row: Row, text: Any) -> Any:
        return self.tokenizer.escape(text) if self._is_literal and isinstance(row.prompt, str) else text

    def _useless(self, row: Row, group: TrajectoryGroup, lost_start: bool) -> str | None:
        episodes, within = group.trajectories, f"within max_length={self.max_length}"
        if row.logged and not all(episode.tokens for episode in episodes):
            return f"a response has no whole turn {within}"
        if not all(episode.actions for episode in episodes):
            return f"a response has no token to train on {within}"
        if self.drop_identical and len(episodes) > 1 and all(_seen(x) == _seen(episodes[0]) for x in episodes):
            return f"the responses have the same tokens {within}"
        if lost_start and isinstance(row.twin_prompt, str):  # Of messages, the one with the target always stays.
            twin = self.tokenizer.encode_prompt(self._literal(row, row.twin_prompt))
            if cut_prompt(twin, len(group.prompt), self.tokenizer.bos_id) == group.prompt:
                return f"the target score is not {within}"
        return None


def encode(
    table: Table,
    tokenizer: Tokenizer,
    max_length: int,
    group_size: int | None = None,
    *,
    drop_identical: bool = False,
    **options: Any,
) -> list[Example]:
    """All rows as an `Encoder` with these settings gives them. `table` keeps just their rows."""
    examples = Encoder(table, tokenizer, max_length, group_size, drop_identical, **options).all(table.rows)
    table.rows = [example.row for example in examples]
    sizes = [len(example.group.trajectories) for example in examples]
    if 0 < sizes.count(1) < len(sizes):
        table.notes.append(f"{sizes.count(1)} have a single response, which a loss that compares responses leaves out")
    if not examples:
        raise UserError(f"No usable row is left. {table.summary()}")
    return examples


def _with_context_in_prompt(prompt: Text, responses: list[Text]) -> tuple[Text, list[Text]]:
    """Moves into the prompt the untrained turns with which all responses begin, where they can be dropped whole."""
    lists = [response for response in responses if not isinstance(response, str)]
    if not lists or len(lists) < len(responses) or isinstance(prompt, str):
        return prompt, responses
    columns = zip(*lists, strict=False)
    shared = itertools.takewhile(lambda same: not is_trained(same[0]) and same.count(same[0]) == len(same), columns)
    context = [same[0] for same in shared]
    while is_prefill(context):
        context.pop()
    return to_conversation(prompt, context), [response[len(context) :] for response in lists]


def _with_shared_prompt(prompt: Sequence[int], episodes: Sequence[Trajectory]) -> TrajectoryGroup:
    """If a first reply has a context of its own, the prompt is what all contexts share, and the rest is not trained."""
    contexts = [dict(episode.rewrites).get(0, prompt) for episode in episodes]
    if all(context is prompt for context in contexts) or not (shared := common_prefix_length(*map(list, contexts))):
        return TrajectoryGroup(prompt, episodes)
    moved = []
    for episode, context in zip(episodes, contexts, strict=True):
        own = context[shared:]
        rewrites = [(at + len(own), ids) for at, ids in episode.rewrites if at]
        moved.append(Trajectory([*own, *episode.tokens], [-1] * len(own) + [*episode.turns], rewrites=rewrites or ()))
    return TrajectoryGroup(list(contexts[0][:shared]), moved)


def _seen(episode: Trajectory) -> tuple[Any, ...]:
    return episode.tokens, *episode.rewrites


def changes(table: Table, example: Example) -> list[tuple[dict[str, Any], str]]:
    """Why the example was dropped or truncated, each time with the table's account of such rows."""
    return [(table.dropped, example.dropped)] if example.dropped else [(table.truncated, x) for x in example.losses]


def prompt_room(limit: int, longest_response: int) -> int:
    """How many tokens a prompt may have: all that its responses leave, and at least half of the limit."""
    return max(limit - longest_response, limit // 2)


def check_last_turn(prompt_length: int, longest_reply: int, limit: int) -> None:
    """Drops a row whose prompt has no more turns to lose, and leaves too little room for the replies to it."""
    if prompt_length > prompt_room(limit, longest_reply):
        raise UnusableRow(f"the last turn of the prompt is too long to fit {limit} tokens")


def _first_turn_length(episode: Trajectory) -> int:
    return max(i + 1 for i, turn in enumerate(episode.turns) if turn == 0)


def prompt_to_sample(example: Example, tokenizer: Tokenizer, limit: int) -> Example | None:
    """The example with only a prompt, of at most `limit` tokens. None if it is messages that cannot be made to fit."""
    row = example.row
    if isinstance(row.prompt, str):
        return dataclasses.replace(
            example, group=TrajectoryGroup(cut_prompt(example.group.prompt, limit, tokenizer.bos_id))
        )
    encode_prompt = tokenizer_for(tokenizer, row.columns).encode_prompt
    ids = encode_prompt(without_early_turns(row.prompt, lambda x: len(encode_prompt(x)) <= limit))
    return dataclasses.replace(example, group=TrajectoryGroup(ids)) if len(ids) <= limit else None


def cut_prompt(prompt: Sequence[int], limit: int, bos_id: int | None) -> list[int]:
    """The last `limit` tokens of plain text. A BOS at the start stays there."""
    if len(prompt) > limit > 1 and prompt[0] == bos_id:
        return [prompt[0], *prompt[1 - limit :]]
    return list(prompt[-limit:])


def cut_episode(episode: Trajectory, limit: int) -> Trajectory:
    if len(episode.tokens) <= limit:
        return episode
    rewrites = [x for x in episode.rewrites if x[0] < limit]
    return Trajectory(episode.tokens[:limit], episode.turns[:limit], terminated=False, rewrites=rewrites or ())
