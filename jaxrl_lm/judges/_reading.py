"""Reads a frozen decoder at chosen tokens of many texts.

The texts of a group share the work on their common starts, and their numbers do not depend on the other groups.
"""

import dataclasses
import itertools
import os
from collections.abc import Hashable, Sequence

import numpy as np
from jax.sharding import Mesh

from jaxrl_lm.errors import UserError
from jaxrl_lm.hosts import place
from jaxrl_lm.models import Scoring, Text, load_backbone, locate_model, read_classifier_head
from jaxrl_lm.runtime import (
    Model,
    Trajectory,
    TrajectoryGroup,
    describe_model,
    make_mesh,
    merge_stored_adapter,
    read_groups,
    replicated,
    with_heads,
)

Path = tuple[Sequence[int], Sequence[int]]  # Token ids, and places in them.
Groups = Sequence[Hashable] | None  # A label for each completion. Consecutive equal labels are a group.


def group_numbers(prompts: Sequence[Text], groups: Groups) -> list[int]:
    """For each completion, the number of its group. Without labels, consecutive equal prompts are a group."""
    if groups is not None and len(groups) != len(prompts):
        raise UserError(f"groups must have one label for each of the {len(prompts)} completions, not {len(groups)}.")
    runs = itertools.groupby(prompts if groups is None else groups)
    return [number for number, (_, run) in enumerate(runs) for _ in run]


def members(numbers: Sequence[int]) -> list[list[int]]:
    """The indices of each group, from `group_numbers`."""
    return [list(run) for _, run in itertools.groupby(range(len(numbers)), numbers.__getitem__)]


def load_frozen(path: str | os.PathLike[str], mesh: Mesh | None) -> Model:
    """In float32 and without heads."""
    model = describe_model(path, mesh or make_mesh(), "float32")
    model = with_scoring(model, model.decoder.config.scoring)
    body = load_backbone(folder := locate_model(path), model.decoder.config, model.params)
    return model.with_params(merge_stored_adapter(folder, model, body))


def with_scoring(model: Model, scoring: Scoring | None) -> Model:
    """The abstract model with the same body, for another task and without heads."""
    decoder = model.decoder.clone(config=model.decoder.config.scoring_as(scoring))
    return with_heads(dataclasses.replace(model, decoder=decoder, params=decoder.abstract_params()), ())


class Outputs:
    """The logits of a decoder's classifier after any token."""

    def __init__(self, path: str | os.PathLike[str], mesh: Mesh | None) -> None:
        self.model = model = load_frozen(path, mesh)
        config = model.decoder.config
        assert config.classifier is not None
        self.scoring = config.classifier
        weights, self._biases = read_classifier_head(locate_model(path), config.family, self.scoring, config.width)
        self._heads = [place({"value": {"weight": x}}, replicated(model.mesh)) for x in weights]

    def __call__(self, paths: Sequence[Path], numbers: Sequence[int]) -> list[np.ndarray]:
        """For each path `[places, labels]`. `numbers` are those of the paths' groups."""
        models = [self.model.with_params(self.model.params | {"heads": head}) for head in self._heads]
        labels = [read(model, paths, numbers, "value_after") for model in models]
        return [np.stack(x, -1) + self._biases for x in zip(*labels, strict=True)]


def read(model: Model, paths: Sequence[Path], numbers: Sequence[int], name: str) -> list[np.ndarray]:
    """For each path, the readout `name` of the tokens at its places. `numbers` are those of the paths' groups."""
    calls = [[TrajectoryGroup([0], [_trajectory(*paths[i]) for i in group])] for group in members(numbers)]
    return [found[name] for [group] in read_groups(model, calls, [name]) for found in group]


def _trajectory(ids: Sequence[int], places: Sequence[int]) -> Trajectory:
    """A text with actions at `places`. It replaces the group's prompt, as texts need not share even a first token."""
    turns = np.full(len(ids), -1)
    turns[list(places)] = 0
    return Trajectory(ids, turns.tolist(), rewrites=[(0, ())])
