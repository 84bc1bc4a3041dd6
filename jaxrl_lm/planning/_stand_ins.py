"""A run's plan without its files: the longest rows that it allows stand in for the data, and nothing is scored."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from jaxrl_lm.config import MODEL_OPTIONS, REQUIRED, flatten, make_config, resolve, sections
from jaxrl_lm.data import DataRow, Example, Order, Table
from jaxrl_lm.errors import UserError
from jaxrl_lm.models import Scoring
from jaxrl_lm.recipes import get_config
from jaxrl_lm.runtime import Trajectory, TrajectoryGroup
from jaxrl_lm.training import (
    Dataset,
    Plan,
    Streams,
    choose_fit,
    complete_plan,
    describe_policy,
    settle_streams,
    use_of_model,
)


def resolve_without_data(recipe: ConfigDict | Mapping[str, Any], overrides: Mapping[str, Any]) -> ConfigDict:
    values = flatten(recipe) | flatten(overrides)
    path, plays = values.get("data.path"), values.get("env.fn") is not None and values.get("source", "data") != "data"
    is_missing = path is REQUIRED or (path is None and not plays)
    return resolve(recipe, flatten(overrides) | ({"data.path": "unread"} if is_missing else {}), get_config)


def plan_from_shapes(config: ConfigDict, devices: Sequence[Any], memory: int | None, slices: int = 1) -> Plan:
    """What `make_plan` would give for the worst data. `config` is left as it is."""
    config = make_config(flatten(config))
    streams = settle_streams(config)
    fit = choose_fit(config, streams, devices, memory, slices=slices)
    _replace_rewards(config, streams)
    policy = describe_policy(config, fit.mesh, shapes_only=True)
    config.group_size = config.group_size or (1 if "data_label" in streams.names else 2)
    with contextlib.suppress(UserError):  # Only the data says whether a column has a number for each response.
        return complete_plan(config, policy, streams, _longest_rows(config, streams, ()), fit)
    return complete_plan(config, policy, streams, _longest_rows(config, streams, (config.group_size,)), fit)


def _unscored(completions: list[Any]) -> list[None]:
    return [None] * len(completions)


def _replace_rewards(config: ConfigDict, streams: Streams) -> None:
    """A user's function may need columns, files or a server, and a reward model would load its weights."""
    found, wanted = sections(config.reward), streams.from_source
    for term, settings in found.items():
        section = config.reward.terms[term] if term else config.reward
        compares = "pairwise" in settings or (
            "model" in settings and use_of_model(term, settings) == Scoring.PREFERENCE
        )
        for key in settings.keys() - {"weight"}:
            section[key] = MODEL_OPTIONS[key].default if key in MODEL_OPTIONS else None
        section["pairwise" if compares else "fn"] = _unscored
    if not (found or config.source == "data" or config.env.fn) and {"reward", "ref_rewards", "segment_value"} & wanted:
        config.reward.fn = _unscored
    if config.reward.answer is not None or "answer" in wanted:
        config.reward.answer = str.strip


def _longest_rows(config: ConfigDict, streams: Streams, column_shape: tuple[int, ...]) -> Dataset:
    """A batch of the longest prompts or, offline, of the longest responses, which share as little as they can."""
    room, actions = config.max_length - config.max_new_tokens, config.max_length - 1
    episodes = [Trajectory([g] * actions, [0] * actions) for g in range(config.group_size)]

    def example(number: int, prompt_length: int) -> Example:
        group = TrajectoryGroup(
            [number] * prompt_length, episodes if prompt_length == 1 and config.source == "data" else ()
        )
        return Example(DataRow(number, "", [], {}), group, False)

    count = max(config.batch_size, 2)  # Mismatched episodes need two prompts.
    train = [example(i + 1, 1 if config.source == "data" else room) for i in range(count)]
    # The samples of an evaluation may follow the longest prompt.
    held_out = [example(count + 1, room), example(count + 2, 1), example(count + 3, 1)] * (config.source == "data")
    names = (x.removeprefix("data_") for x in sorted(streams.names) if x.startswith("data_"))
    columns = dict.fromkeys(names, column_shape)
    order = Order(count, config.batch_size, None)
    return Dataset([Table("the data")], train, held_out, order, columns, columns, 0, "", None)
