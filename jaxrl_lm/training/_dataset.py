"""The rows of a run: read, encoded, split, and summed up for planning."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxrl_lm.config import column_names, sources
from jaxrl_lm.data import (
    TEMPLATE_FIELDS,
    Example,
    Order,
    RowEncoder,
    StreamedExamples,
    Table,
    Tokenize,
    add_targets,
    encode,
    fingerprint,
    hold_out,
    how_to_set_aside,
    read_table,
    resolve_chat,
    select,
)
from jaxrl_lm.errors import UserError
from jaxrl_lm.models import Tokenizer
from jaxrl_lm.runtime import TrajectoryGroup
from jaxrl_lm.training._columns import numeric_columns, taken_columns
from jaxrl_lm.training._environments import generated_rows
from jaxrl_lm.training._method import Streams


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    tables: Sequence[Table]  # Of `data.path` and, if it is set, of `eval.path`.
    train: Sequence[Example]  # If they are streamed, each is tokenised when it is asked for.
    held_out: Sequence[Example]
    order: Order
    numeric: Mapping[str, tuple[int, ...]]  # The columns that a method could take, with their shapes per row.
    columns: Mapping[str, tuple[int, ...]]  # Those that this one takes.
    first_held_out_id: int  # What is added to the number of a held-out row to give its `prompt_id`.
    summary: str
    stream: StreamedExamples | None

    @property
    def examples(self) -> list[Example]:
        """All of them or, of a stream, a sample and the longest that there can be. They decide the shapes of a run."""
        return [*(self.stream.shape_examples if self.stream else self.train), *self.held_out]

    @property
    def longest_prompt(self) -> int:
        return max(len(example.group.prompt) for example in self.examples)

    @property
    def most_actions(self) -> int:
        return max((len(episode.actions) for x in self.examples for episode in x.group.trajectories), default=0)

    @property
    def prompt_ids(self) -> int:
        """One more than the largest `prompt_id`."""
        held_out = (self.first_held_out_id + x.row.number for x in self.held_out)
        return max([self.train[-1].row.number, *held_out])

    @property
    def fingerprints(self) -> dict[str, str]:
        train = self.stream.fingerprint if self.stream else fingerprint(self.train)
        return {"data.path": train, "eval.path": fingerprint(self.held_out)}

    def draw(self, position: int) -> tuple[list[Example], int]:
        """The batch that comes after `position` rows have been drawn, and the position after it."""
        examples = self._take(self.order.batch(position))
        return examples, position + len(examples)

    def prepare(self, position: int) -> None:
        """Does ahead of time what work `draw(position)` has."""
        if self.stream:
            self.stream.prefetch(self.order.batch(position))

    def account(self, examples: Sequence[Example]) -> dict[str, int]:
        """Reports what the examples of a step lost, unless the summary has, and gives the counts to log."""
        return self.stream.report_drawn(examples) if self.stream else {}

    def typical(self, size: int) -> list[Sequence[Example]]:
        """About 16 batches of `size` rows, from all over the data."""
        stride = size * max(len(self.train) // (16 * size), 1)
        indices = range(len(self.train))
        return [self._take(indices[i : i + size]) for i in indices[::stride]]

    def _take(self, indices: Sequence[int]) -> list[Example]:
        return self.stream.take(indices) if self.stream else [self.train[i] for i in indices]


def read_tables(config: ConfigDict) -> list[Table]:
    """Only the rows of `data.path` can be streamed, as an evaluation holds all of its own at once."""
    stream = config.data.stream
    if config.source == "data" and config.history:
        if stream:
            raise UserError("With history, max_length does not bound an episode, so data.stream cannot be true.")
        stream = False
    key, rows = (
        ("env.problems", generated_rows(config)) if config.data.path is None else ("data.path", config.data.path)
    )
    paths = {key: (rows, stream), "eval.path": (config.eval.path, False)}
    options: dict[str, Any] = {"columns": column_names(config), "needs_prompt": not _has_environment(config)}
    options |= {"chat": config.data.chat, "sampling": config.source != "data" and not _has_environment(config)}
    return [read_table(path, name, stream=x, **options) for name, (path, x) in paths.items() if path is not None]


def settle_data_chat(config: ConfigDict, tables: Sequence[Table], tokenizer: Tokenizer) -> None:
    """Fills in `config.data.chat`, and applies it to the tables. An environment gets its problems as they are."""
    if config.data.chat is None:
        config.data.chat = not _has_environment(config) and resolve_chat(None, tables, tokenizer.has_template)


def build_dataset(
    config: ConfigDict,
    tables: Sequence[Table],
    tokenizer: Tokenizer,
    streams: Streams,
    tokenize: Tokenize | None = None,
) -> Dataset:
    """Also fills in `config.group_size`. `tokenize` takes the place of the policy's way from a row to its tokens."""
    online, method = config.source != "data", streams.default
    if config.group_size is None:
        config.group_size, wanted = max(len(row.responses) for table in tables for row in table.representatives), None
    else:
        wanted = 0 if online else config.group_size
    responses, compared = 0 if online else config.group_size, not online and "reward" not in method.names_for_training
    if config.data.keep_pair_order:
        for table in tables:
            if table.layout == "preference pairs":
                table.change_rows(lambda row: dataclasses.replace(row, tied_ranks=None))
    if not sources(config.reward):
        for table in tables:
            _refuse_left_out(table)
    if template := config.data.target_template:
        if online or config.group_size != 2:
            raise UserError("data.target_template makes pairs of the data, so it needs source=data and group_size=2.")
        for table in tables:
            add_targets(table, template)
    options = {
        "tokenizer": tokenizer,
        "max_length": config.max_length - config.max_new_tokens if online else config.max_length,
        "group_size": wanted,
        "drop_identical": compared and config.data.drop_ties,
        "history": config.history,
        "step_separator": config.step_separator,
        # An environment makes the first observation, so a row's own prompt never reaches the model.
        "tokenize": (lambda _: (TrajectoryGroup([0]), False)) if _has_environment(config) else tokenize,
    }
    train, held_out, stream = _split(tables[0], config.eval.holdout, options)
    held_out = encode(tables[1], **options) if len(tables) > 1 else held_out
    numeric = numeric_columns(tables[0], responses)
    taken = [name.removeprefix("data_") for name in sorted(streams.names) if name.startswith("data_")]
    columns = taken_columns(tables, taken, responses)
    for table in tables:
        if compared and "data_label" not in method.names_for_training:
            _refuse_undesirable(table)

    order = Order(len(train), config.batch_size, config.seed if config.data.shuffle else None)
    lines = [tables[0].summary(), *([stream.sample_summary()] if stream else []), *(x.summary() for x in tables[1:])]
    summary = "\n".join(lines) + (f"\n  {len(held_out)} held out for evaluation" if config.eval.holdout else "")
    first_id = train[-1].row.number if config.eval.path is not None else 0
    return Dataset(tables, train, held_out, order, numeric, columns, first_id, summary, stream)


