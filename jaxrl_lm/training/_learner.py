"""One stream's part in a training step: from its batch to its gradient and its metrics."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_lm.config import Purpose
from jaxrl_lm.hosts import place
from jaxrl_lm.models import Params
from jaxrl_lm.runtime import READOUTS, Packed, read_all, replicated
from jaxrl_lm.training._batches import pack_minibatches, spread
from jaxrl_lm.training._binding import POLICY, Arrays, array_name, array_names, by_role
from jaxrl_lm.training._checks import check_ignores_padding, check_with_zeros
from jaxrl_lm.training._gradients import Gradient
from jaxrl_lm.training._method import Method, inputs_of
from jaxrl_lm.training._padded import Padded
from jaxrl_lm.training._plan import Plan
from jaxrl_lm.training._reader import Reader
from jaxrl_lm.training._reference_cache import ReferenceCache

Roles = Mapping[str, Params]

STREAM_WEIGHT = "stream weight"  # Among the arrays, under a name that no parameter can have.


@dataclasses.dataclass(frozen=True)
class Staged:
    """A stream's batch as it is before the step's first update."""

    method: Method  # It knows how to split these arrays into minibatches.
    packed: list[Packed]  # By minibatch.
    arrays: Arrays  # With the results of the stages.
    memory: dict[str, Any]  # The stages' new states.
    computed: set[str]  # The arrays that took a forward pass.
    weight: float


class Learner:
    """The compiled programs of one stream."""

    def __init__(self, plan: Plan, method: Method, cache: ReferenceCache) -> None:
        self.method, self._plan, self._cache = method, plan, cache
        self._whole = replicated(plan.policy.mesh)
        self._checked: dict[Any, tuple[Method, Arrays]] = {}  # By the names, shapes and dtypes of a program's batch.

        def loss(arrays: Arrays) -> jax.Array:
            return method.loss_terms(arrays)["loss"] * arrays.get(STREAM_WEIGHT, 1)

        models = {name: plan.roles[name].model for name in (method.role, *plan.roles)}
        self._reader = Reader(models, method.live_readouts, method.vocabulary, plan.config.temperature)
        self._gradient = Gradient(self._reader, method.trained, loss)
        self._loss = jax.jit(loss)
        self._measure = jax.jit(method.measure)
        self.run_stages = jax.jit(method.run_stages, out_shardings=self._whole)
        self.programs = self._gradient.programs

    def place(self, tree: Any) -> Any:
        return place(tree, self._whole)

    def key(self, purpose: Purpose, number: int) -> jax.Array:
        """A random key, on the mesh. No two streams get the same."""
        key = purpose.key(self._plan.config.seed, number)
        if self.method.stream:
            key = jax.random.fold_in(key, np.uint32(zlib.crc32(self.method.stream.encode())))
        return self.place(key)

    def read(self, params: Roles, packed: Sequence[Packed], wanted: Collection[str], step: int) -> Arrays:
        """Those of the `wanted` arrays that come from roles, for the whole batch and without gradient."""
        arrays: Arrays = {}
        method, roles = self.method, self._plan.roles
        if method.vocabulary.keys() & set(wanted):
            at = self.place(np.int32(step))
            arrays = concatenate([self._gradient.read(params, x.microbatches, at) for x in packed])
        rest = (array_names(method.roles, READOUTS) & set(wanted)) - arrays.keys()
        for role, names in by_role(rest, method.roles).items():
            holder = method.holder(role)
            model = roles.get(holder, roles[POLICY]).model
            read = functools.partial(read_all, model.decoder, model.mesh, params[holder])
            parts = [read(x.microbatches, names, self._plan.config.temperature) for x in packed]
            arrays |= {array_name(role, name): x for name, x in concatenate(parts).items()}
        return arrays

    def complete(self, arrays: Arrays) -> tuple[Method, Arrays]:
        """The method, checked against a batch, and the arrays to give it. Only a program's batches need either."""
        plan = self._plan
        if not plan.has_program:
            return self.method, arrays
        layout = tuple((name, x.shape, x.dtype) for name, x in sorted(arrays.items()))
        if layout not in self._checked:
            unset = plan.rollouts.unset_arrays(self.method.stream, arrays)
            vocab_size = plan.roles[self.method.role].model.decoder.config.vocab_size
            method, zeros = check_with_zeros(self.method, arrays, unset, vocab_size, plan.config)
            if arrays["mask"].shape[2] > (usual := plan.rollouts.programs.shape[2]):
                check_ignores_padding(method, zeros | arrays, usual)
            self._checked[layout] = method, zeros
        method, zeros = self._checked[layout]
        # An array that nothing takes would cost a compilation whenever it comes or goes.
        taken = inputs_of(method.functions) | {"mask"}
        return method, zeros | {name: x for name, x in arrays.items() if name in taken}

    def stage(self, params: Roles, memory: Mapping[str, Any], batch: Padded, step: int) -> Staged:
        """Packs a batch, reads what is needed before an update, and runs the stages from their states in `memory`."""
        method, given = self.complete(batch.arrays)
        groups, shape, cache = batch.groups, given["mask"].shape, self._cache
        if self._plan.has_program:
            groups, given = spread(groups, given, self._plan.config.minibatches)
        packed = pack_minibatches(self._plan, groups, shape)
        computed: set[str] = set()

        def read(names: set[str]) -> Arrays:
            computed.update(names)
            return self.read(params, packed, names, step)

        arrays = self.place(given) | read(method.names_before_update - cache.names)
        arrays |= self.place(cache.read(params, groups, shape, lambda: read(cache.names)))
        arrays |= {"step": self.place(np.int32(step)), "key": self.key(Purpose.STAGES, step)}
        arrays, new_memory = self.run_stages(arrays, memory)
        weight = method.weight_at(step)
        if method.stream:
            arrays[STREAM_WEIGHT] = self.place(np.float32(weight))
        return Staged(method, packed, arrays, new_memory, computed, weight)

    def differentiate(
        self, params: Roles, staged: Staged, key: jax.Array, index: int, meanwhile: Callable[[], None]
    ) -> tuple[Roles, jax.Array | None, Arrays]:
        """The weighted gradient by role, the weighted loss and the readouts, for the minibatch `index`.

        A minibatch of filler, or one with a weight of 0, has no gradient and no loss: with a gradient of 0, momentum
        and weight decay would still move the weights. `meanwhile` is work for the host while the devices are busy.
        """
        minibatch = staged.packed[index]
        part = staged.method.minibatch(staged.arrays | {"key": key}, index, len(staged.packed))
        if not minibatch.tokens:
            return {}, None, self._gradient.no_readouts(part["mask"])
        if not staged.weight:
            return {}, None, self._gradient.read(params, minibatch.microbatches, part["step"])
        grads, readouts = self._gradient(params, minibatch, part, meanwhile)
        return grads, self._loss(part | readouts), readouts

    def with_kl(self, values: Mapping[str, float], batch: Padded, step: int) -> dict[str, float]:
        """The logged values with `kl`, if a program's episodes are such that `log_ratio` estimates it."""
        plan = self._plan
        may_estimate = plan.has_program and "log_ratio" in values and "pick" not in plan.method.selection
        if may_estimate and batch.is_sampled_by(self.method.role, plan.config.temperature, step):
            return {"kl": values["log_ratio"], **values}
        return dict(values)

    def measure(self, staged: Staged, key: jax.Array, readouts: Sequence[Arrays]) -> Arrays:
        """The loss and the metrics of the whole batch, given the readouts of each minibatch."""
        return self._measure(staged.arrays | {"key": key} | concatenate(readouts))


def concatenate(parts: Sequence[Arrays]) -> Arrays:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *x: jnp.concatenate(x), *parts)
