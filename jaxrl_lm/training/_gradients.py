"""The exact gradient of a loss over the whole batch, accumulated one microbatch at a time.

The loss is always called on whole `[B, G, T]` arrays in which only the current microbatch carries gradient. If the
derivative at one microbatch does not depend on the readouts of the others, zeros can stand in for those. If it does,
a forward pass fills them in first: where a group is split once the loss has coupled episodes, and everywhere once it
has coupled groups. Memory does not grow with the number of microbatches.
"""

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl_lm.models import Params, combine_params, trainable_params
from jaxrl_lm.runtime import (
    ActionIndex,
    Batch,
    DeduplicatingJit,
    Packed,
    compiler_options,
    microbatch_mask,
    replicated,
    shardings_of,
    sum_results,
    wait_for_memory,
)
from jaxrl_lm.training._binding import Arrays
from jaxrl_lm.training._reader import Reader

Roles = Mapping[str, Params]


class Coupling(enum.IntEnum):
    """What a loss has been seen to tie together, and so which microbatches are read before the gradient."""

    NOTHING = 0  # None.
    EPISODES = 1  # Those that hold a part of some group.
    GROUPS = 2  # All.

    def reads_first(self, packed: Packed) -> list[bool]:
        if self is Coupling.GROUPS and len(packed.buckets) > 1:
            return [True] * len(packed.buckets)
        return [self is Coupling.EPISODES and x for x in packed.is_partial]


class Gradient:
    """Differentiates `loss(arrays)` with respect to the `trained` roles, through the arrays that `reader` gives."""

    def __init__(self, reader: Reader, trained: Collection[str], loss: Callable[[Arrays], jax.Array]) -> None:
        self._roles = list(reader.readouts)
        self._mesh = mesh = reader.models[self._roles[0]].mesh
        self._read = DeduplicatingJit(reader.__call__, compiler_options=compiler_options(mesh))
        # Only a shortcut: the result is the same bit for bit whatever it is, so it is not checkpointed.
        self._coupling = Coupling.NOTHING
        names, shapes = reader.names, {role: trainable_params(reader.models[role].params) for role in trained}
        layout, whole = shardings_of(shapes), replicated(mesh)

        def zeros(mask: jax.Array) -> Arrays:
            return reader.zeros(mask.shape)

        def accumulate(params: dict[str, Params], total: Roles, batch: Batch, arrays: Arrays, known: Arrays) -> Any:
            def objective(moving: dict[str, Params]) -> tuple[jax.Array, Arrays]:
                live = reader(params | {x: combine_params(params[x], moving[x]) for x in moving}, batch, arrays["step"])
                return loss(arrays | _select(microbatch_mask(mesh, batch), live, known)), live

            grads, live = jax.grad(objective, has_aux=True)({role: trainable_params(params[role]) for role in trained})
            return optax.tree.add(total, grads), live

        def derivative(arrays: Arrays, values: Arrays, seen: jax.Array) -> Arrays:
            return jax.grad(lambda x: loss(arrays | x))(_select(seen, values, zeros(seen)))

        def with_span(seen: jax.Array, index: ActionIndex, span: jax.Array) -> tuple[jax.Array, jax.Array]:
            own = index.between(mesh, span[0], span[1])
            return own, seen | own

        def same_where(where: jax.Array, a: Arrays, b: Arrays) -> jax.Array:
            return jnp.stack([jnp.all((a[name] == b[name]) | ~_along(where, a[name])) for name in names]).all()

        self._no_gradient = jax.jit(lambda: optax.tree.zeros_like(shapes), out_shardings=layout)
        self.no_readouts = jax.jit(zeros, out_shardings=whole)
        self._accumulate = DeduplicatingJit(
            accumulate, donate_argnums=1, out_shardings=(layout, whole), compiler_options=compiler_options(mesh)
        )
        self._derivative, self._same_where = jax.jit(derivative), jax.jit(same_where)
        self._with_span = jax.jit(with_span, out_shardings=whole)
        self.programs: dict[str, Any] = {"forward": self._read, "gradient": self._accumulate}

    def read(self, params: Roles, batches: Sequence[Batch], step: Any) -> Arrays:
        """The reader's arrays without a gradient."""
        own = {role: params[role] for role in self._roles}
        return sum_results(self._mesh, lambda batch: self._read(own, batch, step), batches)

    def __call__(
        self, params: Roles, packed: Packed, arrays: Arrays, meanwhile: Callable[[], None] = lambda: None
    ) -> tuple[Roles, Arrays]:
        """The gradient of each trained role's trainable leaves, and the assembled readouts.

        `meanwhile` is work for the host. It is called once the devices have theirs, before anything waits for them.
        """
        params = {role: params[role] for role in self._roles}
        tried = self._coupling.reads_first(packed)
        grads, values = self._sum(params, packed, arrays, tried)
        meanwhile()
        if len(tried) == 1 or self._zeros_are_harmless(packed, arrays, values, tried):
            return grads, values
        del grads
        split = Coupling.EPISODES.reads_first(packed)
        is_enough = split != tried and self._zeros_are_harmless(packed, arrays, values, split)
        self._coupling = Coupling.EPISODES if is_enough else Coupling.GROUPS
        del values
        return self._sum(params, packed, arrays, self._coupling.reads_first(packed))

    def _sum(self, params: Roles, packed: Packed, arrays: Arrays, read_first: list[bool]) -> tuple[Roles, Arrays]:
        first = packed.chosen(read_first)
        known = self.read(params, first, arrays["step"]) if first else self.no_readouts(arrays["mask"])
        grads, values = self._no_gradient(), self.no_readouts(arrays["mask"])
        for batch in packed.microbatches:  # The host builds each while the devices work on the one before.
            wait_for_memory(self._mesh, (grads, arrays, known))
            grads, live = self._accumulate(params, grads, batch, arrays, known)
            values = optax.tree.add(values, live)
            del live
        return grads, values

    def _zeros_are_harmless(self, packed: Packed, arrays: Arrays, values: Arrays, read_first: list[bool]) -> bool:
        """Whether each microbatch gets its true derivative, with zeros for all others that are not read first.

        This compares values, so it sees coupling behind `stop_gradient`, and it is done on every batch, so it sees
        coupling that only some data brings out. One program computes both sides, so no tolerance is needed.
        """
        if all(read_first):
            return True
        known, _ = self._with_span(arrays["mask"], packed.index, np.zeros(2, np.int32))  # False everywhere.
        true, spans = self._derivative(arrays, values, ~known), np.array(packed.spans, np.int32)
        for span in spans[read_first]:
            _, known = jax.block_until_ready(self._with_span(known, packed.index, span))
        for span in spans:
            own, seen = self._with_span(known, packed.index, span)
            if not self._same_where(own, true, self._derivative(arrays, values, seen)):
                return False
        return True


def _select(where: jax.Array, inside: Arrays, outside: Arrays) -> Arrays:
    return {name: jnp.where(_along(where, x), x, outside[name]) for name, x in inside.items()}


def _along(mask: jax.Array, x: jax.Array) -> jax.Array:
    """A `[B, G, T]` mask, made to broadcast over any further axis of `x`."""
    return jnp.expand_dims(mask, tuple(range(mask.ndim, x.ndim)))
