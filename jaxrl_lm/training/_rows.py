"""Between the data's examples and the rows that programs get, and from those to `prompt_id` and `data_COLUMN`."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from jaxrl_lm.data import Example, Table, as_number, other_responses, turn_ends
from jaxrl_lm.errors import UserError
from jaxrl_lm.rollouts import Episode, Group, Row, Shape, given_episode, make_role_tokenizers
from jaxrl_lm.runtime import Model, Trajectory
from jaxrl_lm.training._binding import POLICY, Arrays
from jaxrl_lm.training._columns import column_value
from jaxrl_lm.training._dataset import Dataset
from jaxrl_lm.training._programs import Programs
from jaxrl_lm.training._rewards import HOW_TO_REWARD


class Rows:
    def __init__(self, config: ConfigDict, models: Mapping[str, Model], data: Dataset, programs: Programs) -> None:
        self._data, self._takes_scores = data, programs.takes_scores_from_data
        # A role that is read on the policy's episodes is sampled with the policy's template too.
        tokenizer, own = models[POLICY].tokenizer, programs.roles_with_own_tokenizer(models)
        self.models = {x: m if x in own else dataclasses.replace(m, tokenizer=tokenizer) for x, m in models.items()}
        self.codecs = make_role_tokenizers(self.models, programs.stop_ids)
        self._other = None
        if config.auxiliary == "mismatched":
            self._other = other_responses(data.train, data.held_out, config.max_length)
        for table in data.tables if self._takes_scores else ():
            _check_scores(table)

    def of(self, example: Example, held_out: bool = False) -> Row:
        row, prompt_ids = example.row, tuple(example.group.prompt)
        prompt_id = row.number - 1 + (self._data.first_held_out_id if held_out else 0)

        def episode(trajectory: Trajectory, g: int | None = None) -> Episode:
            completion, rank = (None, None) if g is None else (row.responses[g], row.ranks[g])
            return given_episode(self.codecs[POLICY], row.prompt, prompt_ids, trajectory, completion, rank)

        episodes = [episode(x, g if g < len(row.responses) else None) for g, x in enumerate(example.group.trajectories)]
        if self._takes_scores and episodes:
            rewards = data_rewards(example, self._data.tables[-1 if held_out else 0])
            episodes = [x.replace(reward=own) for x, own in zip(episodes, rewards, strict=False)]
        other = episode(self._other(example)) if self._other and episodes else None
        return Row(row.number, prompt_id, row.prompt, row.columns, prompt_ids, tuple(episodes), other)

    def largest_other(self, example: Example) -> list[Trajectory]:
        return [self._other(example)] if self._other else []

    def arrays(self, groups: Sequence[Group], shape: Shape) -> Arrays:
        """`prompt_id` and `data_COLUMN`. Filler has the id -1 and the value 0."""
        size = shape[0]
        arrays = {f"data_{name}": np.zeros((size, *own), np.float32) for name, own in self._data.columns.items()}
        ids = np.full(size, -1, np.int32)
        for b, row in enumerate(group[0].row for group in groups):
            if row is None:
                continue
            ids[b] = row.id
            for name, own in self._data.columns.items():
                value, count = column_value(row._columns, name), len(row._episodes)
                arrays[f"data_{name}"][b] = np.pad(value[:count], (0, own[0] - count)) if own else as_number(value)
        return arrays | {"prompt_id": ids}


def data_rewards(example: Example, table: Table) -> list[np.ndarray]:
    """The reward of each action of each of an example's episodes, from the scores in its row."""
    scores: Sequence[float | list[float]] = [rewards for rewards, _ in example.row.logged] or table.scores(example.row)
    return [_per_action(x, score) for x, score in zip(example.group.trajectories, scores, strict=False)]


def _per_action(trajectory: Trajectory, score: float | list[float]) -> np.ndarray:
    """A score lies on the last action of its episode or, if there is one for each turn, of its turn."""
    rewards, ends = np.zeros(len(trajectory.actions), np.float32), turn_ends(trajectory)
    if isinstance(score, list):
        rewards[ends] = score[: len(ends)]
    else:
        rewards[-1] = score
    return rewards


def _check_scores(table: Table) -> None:
    try:
        for row in table.representatives:
            if not row.logged:
                table.scores(row)
    except UserError as error:
        raise UserError(
            f"This method needs a reward for each response. {error} Or score them in the run: {HOW_TO_REWARD}"
        ) from error
