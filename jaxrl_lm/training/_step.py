"""One training step: draw a batch for each stream, run its stages, add up the gradients, update."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jaxrl_lm.config import Purpose
from jaxrl_lm.errors import UserError, say
from jaxrl_lm.hosts import place
from jaxrl_lm.models import Params, combine_params, trainable_params
from jaxrl_lm.runtime import replicated, shardings_of, with_shardings
from jaxrl_lm.training._binding import VALUE_START, Arrays, array_name
from jaxrl_lm.training._huge_rewards import describe_huge_reward
from jaxrl_lm.training._learner import Learner, Staged
from jaxrl_lm.training._padded import Padded
from jaxrl_lm.training._plan import Plan
from jaxrl_lm.training._reference_cache import ReferenceCache
from jaxrl_lm.training._roles import Role, first_leader, follow, on_bases
from jaxrl_lm.training._rollouts import Drawn
from jaxrl_lm.training._throughput import sizes

_MOST_LOGGED = 8

_add = jax.jit(optax.tree.add, donate_argnums=0)


@dataclasses.dataclass(frozen=True)
class State:
    """All that a run carries from one step to the next."""

    step: int  # How many are done.
    position: int  # How many rows have been drawn.
    params: dict[str, Params]  # By role. With LoRA, roles hold the same arrays for their base.
    optimizer: dict[str, Any]  # By trained role.
    memory: dict[str, dict[str, Any]]  # By stream and stage.
    program_state: dict[Any, Any] = dataclasses.field(default_factory=dict)  # The rollout program's `state`.
    unstarted: tuple[str, ...] = ()  # The roles with new heads that no stream has had a batch for.


class Trainer:
    """The compiled programs of a plan."""

    def __init__(self, plan: Plan, workdir: Path | None = None) -> None:
        self.plan, self._whole = plan, replicated(plan.policy.mesh)
        memory = jax.eval_shape(plan.streams.first_memory)
        own = {name: role.own(role.abstract_params()) for name, role in plan.roles.items()}
        self.abstract_state = State(
            step=0,
            position=0,
            params=on_bases(plan.roles, own, Role.abstract_base),
            optimizer={role: x.abstract_state(own[role], plan.policy.mesh) for role, x in plan.optimizers.items()},
            memory=with_shardings(memory, jax.tree.map(lambda _: self._whole, memory)),
        )
        cache = ReferenceCache(plan, workdir)
        self.learners = {method.stream: Learner(plan, method, cache) for method in plan.streams}
        self._updater = functools.cache(self._compile_update)
        # For `jaxrl-lm plan` to compile.
        self.programs = self.learners[""].programs | {"update": self._updater(frozenset(plan.optimizers))}

    def _compile_update(self, roles: Collection[str]) -> Any:
        """The program that updates these roles."""
        optimizers, abstract = self.plan.optimizers, self.without_bases(self.abstract_state)

        def update(params: Any, state: Any, grads: Any, losses: Sequence[jax.Array], number: jax.Array) -> Any:
            # NaN if any loss or any role's gradient is, so that all roles skip or none.
            value = sum(losses) + 0 * optax.tree.norm(grads)
            results = {x: optimizers[x].apply(params[x], state[x], grads[x], value, number) for x in params}
            return tuple({role: result[i] for role, result in results.items()} for i in range(3))

        layout = shardings_of(({x: abstract.params[x] for x in roles}, {x: abstract.optimizer[x] for x in roles}))
        return jax.jit(update, donate_argnums=(0, 1), out_shardings=(*layout, self._whole))

    def first_state(self) -> State:
        """Loads the weights. Every array is created on the devices that will hold it."""
        plan = self.plan
        params = {name: role.load(plan.config.seed) for name, role in plan.roles.items()}
        optimizer = {
            role: jax.jit(x.init, out_shardings=shardings_of(self.abstract_state.optimizer[role]))(params[role])
            for role, x in plan.optimizers.items()
        }
        memory = place(plan.streams.first_memory(), self._whole)
        unstarted = tuple(name for name, role in plan.roles.items() if role.new_heads)
        return self.with_bases(State(0, 0, params, optimizer, memory, unstarted=unstarted))

    def without_bases(self, state: State) -> State:
        """What a checkpoint holds of a state, real or abstract."""
        return dataclasses.replace(state, params={x: self.plan.roles[x].own(p) for x, p in state.params.items()})

    def with_bases(self, state: State) -> State:
        """The inverse, which reads each base from its model's files."""
        return dataclasses.replace(state, params=on_bases(self.plan.roles, state.params))

    def step(self, state: State) -> tuple[State, dict[str, float]]:
        return self.learn(state, self.draw(state))

    def draw(self, state: State) -> Drawn:
        """The batches of the next step, with their rewards. `state` stays as it is."""
        key = Purpose.SAMPLING.key(self.plan.config.seed, state.step)
        rollouts = self.plan.rollouts
        return rollouts.draw(state.params, key, state.step, state.position, state.program_state, state.memory[""])

    def learn(self, state: State, drawn: Drawn) -> tuple[State, dict[str, float]]:
        """The next state, and what to log. The arrays of `state` are used up."""
        plan, config = self.plan, self.plan.config
        batches = {stream: batch for stream, batch in drawn.batches.items() if self._is_due(stream, batch, state.step)}
        for batch in batches.values():
            if warning := describe_huge_reward(config, batch.rows, batch.arrays):
                say(f"Step {state.step + 1}: {warning}")
        state, staged = self._stage(state, batches)

        params, optimizer = dict(state.params), dict(state.optimizer)
        updates, passes = [], []
        for number in range(state.step * config.passes, (state.step + 1) * config.passes):
            keys = {stream: self.learners[stream].key(Purpose.LOSS, number) for stream in staged}
            readouts = []
            for index in range(config.minibatches):
                grads, losses, read = self._differentiate(params, staged, keys, index, drawn.position)
                readouts.append(read)
                if index == config.minibatches - 1:
                    passes.append(self._measure(staged, keys, readouts))
                # A failure must show before an update uses up the state.
                jax.block_until_ready((grads, losses, passes))
                if grads:
                    count = np.int32(number * config.minibatches + index)
                    moving = {role: trainable_params(params[role]) for role in grads}, {x: optimizer[x] for x in grads}
                    trained, moved, info = self._updater(frozenset(grads))(*moving, grads, losses, count)
                    params |= {role: combine_params(params[role], x) for role, x in trained.items()}
                    optimizer |= moved
                    updates.append(info)
                del grads

        step = state.step + 1
        memory = state.memory | {stream: x.memory for stream, x in staged.items()}
        params = follow(plan.roles, params, step)
        new = State(step, drawn.position, params, optimizer, memory, drawn.state, state.unstarted)
        passes, updates = jax.device_get((passes, updates))
        records = [sizes(plan, staged.values())]
        for stream, batch in drawn.batches.items():
            own = _mean_of([x[stream] for x in passes]) if stream in staged else {}
            own = self.learners[stream].with_kl(own, batch, state.step)
            if plan.has_program:
                own.setdefault("groups", int(batch.arrays["mask"].any((1, 2)).sum()))
            records.append(of_stream(stream, own | _remembered(memory[stream])))
        return new, joined([*records, _summarize(updates), plan.data.account(drawn.examples), drawn.counts])

    def _is_due(self, stream: str, batch: Padded, step: int) -> bool:
        """Whether a stream takes part in a step. A program's empty batch does not: it lacks the program's arrays."""
        is_empty = self.plan.has_program and not batch.arrays["mask"].any()
        return not is_empty and step % self.learners[stream].method.every == 0

    def _stage(self, state: State, batches: Mapping[str, Padded]) -> tuple[State, dict[str, Staged]]:
        """Runs each stream's stages. New heads get their start from the first batch of a stream that trains them."""

        def stage(params: Mapping[str, Params]) -> dict[str, Staged]:
            return {x: self.learners[x].stage(params, state.memory[x], batches[x], state.step) for x in batches}

        roles, staged = self.plan.roles, stage(state.params)
        unstarted, started = [], {}
        for name in state.unstarted:
            leader = first_leader(roles, name)
            trainers = [x for x in staged.values() if leader in x.method.roles_with_trained_heads]
            starts = [x.arrays[VALUE_START] for x in trainers if VALUE_START in x.arrays]
            if starts:
                started[name] = roles[name].with_value_start(state.params[name], starts[0])
            if not trainers:
                unstarted.append(name)
        state = dataclasses.replace(state, params=state.params | started, unstarted=tuple(unstarted))
        return state, stage(state.params) if started else staged

    def _differentiate(
        self,
        params: Mapping[str, Params],
        staged: Mapping[str, Staged],
        keys: Mapping[str, jax.Array],
        index: int,
        position: int,
    ) -> tuple[dict[str, Params], list[jax.Array], dict[str, Arrays]]:
        """For the minibatch `index`: the streams' summed gradient by role, their losses, and each one's readouts."""
        prefetch = functools.partial(self.plan.data.prepare, position)
        total: dict[str, Params] = {}
        losses, readouts = [], {}
        for stream, own in staged.items():
            grads, loss, readouts[stream] = self.learners[stream].differentiate(
                params, own, keys[stream], index, prefetch
            )
            total |= {role: _add(total[role], x) if role in total else x for role, x in grads.items()}
            if loss is not None:
                losses.append(loss)
            del grads
        return total, losses, readouts

    def _measure(
        self, staged: Mapping[str, Staged], keys: Mapping[str, jax.Array], readouts: Sequence[Mapping[str, Arrays]]
    ) -> dict[str, Arrays]:
        """Each stream's loss and metrics in one pass. `readouts` are by minibatch and stream."""
        return {
            stream: self.learners[stream].measure(own, keys[stream], [x[stream] for x in readouts])
            for stream, own in staged.items()
        }


