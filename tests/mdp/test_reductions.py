import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_lm import mdp

# Two groups and one of filler. The second group has a filler episode.
MASK = jnp.array([[[1, 0, 0], [1, 1, 1]], [[1, 1, 0], [0, 0, 0]], [[0, 0, 0], [0, 0, 0]]], bool)
X = jnp.where(MASK, jnp.array([[[4.0, 0, 0], [1, 2, 3]], [[5, 7, 0], [0, 0, 0]], [[0, 0, 0], [0, 0, 0]]]), jnp.nan)


def test_reductions_by_hand():
    np.testing.assert_array_equal(mdp.masked_sum(X, MASK), [[4, 6], [12, 0], [0, 0]])
    np.testing.assert_array_equal(mdp.masked_mean(X, MASK), [[4, 2], [6, 0], [0, 0]])
    assert mdp.token_mean(X, MASK) == pytest.approx(22 / 6)
    assert mdp.episode_mean(jnp.array([[1.0, 2], [6, jnp.inf], [9, 9]]), MASK) == 3
    assert mdp.group_mean(jnp.array([1.0, 2, jnp.nan]), MASK) == 1.5


def test_gradient_is_the_weight_of_each_real_action():
    np.testing.assert_allclose(jax.grad(mdp.token_mean)(X, MASK), MASK / 6)


def test_a_mean_over_nothing_is_zero():
    assert mdp.token_mean(X, MASK & False) == 0


def test_a_wrong_shape_is_refused_rather_than_broadcast():
    with pytest.raises(AssertionError):
        mdp.group_mean(jnp.ones((3, 2)), MASK)
    with pytest.raises(AssertionError):
        mdp.masked_sum(jnp.ones((3, 2, 1)), MASK)
