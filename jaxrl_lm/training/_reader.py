"""One pure function from the parameters of several roles and a microbatch to named arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_lm.errors import UserError
from jaxrl_lm.models import Params
from jaxrl_lm.runtime import READOUTS, Batch, Model, read_together
from jaxrl_lm.training._binding import HIDDEN, Arrays, Bound, array_name


@dataclasses.dataclass(frozen=True, eq=False)
class Reader:
    models: Mapping[str, Model]  # By role. The first is the one whose tokens are read.
    readouts: Mapping[str, tuple[str, ...]]  # By role, with the wide outputs that the functions take.
    vocabulary: Mapping[str, Bound] = dataclasses.field(default_factory=dict)
    temperature: float = 1.0

    @property
    def names(self) -> list[str]:
        """The arrays that it gives."""
        own = [array_name(role, x) for role, readouts in self.readouts.items() for x in readouts if x in READOUTS]
        return [*own, *self.vocabulary]

    def zeros(self, shape: tuple[int, ...]) -> Arrays:
        """Zeros in place of each of its arrays, for a batch of `[B, G, T]` actions."""
        widths = {array_name(role, HIDDEN): (model.decoder.config.width,) for role, model in self.models.items()}
        return {name: jnp.zeros(shape + widths.get(name, ())) for name in self.names}

    def __call__(self, params: Mapping[str, Params], batch: Batch, step: Any) -> Arrays:
        policy = next(iter(self.models.values()))

        def joint(wide: Mapping[str, Mapping[str, jax.Array]], action: jax.Array) -> Arrays:
            # Another model's vocabulary may be padded further than the policy's.
            size = policy.decoder.config.vocab_size
            arrays = {name: x[..., :size] for name, x in _by_name(wide).items()} | {"action": action, "step": step}
            return {name: per_action(function, arrays) for name, function in self.vocabulary.items()}

        decoders = {role: model.decoder for role, model in self.models.items()}
        own, joined = read_together(decoders, policy.mesh, params, batch, self.readouts, self.temperature, joint)
        return _by_name(own) | joined


def per_action(function: Bound, arrays: Arrays) -> jax.Array:
    """Calls a function of logits."""
    result = function(arrays)
    if not isinstance(result, jax.Array) or result.shape != arrays["action"].shape:
        raise UserError(
            f"{function} must return one number per action: reduce the last axis of the logits, and no other."
        )
    return result.astype(jnp.float32)


def _by_name(arrays: Mapping[str, Mapping[str, jax.Array]]) -> Arrays:
    return {array_name(role, name): x for role, own in arrays.items() for name, x in own.items()}
