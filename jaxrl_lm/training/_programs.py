"""Chooses the rollout programs that a config asks for, and works out the shapes and arrays that they can give."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxrl_lm import rollouts
from jaxrl_lm.config import KEYS, function_name, load_function
from jaxrl_lm.data import STEPS, Example
from jaxrl_lm.errors import UserError
from jaxrl_lm.rollouts import Program, Shape
from jaxrl_lm.runtime import Model, Trajectory, TrajectoryGroup, check_stop_ids, round_up
from jaxrl_lm.signatures import split_signature
from jaxrl_lm.training._binding import POLICY, Arrays, check_hyperparameters
from jaxrl_lm.training._dataset import Dataset
from jaxrl_lm.training._environments import bootstraps, environment_arrays, environment_program, with_fresh_seeds
from jaxrl_lm.training._method import Method
from jaxrl_lm.training._method_setup import check_columns
from jaxrl_lm.training._rewards import HOW_TO_REWARD, build_graders, check_use
from jaxrl_lm.training._selection import REPLAYED_ARRAYS, Choice, Keep, Priority, check_replay

# Keys that matter only to one array.
_MAKES = {"step_separator": "turn", "auxiliary": "kind", "ref_samples": "ref_rewards"}
_MAKES |= {key: "segment_value" for key in KEYS if key.startswith("segments.")}


def bind_program(fn: Any, given: Mapping[str, Any], section: str = "rollout") -> Program:
    """A user's program with its hyperparameters, which are checked against its signature."""
    function, name = load_function(fn, f"{section}.fn"), function_name(fn)
    _, defaults = split_signature(function, f"{section}.fn ({name})")
    values = check_hyperparameters(section, name, defaults, given)
    for key in given:
        if callable(defaults[key]) and not isinstance(defaults[key], type):
            values[key] = load_function(given[key], f"{section}.{key}")
    return Program(function, values, label=name)


def user_program(config: ConfigDict) -> Program | None:
    """`rollout.fn`, if it is set."""
    given = {key: x for key, x in config.rollout.items() if f"rollout.{key}" not in KEYS}
    return None if config.rollout.fn is None else bind_program(config.rollout.fn, given)


def sampled_roles(config: ConfigDict, wanted: Collection[str]) -> list[str]:
    """The roles that programs need, whether or not a loss reads them."""
    user = user_program(config)
    names_reference = user is not None and "ref" in {*user.keywords, *(x for x in user.values.values() if x == "ref")}
    draws_reference = names_reference or "ref_rewards" in wanted or config.auxiliary in ("reference", "mixture")
    return [config.source] * (config.source != "data") + ["ref"] * draws_reference


