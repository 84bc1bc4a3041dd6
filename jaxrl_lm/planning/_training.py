"""The programs of `Trainer.step` that run a model or change its weights, with the arguments that it gives them."""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np

from jaxrl_lm.models import trainable_params
from jaxrl_lm.planning import _work
from jaxrl_lm.planning._program import Program, copies
from jaxrl_lm.runtime import (
    READOUTS,
    Packed,
    abstract_batch,
    bytes_per_device,
    fill_microbatches,
    outermost_readouts,
    outline,
    replicated,
    with_shardings,
)
from jaxrl_lm.training import POLICY, STREAM_WEIGHT, Trainer, array_names, by_role


class Step:
    """A step on the longest rows, in which every stream has a full batch."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, plan, params = trainer, trainer.plan, trainer.abstract_state.params
        self._streams = [_Stream(trainer, method.stream) for method in plan.streams]
        self.rows = min(x.rows for x in self._streams)
        self.tokens = sum(x.tokens for x in self._streams)
        self.microbatches = sum(x.microbatches for x in self._streams)
        self.bucket = max((x.bucket for x in self._streams), key=lambda x: x.tokens)  # The largest microbatch.
        self.gradients = copies({role: trainable_params(params[role]) for role in plan.streams.trained})[0]

    def programs(self) -> Iterator[Program]:
        plan, config, abstract = self._trainer.plan, self._trainer.plan.config, self._trainer.abstract_state
        batches = [x.held for x in self._streams]
        earlier: dict[str, Any] = {}  # The gradients of the streams so far, by role.
        for stream in self._streams:
            yield from stream.programs(beside=(batches, dict(earlier)))
            earlier |= {role: self.gradients[role] for role in stream.method.trained}

        state = {role: trainable_params(abstract.params[role]) for role in self.gradients}, abstract.optimizer
        losses = [jax.ShapeDtypeStruct((), np.float32, sharding=replicated(plan.policy.mesh)) for _ in self._streams]
        arguments = *state, self.gradients, losses, jax.ShapeDtypeStruct((), np.int32)
        work = _work.Work(0, 2 * bytes_per_device(state) + bytes_per_device(self.gradients))
        updates = config.passes * config.minibatches
        yield Program("update", "state", self._trainer.programs["update"], arguments, batches, updates, work)

        if config.eval.samples and "ref" not in abstract.params and not config.lora.rank:
            # To colour its samples, an evaluation loads the starting model for a moment.
            start = dataclasses.replace(plan.roles[POLICY], whole=False).abstract_params()
            yield self._streams[0].read("starting model", POLICY, start, ("logp",), 0, batches)


class _Stream:
    """One stream's batch, and the programs that read it."""

    def __init__(self, trainer: Trainer, stream: str) -> None:
        plan, config = trainer.plan, trainer.plan.config
        self._plan, self._params, self._learner = plan, trainer.abstract_state.params, trainer.learners[stream]
        self._suffix = f" ({stream})" if stream else ""
        prompts, size, length = shape = plan.rollouts.programs.shape
        self.method, blank = self._learner.complete(plan.rollouts.pad([], stream, shape).arrays)
        part_shape = prompts // config.minibatches, size, length
        outlines = [outline(plan.rollouts.largest(plan.data.train[0]))] * part_shape[0]  # All groups are as large.
        parts = [(x.bucket, x.rows(outlines)) for x in fill_microbatches(outlines, plan.buckets)]
        packed = Packed(outlines, parts, part_shape, plan.policy.mesh)
        self.rows = packed.rows * config.minibatches
        self.tokens = packed.tokens * config.minibatches
        self.microbatches = len(packed.buckets) * config.minibatches
        self._actions = packed.actions / packed.rows
        self._seen = packed.visible / packed.tokens
        self._splits = size == 2 and any(packed.is_partial)
        self._buckets = packed.buckets
        # Shorter episodes may fill a larger microbatch than the longest do.
        possible = [*self._buckets, *(plan.buckets.largest if plan.fit.memory else ())]
        self.bucket = max(possible, key=lambda x: (x.tokens, x.length))
        self._batch = abstract_batch(part_shape, self.bucket, plan.policy.mesh)
        live = array_names(self.method.live_readouts, READOUTS) | self.method.vocabulary.keys()
        self._live = self._readouts(live, part_shape)
        self._arrays = self._staged_arrays(blank, shape)
        self.held = self._batch, copies(self._batch, 1), self._arrays  # For the whole step.

    def programs(self, beside: Any) -> Iterator[Program]:
        method, config, jitted = self.method, self._plan.config, self._learner.programs
        part = self._whole(jax.eval_shape(lambda x: method.minibatch(x, 0, config.minibatches), self._arrays))
        params = {role: self._params[role] for role in method.live_readouts}
        yield from self._reads(method.names_before_update, beside)

        runs = self.microbatches * config.passes
        first = runs * self._splits + self.microbatches * bool(method.vocabulary.keys() & method.names_before_update)
        if first:
            work = _work.total(*map(self._pass, params))
            inputs = params, self._batch, part["step"]
            yield Program(f"forward{self._suffix}", "rows", jitted["forward"], inputs, beside, first, work)
        backward = 1 if config.lora.rank else 2
        work = _work.total(*(self._pass(x, backward * (x in method.trained)) for x in params))
        gradients = copies({role: trainable_params(self._params[role]) for role in method.trained})[0]
        arguments = params, gradients, self._batch, part, self._live
        beside = beside, copies(self._live, 2)
        yield Program(f"gradient{self._suffix}", "rows", jitted["gradient"], arguments, beside, runs, work)

    def _reads(self, wanted: Collection[str], beside: Any) -> Iterator[Program]:
        method = self.method
        rest = set(wanted) - (self._live.keys() if method.vocabulary.keys() & set(wanted) else set())
        for role, names in by_role(rest & array_names(method.roles, READOUTS), method.roles).items():
            holder = method.holder(role)
            yield self.read(role + self._suffix, holder, self._params[holder], names, self.microbatches, beside)

    def read(self, name: str, role: str, params: Any, names: tuple[str, ...], runs: int, beside: Any) -> Program:
        model = self._plan.roles[role].model
        arguments = model.decoder, model.mesh, params, self._batch, names, self._plan.config.temperature
        jitted = outermost_readouts(model.mesh)
        return Program(f"read {name}", "rows", jitted, arguments, beside, runs, self._pass(role))

    def _pass(self, role: str, backward: int = 0) -> _work.Work:
        """The mean work of a microbatch."""
        model = self._plan.roles[role].model
        actions = 0 if model.decoder.config.classifier else self._actions
        work = {x: _work.over_rows(model, x, actions, self._seen, backward) for x in set(self._buckets)}
        return _work.Work(*(x / len(self._buckets) for x in _work.total(*map(work.__getitem__, self._buckets))))

    def _readouts(self, names: Collection[str], shape: tuple[int, ...]) -> dict[str, Any]:
        """Those of `names` that the method takes."""
        shapes = self.method.readout_shapes(shape)
        return self._whole({x: jax.ShapeDtypeStruct(shapes[x], np.float32) for x in shapes if x in names})

    def _staged_arrays(self, blank: dict[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
        method, early = self.method, set(self.method.names_before_update)
        if early & method.vocabulary.keys():
            early |= self._live.keys()
        arrays = blank | self._readouts(early, shape) | {"step": np.int32(0), "key": jax.random.key(0)}
        staged = jax.eval_shape(functools.partial(method.run_stages, memory=method.first_memory()), arrays)[0]
        if method.stream:
            staged[STREAM_WEIGHT] = jax.ShapeDtypeStruct((), np.float32)
        return self._whole(staged)

    def _whole(self, tree: Any) -> Any:
        return with_shardings(tree, jax.tree.map(lambda _: replicated(self._plan.policy.mesh), tree))
