"""A critic that began as a classifier with untied embeddings was once stored with its unembedding."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl_lm.training import Checkpoints
from jaxrl_lm.training._step import TrainState


def state_of(params):
    return TrainState(1, 0, {"critic": params}, {"critic": optax.adamw(1e-3).init(params)}, {}, {})


def test_a_checkpoint_opens_without_an_unembedding_that_nothing_reads(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrl_lm.training._checkpoints.checksum_tree", lambda tree: "")  # Format 1 has none.
    used = {"embedding": jnp.arange(3.0)}
    with Checkpoints(tmp_path, keep=1) as checkpoints:
        checkpoints.save(state_of(used | {"unembedding": jnp.ones(3)}))
        checkpoints.wait()
        restored = checkpoints.restore(1, state_of(jax.tree.map(jnp.zeros_like, used)), {})
    expected = state_of(used)
    jax.tree.map(np.testing.assert_array_equal, restored.params, expected.params)
    jax.tree.map(np.testing.assert_array_equal, restored.optimizer, expected.optimizer)
