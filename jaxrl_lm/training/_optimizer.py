"""The optimiser: any optax alias, with clipping and a learning-rate schedule that counts updates."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from jaxrl_lm.config import KEYS, function_name, is_number, is_same_function, load_function
from jaxrl_lm.errors import UserError, describe_failure
from jaxrl_lm.models import Params
from jaxrl_lm.runtime import replicated, with_shardings
from jaxrl_lm.training._binding import check_hyperparameters, is_schedule
from jaxrl_lm.training._optimizer_layers import ELEMENTWISE, selectors, split_layers, stack_layers


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    section: str  # Its place in the config.
    fn: Callable[..., optax.GradientTransformation]
    defaults: Mapping[str, Any]
    values: Mapping[str, Any]
    learning_rate: Callable[[Any], Any]  # Of the number of updates before this one.
    max_grad_norm: float | None
    by_layer: bool = True  # Whether it knows of layers, norms and biases, or gets the arrays as they are stored.
    first_update: int = 0  # Earlier ones change nothing.

    @property
    def _splits(self) -> bool:
        return self.by_layer and getattr(self.fn, "func", self.fn) not in ELEMENTWISE

    def _shown(self, params: Params) -> Params:
        return split_layers(params) if self._splits else params

    def _at(self, update: Any) -> optax.GradientTransformation:
        # Schedules are read here, not from a count in the optimiser's state, so that a skipped update delays nothing.
        values = {
            name: x(update) if is_number(self.defaults[name]) and is_schedule(x, self.defaults[name]) else x
            for name, x in self.values.items()
        }
        values |= selectors(self.values) if self.by_layer else {}
        return self.fn(learning_rate=self.learning_rate(update), **values)

    def init(self, params: Params) -> optax.OptState:
        return self._at(0).init(self._shown(params))

    def abstract_state(self, params: Params, mesh: Mesh) -> optax.OptState:
        """The state's shapes. An array that mirrors a parameter is sharded like it, and any other is replicated."""
        leaves = dict(jax.tree.leaves_with_path(self._shown(params)))

        def layout(path: tuple[Any, ...], x: jax.ShapeDtypeStruct) -> Any:
            mirrored = (leaves.get(path[start:]) for start in range(len(path)))
            return next((p.sharding for p in mirrored if p is not None and p.shape == x.shape), replicated(mesh))

        shapes = jax.eval_shape(self.init, params)
        return with_shardings(shapes, jax.tree.map_with_path(layout, shapes))

    def apply(
        self, params: Params, state: optax.OptState, grads: Params, loss: jax.Array, update: jax.Array
    ) -> tuple[Params, optax.OptState, dict[str, jax.Array]]:
        """One update. If the loss, the gradient or the learning rate is not finite, nothing changes."""
        norm, rate = optax.tree.norm(grads), jnp.asarray(self.learning_rate(update), jnp.float32)
        finite = jnp.isfinite(norm) & jnp.isfinite(loss) & jnp.isfinite(rate)
        if self.max_grad_norm is not None:
            grads = optax.tree.scale(self.max_grad_norm / jnp.maximum(norm, self.max_grad_norm), grads)
        changes, new_state = self._at(update).update(self._shown(grads), state, self._shown(params))
        changes = stack_layers(changes) if self._splits else changes
        begun, new = update >= self.first_update, (optax.apply_updates(params, changes), new_state)
        params, state = optax.tree.where(finite & begun, new, (params, state))
        return (
            params,
            state,
            {
                "grad_norm": norm,
                "learning_rate": jnp.where(begun, rate, 0),
                "finite": finite,
                "healthy": jnp.isfinite(optax.tree.norm(params)),
            },
        )


def role_settings(config: ConfigDict, role: str) -> ConfigDict:
    """`optimizer`, with what `roles.ROLE.optimizer` changes. Another function starts from its own defaults."""
    given = config.roles.get(role, {}).get("optimizer", {})
    own = {key: x for key, x in given.items() if x is not None or key == "max_grad_norm"}  # There None is a value.
    is_same = "fn" not in own or is_same_function(own["fn"], config.optimizer.fn)
    kept = {key: x for key, x in config.optimizer.items() if is_same or f"optimizer.{key}" in KEYS}
    return ConfigDict(kept | own, type_safe=False)


def build_optimizer(config: ConfigDict, updates: int, params: Params, section: str = "optimizer") -> Optimizer:
    """The optimiser with these settings for a run of `updates` updates, tried on the shapes of `params`."""
    spec = config.fn or functools.partial(optax.adamw, weight_decay=0.0)
    fn, name = load_function(spec, f"{section}.fn"), function_name(spec)
    parameters = inspect.signature(fn).parameters
    if "learning_rate" not in parameters:
        raise UserError(f"{section}.fn ({name}) must take learning_rate, as optax.adam does.")
    defaults = {
        key: p.default
        for key, p in parameters.items()
        if key != "learning_rate" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    given = {key: x for key, x in config.items() if f"optimizer.{key}" not in KEYS}
    values = check_hyperparameters(section, name, defaults, given)
    optimizer = Optimizer(
        section, fn, defaults, values, learning_rate(config, updates), config.max_grad_norm, config.by_layer
    )
    try:
        jax.eval_shape(lambda p: optimizer.apply(p, optimizer.init(p), p, jnp.zeros(()), jnp.int32(0)), params)
    except Exception as error:
        raise UserError(f"The optimiser ({name}) raised {describe_failure(error)}") from error
    return optimizer


def learning_rate(config: ConfigDict, updates: int) -> Callable[[Any], Any]:
    """Rises from 0 to its peak over the warm-up. A decay reaches 0 when the last update is done."""
    peak = config.learning_rate
    if callable(peak):
        return peak
    warmup = round(config.warmup_fraction * updates)
    rest = max(updates - warmup, 1)
    after = {
        "constant": optax.constant_schedule(peak),
        "linear": optax.linear_schedule(peak, 0.0, rest),
        "cosine": optax.cosine_decay_schedule(peak, rest),
    }[config.schedule]
    return optax.join_schedules([optax.linear_schedule(0.0, peak, warmup), after], [warmup]) if warmup else after
