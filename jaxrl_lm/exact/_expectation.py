"""The exact expected gradient of a loss: the limit of its gradient on ever larger batches.

Losses take no sample weights, so each possible group is a batch of its own, and the weights are applied outside.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxrl_lm.errors import UserError
from jaxrl_lm.exact._tabular import Tables, TabularLoss, first_tables
from jaxrl_lm.signatures import checked_indices

_MAX_WORK = 5_000_000  # Groups times table entries.
_QUICK = {"xla_backend_optimization_level": 0}  # The programs are tiny, so most of the time goes into compiling them.


class ExpectedGradient:
    """A function of those table entries that the loss trains, as one vector. Use it with float64 switched on."""

    def __init__(self, loss: TabularLoss, group_size: int) -> None:
        mdp, self._loss = loss.mdp, loss
        if group_size > 32 or len(mdp.sequences) ** group_size * mdp.reward.size > _MAX_WORK:
            raise UserError(
                "This problem has too many groups to enumerate. Lower group_size, the horizon or the tokens."
            )
        self._groups = np.array(list(itertools.product(range(len(mdp.sequences)), repeat=group_size)))
        start, self._unravel = ravel_pytree(first_tables(mdp))
        self._all = np.asarray(start)

        def expected(entries: jax.Array, weights: jax.Array, sampled: jax.Array) -> jax.Array:
            tables = self._unravel(entries)
            weights *= jnp.exp(sampled * loss.log_sampling_weights(tables, self._groups))
            return weights @ jax.vmap(lambda group: loss(tables, group[None]))(self._groups) / weights.sum()

        self._gradient = jax.jit(jax.value_and_grad(expected), compiler_options=_QUICK)
        somewhere = self._all + np.random.default_rng(0).normal(0, 0.3, len(self._all))
        with checked_indices():
            self._weights = self._reduction_weights(somewhere)
        gradients = self._unravel(self._gradient(somewhere, self._weights, 1.0)[1])
        trained = {name: np.full(x.shape, name == "logits" or np.any(np.asarray(x))) for name, x in gradients.items()}
        self._trained = np.flatnonzero(ravel_pytree(trained)[0])
        self.start = self._all[self._trained]

    def __call__(self, entries: np.ndarray) -> np.ndarray:
        return np.asarray(self._gradient(self._fill(entries), self._weights, 1.0)[1])[self._trained]

    def loss(self, entries: np.ndarray) -> float:
        return float(self._gradient(self._fill(entries), self._weights, 1.0)[0])

    def tables(self, entries: np.ndarray) -> Tables:
        return jax.tree.map(np.asarray, self._unravel(jnp.asarray(self._fill(entries))))

    def _fill(self, entries: np.ndarray) -> np.ndarray:
        filled = self._all.copy()
        filled[self._trained] = entries
        return filled

    def _reduction_weights(self, entries: np.ndarray) -> np.ndarray:
        """What each group weighs in a batch: 1 in a mean over groups or episodes, its tokens in a mean over tokens.

        The gradient of a real batch tells which. It also shows coupling behind a `stop_gradient`, as the value may not.
        """
        count = len(self._groups)
        batch = np.random.default_rng(1).permutation(count)[:32]
        together = jax.value_and_grad(lambda x: self._loss(self._unravel(x), self._groups[batch]))
        value, wanted = jax.device_get(jax.jit(together, compiler_options=_QUICK)(entries))
        if not np.isfinite([value, *wanted]).all():
            raise UserError("The loss or its gradient is not finite. Look for a division by zero under a false mask.")
        tokens = self._loss.mdp.mask.sum(-1)[self._groups].sum(-1)
        for weights in (np.ones(count), tokens.astype(float)):
            apart = np.asarray(self._gradient(entries, weights * np.isin(np.arange(count), batch), 0.0)[1])
            if np.allclose(
                apart * np.linalg.norm(wanted), wanted * np.linalg.norm(apart), 0, 1e-8 * abs(apart @ wanted)
            ):
                return weights
        raise UserError(
            "The loss of a batch is no mean over its groups, so it has no exact expectation here. It couples "
            "groups (through a batch mean, say), or it adds a mean over tokens to a mean over episodes."
        )