def of_stream(stream: str, values: Mapping[str, float]) -> dict[str, float]:
    """A stream's values under the names by which they are logged."""
    return {f"{stream}/{name}" if stream else name: x for name, x in values.items()}


def joined(records: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """One record from several, of which none may hide another's value."""
    values: dict[str, float] = {}
    for record in records:
        if twice := values.keys() & record.keys():
            raise UserError(
                f"Two values would be logged as {min(twice)}. Rename the metric, the stream or what the program logs."
            )
        values |= record
    return values


def _remembered(memory: Mapping[str, Any]) -> dict[str, float]:
    """The small parts of the stages' states, such as a controller's coefficient, as `state/STAGE/...`."""
    found: dict[str, float] = {}
    for path, x in jax.tree.leaves_with_path(memory):
        name = "state/" + jax.tree_util.keystr(path, simple=True, separator="/")
        if x.ndim < 2 and x.size <= _MOST_LOGGED:
            found |= {f"{name}/{i}": float(y) for i, y in enumerate(np.asarray(x))} if x.ndim else {name: float(x)}
    return found


def _mean_of(passes: Sequence[Arrays]) -> dict[str, float]:
    return {name: float(np.mean([x[name] for x in passes])) for name in passes[0]}


def _summarize(updates: Sequence[Arrays]) -> dict[str, float]:
    """What to log of a step's updates. Each holds what the optimisers said, for the roles that it trained."""
    if not all(x["healthy"] for update in updates for x in update.values()):
        raise UserError(
            "The optimiser made the weights non-finite from a finite gradient, so the run stops with its last "
            "checkpoint intact. Check the optimizer settings, such as eps and the learning rate."
        )
    values = {}
    for role in dict.fromkeys(role for update in updates for role in update):
        own = [update[role] for update in updates if role in update]
        values[array_name(role, "grad_norm")] = float(np.mean([x["grad_norm"] for x in own]))
        values[array_name(role, "learning_rate")] = float(own[-1]["learning_rate"])
    applied = sum(all(x["finite"] for x in update.values()) for update in updates)
    return values | {"updates": applied, "skipped_updates": len(updates) - applied}
