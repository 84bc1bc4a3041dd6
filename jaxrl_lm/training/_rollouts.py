"""Runs a config's rollout program for a step or an evaluation, and pads what it returns into batches."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxrl_lm.data import Example, prompt_to_sample
from jaxrl_lm.errors import UserError, did_you_mean
from jaxrl_lm.hosts import gather
from jaxrl_lm.judges import TrainerProgress
from jaxrl_lm.models import Params, Tokenizer
from jaxrl_lm.rollouts import (
    BatchLayout,
    Episode,
    Group,
    Program,
    RolloutInputs,
    RolloutLog,
    RolloutSettings,
    Row,
    SampleDefaults,
    Shape,
    as_trajectories,
    best_first,
    is_fully_compared,
    pad_to_layout,
    run_programs,
    shape_of,
    to_arrays,
)
from jaxrl_lm.runtime import Model, TrajectoryGroup, longest_path
from jaxrl_lm.training._binding import POLICY, Arrays
from jaxrl_lm.training._checks import made_by_trainer
from jaxrl_lm.training._dataset import Dataset
from jaxrl_lm.training._method import Method
from jaxrl_lm.training._padded import Padded, join_hosts
from jaxrl_lm.training._programs import Programs
from jaxrl_lm.training._rewards import HOW_TO_REWARD
from jaxrl_lm.training._rows import Rows
from jaxrl_lm.training._selection import grown

Roles = Mapping[str, Params]


@dataclasses.dataclass(frozen=True)
class Drawn:
    batches: dict[str, Padded]  # By stream. The default one has the name "".
    examples: list[Example]  # All that were taken from the data.
    position: int  # How many rows have been drawn.
    state: dict[Any, Any]  # The program's.
    counts: dict[str, float]  # To log.


class Rollouts:
    """`models` are by role and abstract, the policy first. `methods` are by stream."""

    def __init__(
        self,
        config: ConfigDict,
        models: Mapping[str, Model],
        methods: Mapping[str, Method],
        data: Dataset,
        steps: int,
        engine_memory: int | None,
    ) -> None:
        self._config, self._models, self._methods, self._data, self._steps = config, models, methods, data, steps
        self.programs = programs = Programs(config, models[POLICY], methods, data)
        self.rows = Rows(config, models, data, programs)
        self.settings = RolloutSettings(
            max_length=programs.max_length,
            sequences=programs.sequences,
            slots=config.rollout.slots,
            engine_memory=engine_memory,
            stop_ids=programs.stop_ids,
            temperature=config.temperature,
            seed=config.seed,
            timeout=config.rollout.timeout,
            max_calls=config.rollout.max_calls,
        )
        role = POLICY if config.source == "data" else config.source
        self._defaults = SampleDefaults(role, config.group_size, config.temperature, config.max_new_tokens)
        temperature = config.temperature if config.eval.temperature is None else config.eval.temperature
        self._eval_defaults = dataclasses.replace(self._defaults, temperature=temperature)

    def draw(
        self,
        params: Roles,
        key: jax.Array,
        step: int,
        position: int,
        state: Mapping[Any, Any],
        memory: Mapping[str, Any],
    ) -> Drawn:
        """The batches of the step that follows `step` steps. No argument is changed."""
        examples: list[Example] = []

        def next_rows(count: int) -> list[Row]:
            first = len(examples)
            while (missing := first + count - len(examples)) > 0:
                examples.extend(self._data.draw(position + len(examples))[0][:missing])
            return [self.rows.of(x) for x in examples[first:]]

        rows = next_rows(self._data.order.count(position))
        inputs = self._inputs(params, key, self._defaults, step, state, memory, held_out=False)
        inputs = dataclasses.replace(inputs, next_rows=next_rows)
        outputs = run_programs(self.programs.training, rows, self.settings, inputs, keep_results_local=True)
        batches = self._pad_on_hosts([group for groups in outputs.results for group in groups])
        return Drawn(batches, examples, position + len(examples), outputs.state, outputs.log.summary())

    def evaluate(
        self,
        params: Roles,
        key: jax.Array,
        step: int,
        state: Mapping[Any, Any],
        memory: Mapping[str, Any],
        pause: Callable[[], None],
    ) -> tuple[dict[str, Padded], dict[str, float]]:
        """For each stream, one batch from all held-out rows; and what to log. `pause` may raise to stop."""
        inputs = self._inputs(params, key, self._eval_defaults, step, state, memory, held_out=True)
        rows = [self.rows.of(x, held_out=True) for x in self._data.held_out]
        groups, log = self._in_batches(self.programs.evaluation, rows, inputs, pause)
        streams = self._by_stream(groups)
        batches = {x: self.pad(own, x, (len(own), *self._shape(shape_of(own))[1:])) for x, own in streams.items()}
        return batches, log.summary()

    def show(
        self,
        params: Roles,
        key: jax.Array,
        step: int,
        state: Mapping[Any, Any],
        memory: Mapping[str, Any],
        pause: Callable[[], None],
    ) -> list[Group]:
        """Samples of the policy for the first `eval.samples` rows, which are held out if any are."""
        config, is_held_out = self._config, bool(self._data.held_out)
        examples = (self._data.held_out or self._data.train)[: config.eval.samples]
        if config.source == "data":
            room, tokenizer = self.settings.max_length - config.max_new_tokens, self._models[POLICY].tokenizer
            examples = [x for x in (prompt_to_sample(example, tokenizer, room) for example in examples) if x]
        defaults = self._eval_defaults
        if config.source != POLICY and not self.programs.user:
            defaults = dataclasses.replace(defaults, role=POLICY, n=1)
        inputs = self._inputs(params, key, defaults, step, state, memory, held_out=True)
        inputs = dataclasses.replace(inputs, held_out=is_held_out or bool(self.programs.user))
        rows = [self.rows.of(x, held_out=is_held_out) for x in examples]
        groups, _ = self._in_batches(self.programs.showcase, rows, inputs, pause)
        return self._by_stream(groups)[""]

    def _inputs(
        self,
        params: Roles,
        key: jax.Array,
        defaults: SampleDefaults,
        step: int,
        state: Mapping[Any, Any],
        memory: Mapping[str, Any],
        held_out: bool,
    ) -> RolloutInputs:
        per_epoch = self._data.order.batches_per_epoch
        return RolloutInputs(
            models={name: model.with_params(params[name]) for name, model in self.rows.models.items()},
            key=key,
            defaults=defaults,
            grader=self.programs.graders[-1 if held_out else 0],
            step=step,
            held_out=held_out,
            state=state,
            memory=memory,
            progress=TrainerProgress(step, self._steps, step / per_epoch, -(-self._steps // per_epoch)),
        )

    def _in_batches(
        self, program: Program, rows: Sequence[Row], inputs: RolloutInputs, pause: Callable[[], None]
    ) -> tuple[list[Group], RolloutLog]:
        groups: list[Group] = []
        log, size = RolloutLog(), self._config.batch_size
        for first in range(0, len(rows), size):
            pause()
            batch = rows[first : first + size]
            outputs = run_programs(program, batch, self.settings, dataclasses.replace(inputs, first=first))
            groups += [group for own in outputs.results for group in own]
            log.include(outputs.log.means, outputs.log.sums)
        return groups, log

    def _by_stream(self, groups: Sequence[Group]) -> dict[str, list[Group]]:
        """Checks the groups and orders each. One whose episodes are of several streams is split among them."""
        streams: dict[str, list[Group]] = {name: [] for name in self._methods}
        for group in groups:
            for name in dict.fromkeys(x.stream or "" for x in group):
                own = group.replace(x for x in group if (x.stream or "") == name)
                if self.programs.user:
                    self._check(own, name)
                streams[name].append(best_first(own))
        return streams

    def _check(self, group: Group, stream: str) -> None:
        """Refuses a user's group that its stream cannot train on."""
        config, row = self._config, group[0].row

        def error(what: str) -> UserError:
            return UserError(f"{self.programs.user}{f', on row {row.number},' if row else ''} returned {what}")

        if stream not in self._methods:
            hint = did_you_mean(stream, self._methods)
            raise error(f"an episode of the stream {stream}, but streams.{stream} is not set.{hint}")
        role = self._methods[stream].role
        if not all(map(self.rows.codecs[role].can_read, group)):
            raise error(
                f"an episode for the role {role} that is in the tokens of another tokenizer. Train on its text, with "
                "lm.episode, or send it to a stream of its own role."
            )
        if (longest := longest_path([as_trajectories(group)])) > config.max_length:
            raise error(f"an episode of {longest} tokens with its context. Raise max_length={config.max_length}.")
        if (actions := shape_of([group])[2]) > (config.rollout.max_actions or actions):
            raise error(f"an episode of {actions} actions. Raise rollout.max_actions={config.rollout.max_actions}.")
        needed = _required(self._methods[stream])
        if "reward" in needed and any(x.reward is None for x in group if x._length):
            how = "Score it with lm.score, or" if self.programs.graders[0] else f"{HOW_TO_REWARD} and use lm.score. Or"
            raise error(f"an episode without a reward, but its method takes one. {how} set one with x.replace.")
        if "preference" in needed and not is_fully_compared(group):
            raise error("a group whose episodes a pairwise judge has not all compared. Score it in one call.")
        if row is None and (columns := sorted(x for x in needed if x == "prompt_id" or x.startswith("data_"))):
            raise error(f"an episode without a row, but its method takes {columns[0]}. Give lm.sample a row=.")

    def _shape(self, needed: Shape) -> Shape:
        prompts, size, length = grown(self.programs.shape, needed)
        # A program may choose pairs from larger groups, and a loss on pairs takes nothing else.
        return prompts, min(size, 2) if self.programs.user and needed[1] <= 2 else size, length

    def largest(self, example: Example) -> TrajectoryGroup:
        """The most tokens that an example leads to under a built-in program, by which rows are sized."""
        group = self.programs.largest(example)
        return TrajectoryGroup(group.prompt, [*group.trajectories, *self.rows.largest_other(example)])

    def pad(self, groups: Sequence[Group], stream: str, shape: Shape) -> Padded:
        """A batch of groups that this host holds."""
        groups = self._with_steps(groups, stream)
        return self._padded(groups, BatchLayout.of(groups)._replace(shape=shape))

    def _pad_on_hosts(self, groups: Sequence[Group]) -> dict[str, Padded]:
        """The batches of all hosts' groups, by stream. Each host checks, orders and pads its own."""
        streams: dict[str, list[Group]] = {}

        def prepare() -> dict[str, BatchLayout]:
            streams.update({name: self._with_steps(own, name) for name, own in self._by_stream(groups).items()})
            return {name: BatchLayout.of(own) for name, own in streams.items()}

        parts, batches = gather(prepare), {}
        for name, own in streams.items():
            layout = BatchLayout.joined([BatchLayout(*part[name]) for part in parts])
            layout = layout._replace(shape=self._shape(layout.shape))
            if len(parts) == 1:
                batches[name] = self._padded(own, layout)
            else:
                alone = layout._replace(shape=(len(own), *layout.shape[1:]))
                batches[name] = join_hosts(functools.partial(self._padded, own, alone), self._arrays([], layout))
        return batches

    def _with_steps(self, groups: Sequence[Group], stream: str) -> list[Group]:
        if not self.programs.counts_steps:
            return list(groups)
        tokenizer, separator = self._models[self._methods[stream].role].tokenizer, self._config.step_separator
        return [group.replace(_in_steps(x, tokenizer, separator) for x in group) for group in groups]

    def _padded(self, groups: Sequence[Group], layout: BatchLayout) -> Padded:
        return Padded.of(groups, self._arrays(groups, layout))

    def _arrays(self, groups: Sequence[Group], layout: BatchLayout) -> Arrays:
        """The one place where episodes become arrays."""
        blank, found = self.programs.blank(layout.shape), pad_to_layout(groups, layout)
        if self.programs.user:
            # Judges' arrays count only where they were asked for. A reward is left out if some episode has none.
            found = {name: x for name, x in found.items() if name in blank or name not in ("answer", "preference")}
            arrays = {name: x for name, x in blank.items() if name != "reward"} | found
        else:
            arrays = {name: (blank | found)[name].astype(x.dtype, copy=False) for name, x in blank.items()}
        return arrays | self.rows.arrays(groups, layout.shape)

    def unset_arrays(self, stream: str, known: Collection[str]) -> list[str]:
        """The arrays that a stream's method needs, that are not `known`, and that the user's program sets at times."""
        user, method = self.programs.user, self._methods[stream]
        missing = _required(method) - {*known, *made_by_trainer(method), *method.vocabulary}
        return sorted(missing & user.keyword_arguments) if user else []


def _required(method: Method) -> set[str]:
    """The arrays that a method cannot do without, and that no stage makes."""
    names = {name for function in method.functions for name in function.required}
    return ({"reward" if name == "raw_reward" else name for name in names}) - method.made


def _in_steps(episode: Episode, tokenizer: Tokenizer, separator: str) -> Episode:
    """Makes `turn` count steps. A step ends with its message, or with the token that completes `separator`."""
    if not episode._length:
        return episode
    turns, steps, text = to_arrays([[episode]])["turn"][0, 0].tolist(), [0], ""
    for t, piece in enumerate(tokenizer.pieces(episode.token_ids)[:-1]):
        text += piece
        ends = separator in text or turns[t + 1] != turns[t]
        steps.append(steps[-1] + int(ends))
        text = "" if ends else text
    return episode.replace(turn=steps)