def _split(
    table: Table, holdout: float | None, options: Mapping[str, Any]
) -> tuple[Sequence[Example], Sequence[Example], StreamedExamples | None]:
    """The examples to train on, those that are held out, and the stream if the first are one."""
    encoder = RowEncoder(table, **options) if table.digest else None
    examples = [] if encoder else encode(table, **options)
    held = hold_out(table.rows, holdout) if holdout and table.rows else np.zeros(len(table.rows), bool)
    if encoder is None:
        return select(examples, ~held), select(examples, held), None
    stream = StreamedExamples(encoder, select(table.rows, ~held))
    return stream.examples, encoder.all(select(table.rows, held)), stream


def _has_environment(config: ConfigDict) -> bool:
    return config.env.fn is not None


def _refuse_left_out(table: Table) -> None:
    """Without a reward function to take it, a passage beside a finished prompt would have no effect."""
    for column, numbers in table.left_out.items():
        if column not in TEMPLATE_FIELDS:
            raise table.error_at(
                numbers[0],
                f"the prompt lacks the text of {column!r}, so the model would not see it. Write it into the prompt, "
                f"or {how_to_set_aside(column)}",
            )


def _refuse_undesirable(table: Table) -> None:
    """In unpaired preference data, a false label marks a response that is not to be imitated."""
    for row in table.representatives:
        if len(row.responses) == 1 and row.columns.get("label") is False:
            raise table.error(
                row,
                "label is false, but this method ignores labels. Remove such rows, or use a loss that takes data_label",
            )