class Programs:
    """`methods` are by stream.

    Attributes:
      user: `rollout.fn`, if it is set.
      training: makes the groups of a step.
      evaluation: the same without `selection` and lag.
      showcase: makes the samples that a report shows, where the held-out ones cannot serve.
      graders: the judges of each table, or None.
      shape: the `[B, G, T]` of every batch. A user's program may need a multiple of each.
    """

    def __init__(self, config: ConfigDict, policy: Model, methods: Mapping[str, Method], data: Dataset) -> None:
        self._config, self._methods, self._method, self._data = config, methods, methods[""], data
        self._wanted = wanted = {name for method in methods.values() for name in method.from_source}
        self._is_offline, self._has_environment = config.source == "data", config.env.fn is not None
        self.user = user_program(config)
        self.stop_ids = check_stop_ids(policy, config.stop_ids)
        graders = build_graders(config.reward, policy, self.stop_ids, data.tables)
        self.graders = [x if x.gives_rewards or x.answer else None for x in graders]
        self._has_judge = graders[0].gives_rewards
        self._check_settings()
        if self.graders[0]:
            check_use(config, graders[0], wanted)
        self.takes_scores_from_data = self._is_offline and "reward" in wanted and not self._has_judge
        self.counts_steps = bool(config.step_separator) and not (self._is_offline and data.tables[0].layout == STEPS)

        self._own_size = config.group_size + bool(config.auxiliary)  # Without the episodes that are replayed.
        self._replayed = config.selection.replay.count if "replay" in self._method.selection else 0
        self.shape: Shape = config.batch_size, self._own_size + self._replayed, self._most_actions()
        self.training = self._with_selection(self._with_lag(self._for_rows(is_training=True)))
        self.evaluation = self._for_rows(is_training=False)
        self.showcase = self.user or self._scored()

    @property
    def max_length(self) -> int:
        """The most tokens that a context with its sample can have."""
        config = self._config
        if self.user or self._has_environment:
            return int(config.max_length)
        # A template may open a reply that is to be sampled with a few tokens that a given reply does not have.
        longest = self._data.longest_prompt + (16 if self._is_offline else 0)
        return int(min(round_up(longest, 8) + config.max_new_tokens, config.max_length))

    @property
    def sequences(self) -> int:
        """How many samples a step asks for at first."""
        config = self._config
        if self._is_offline:
            return int(max(min(config.eval.samples, config.batch_size), 1))
        return int(config.batch_size * (config.selection.pick.samples or self._own_size))

    def roles_with_own_tokenizer(self, roles: Collection[str]) -> set[str]:
        """Those that a user's program may use, and that are not read on the policy's episodes."""
        read = {role for method in self._methods.values() if method.role == POLICY for role in method.readouts}
        return set(roles) - {POLICY, "ref", self._config.source, *read} if self.user else set()

    def blank(self, shape: Shape | None = None) -> Arrays:
        """The arrays of a batch of filler. A user's program may add others."""
        config, grader, shape = self._config, self.graders[0], shape or self.shape
        names = {"mask", "action", "turn", "terminated"} | ({"sampler_logp"} if not self._is_offline else set())
        if self._has_judge or self._has_environment or self.takes_scores_from_data or self.user:
            names.add("reward")
        is_ranked = (self._is_offline and not config.auxiliary) or (self.user and "preference" in self._wanted)
        if is_ranked or (grader and grader.pairwise):
            names.add("preference")
        if grader and grader.answer:
            names.add("answer")
        arrays = {name: x for name, x in rollouts.to_arrays([], shape).items() if name in names}
        if grader and grader.names:
            arrays["reward_terms"] = np.zeros((*shape[:2], len(grader.names)), np.float32)
        if config.auxiliary or self._replayed:
            arrays["kind"] = np.zeros(shape[:2], np.int32)
        if config.rollout.max_lag:
            arrays["lag"] = np.zeros(shape, np.int32)
        if "ref_rewards" in self._wanted:
            arrays["ref_rewards"] = np.full((shape[0], config.ref_samples), np.nan, np.float32)
        if "segment_value" in self._wanted:
            arrays["segment_value"] = np.full(shape, np.nan, np.float32)
        return arrays | (environment_arrays(config, shape) if self._has_environment else {})

    def largest(self, example: Example) -> TrajectoryGroup:
        """The most tokens that an example can lead to, by which rows are sized. It leaves out a mismatched episode."""
        if self._is_offline:
            return example.group
        if self._has_environment:
            return _largest_game(
                self.shape[1], self._config.max_length, bootstraps(self._config, self._method.functions)
            )
        length = self._config.max_new_tokens
        return TrajectoryGroup(
            example.group.prompt, [Trajectory([g] * length, [0] * length) for g in range(self.shape[1])]
        )

    def _most_actions(self) -> int:
        config = self._config
        if self._is_offline:
            return int(max(self._data.most_actions, config.max_new_tokens))
        turns = config.env.max_turns if self._has_environment else 1
        return int(config.rollout.max_actions or turns * config.max_new_tokens)

    @functools.cached_property
    def _unscored(self) -> Program:
        if self._has_environment:
            return environment_program(self._config, self._wanted, self._method.functions)
        return Program(rollouts.unscored)

    def _scored(self) -> Program:
        """Plain episodes of one role, with their rewards."""
        return (
            Program(rollouts.scored, {"program": self._unscored})
            if self._has_environment
            else Program(rollouts.sampled)
        )

    def _for_rows(self, is_training: bool) -> Program:
        config, rules = self._config, self._method.selection
        if self._is_offline:
            program = Program(rollouts.given)
            return Program(rollouts.with_mismatched, {"program": program}) if config.auxiliary else program

        program = self.user or self._scored()
        if config.auxiliary:
            settings = {"program": self._unscored, "auxiliary": config.auxiliary, "mixture": config.mixture}
            program = Program(rollouts.with_auxiliary, settings)
        if "pick" in rules and is_training:
            samples = config.selection.pick.samples or config.group_size
            rule = Choice(rules["pick"], self._blank_before_selection((1, samples, self.shape[2])), config.group_size)
            program = Program(rollouts.picked, {"program": program, "rule": rule, "samples": samples})
        if "segment_value" in self._wanted:
            program = Program(rollouts.with_segment_values, {"program": program, **config.segments.to_dict()})
        if "ref_rewards" in self._wanted:
            settings = {"draw": self._scored(), "samples": config.ref_samples, "temperature": config.temperature}
            program = Program(rollouts.with_reference_rewards, {"program": program, "known": {}, **settings})
        # Replay and ref_rewards remember episodes by row, so there a row has to stay one problem.
        if self._has_environment and is_training and not (self._replayed or "ref_rewards" in self._wanted):
            program = with_fresh_seeds(program)
        return program

    def _with_lag(self, program: Program) -> Program:
        config, max_lag = self._config, self._config.rollout.max_lag
        if not max_lag:
            return program
        if isinstance(config.data.path, list):
            check_columns(self._data.examples)
        advance = Program(rollouts.advance_group, {"max_lag": max_lag, "limit": config.max_new_tokens})
        sizes = {"max_lag": max_lag, "size": config.batch_size, "total": len(self._data.train)}
        return Program(rollouts.lagged, {"program": program, "advance": advance, **sizes})

    def _with_selection(self, program: Program) -> Program:
        settings, rules, (size, _, length) = self._config.selection, self._method.selection, self.shape
        if "priority" in rules or "keep" in rules:
            values: dict[str, Any] = {"program": program, "size": size, "total": len(self._data.train)}
            if "priority" in rules:
                values["priority"] = Priority(rules["priority"], jax.eval_shape(self._method.first_memory), size)
                values["candidates"] = settings.priority.candidates
            if "keep" in rules:
                values["keep"], values["rounds"] = Keep(rules["keep"], self.blank()), settings.keep.rounds
            program = Program(rollouts.selected, values)
        if "replay" in rules:
            check_replay(settings.replay, self.blank(), self._method.names_for_training - self._method.made)
            blank = self.blank((size, settings.replay.capacity, length))
            rule = Choice(rules["replay"], {name: blank[name] for name in REPLAYED_ARRAYS}, self._replayed)
            values = {"program": program, "rule": rule, "size": self._own_size, "capacity": settings.replay.capacity}
            program = Program(rollouts.with_replay, values | {"max_tokens": settings.replay.max_tokens})
        return program

    def _blank_before_selection(self, shape: Shape) -> Arrays:
        return {
            name: x for name, x in self.blank(shape).items() if name not in ("ref_rewards", "segment_value", "kind")
        }

    def _check_settings(self) -> None:
        config, wanted, offline = self._config, self._wanted, self._is_offline
        sampled = sorted({"ref_rewards", "segment_value"} & wanted)
        if offline and sampled:
            raise UserError(f"This method takes {sampled[0]}, which only sampling gives. Set --config.source=policy.")
        if self.user:
            self._check_user_program(self.user, sampled)
        if config.auxiliary and offline != (config.auxiliary == "mismatched"):
            raise UserError(f"auxiliary={config.auxiliary} needs source={'policy' if offline else 'data'}.")
        if config.auxiliary and config.selection.pick.fn:
            raise UserError("auxiliary and selection.pick.fn cannot be combined. Set one of them to None.")
        if config.selection.pick.fn and (config.selection.pick.samples or config.group_size) < config.group_size:
            raise UserError(f"selection.pick.samples must be at least group_size={config.group_size}.")
        if config.mixture != KEYS["mixture"].default and config.auxiliary != "mixture":
            raise UserError("mixture is set, but would have no effect: auxiliary is not mixture. Remove it.")
        has_reward = self._has_judge or offline or self._has_environment
        if not has_reward and (sampled or ("reward" in wanted and not self.user)):
            raise UserError(f"This method needs a reward. {HOW_TO_REWARD}")
        for key, array in _MAKES.items():
            if config[key] != KEYS[key].default and array not in wanted:
                raise UserError(f"{key} is set, but would have no effect: nothing takes {array}. Remove it.")

    def _check_user_program(self, user: Program, sampled: list[str]) -> None:
        config, rules = self._config, self._method.selection
        for key in ("auxiliary", "env.fn"):
            if config[key] is not None:
                raise UserError(f"{key} names a built-in program, and rollout.fn another. Set one of them to None.")
        by_row = [*sampled, *(["selection.pick.fn"] if "pick" in rules else [])]
        if by_row and not user.is_by_row:
            raise UserError(f"{by_row[0]} adds to a program over row, but rollout.fn takes rows.")
        by_group = sorted(rules.keys() - {"priority"})
        if by_group and len(self._methods) > 1:
            raise UserError(f"selection.{by_group[0]}.fn cannot be combined with streams. Choose in the program.")


@functools.cache
def _largest_game(size: int, max_length: int, needs_next_state: bool) -> TrajectoryGroup:
    """The state after an episode that is cut off may share nothing with its last path."""
    after, length = [1] * max_length if needs_next_state else (), max_length - 1
    return TrajectoryGroup([0], [Trajectory([g] * length, [0] * length, False, (), after) for g in range(size)])
