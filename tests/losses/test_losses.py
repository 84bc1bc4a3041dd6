import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_lm import losses, metrics, rewards

LOGP = jnp.array([[[-1.0, -1, -1, -1], [-3, -2, -jnp.inf, -jnp.inf]]])
REF = jnp.array([[[-2.0, -2, -2, -2], [-2, -2, -jnp.inf, -jnp.inf]]])
MASK = jnp.isfinite(LOGP)
FIRST_WINS = jnp.array([[[0.5, 1], [0, 0.5]]])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(("length_normalize", "margin", "lengths"), [(False, 4 + 1, (1, 1)), (True, 1 + 0.5, (4, 2))])
def test_dpo_value_and_gradient_by_hand(length_normalize, margin, lengths):
    value, gradient = jax.value_and_grad(losses.dpo)(LOGP, REF, MASK, beta=0.5, length_normalize=length_normalize)
    assert value == pytest.approx(-np.log(sigmoid(0.5 * margin)), abs=1e-6)
    slope = 0.5 * sigmoid(-0.5 * margin)
    np.testing.assert_allclose(
        gradient[0], MASK[0] * np.array([[-slope / lengths[0]], [slope / lengths[1]]]), atol=1e-6
    )


@pytest.mark.parametrize(
    ("reduction", "expected"), [("token_mean", 9 / 6), ("length_mean", (1 + 2.5) / 2), ("episode_sum", (4 + 5) / 2)]
)
def test_sft_by_hand(reduction, expected):
    assert losses.sft(LOGP, MASK, reduction=reduction) == pytest.approx(expected)


def test_filler_and_half_pairs_count_nowhere():
    mask = jnp.concatenate([MASK, MASK & False, MASK.at[:, 1].set(False)])
    logp, ref = (jnp.tile(x, (3, 1, 1)) for x in (LOGP, REF))
    preference = jnp.tile(FIRST_WINS, (3, 1, 1))
    assert losses.dpo(logp, ref, mask) == pytest.approx(float(losses.dpo(LOGP, REF, MASK)))
    assert losses.online_dpo(logp, ref, preference, mask) == pytest.approx(float(losses.dpo(LOGP, REF, MASK)))
    assert metrics.pairs(logp, preference, mask, ref) == metrics.pairs(LOGP, FIRST_WINS, MASK, REF)


def test_dpo_refuses_a_group_that_is_not_a_pair():
    with pytest.raises(AssertionError):
        losses.dpo(jnp.zeros((1, 3, 2)), jnp.zeros((1, 3, 2)), jnp.ones((1, 3, 2), bool))


def test_online_dpo_on_bradley_terry_labels_finds_the_exact_optimum():
    reward, ref = jnp.array([1.0, -0.5, 0.2, 0.0])[None, :, None], jnp.log(jnp.array([0.1, 0.4, 0.3, 0.2]))
    mask = jnp.ones((1, 4, 1), bool)
    preference = rewards.bradley_terry(reward, mask, scale=2.0)

    def loss(logits):
        return losses.online_dpo(
            jax.nn.log_softmax(logits)[None, :, None], ref[None, :, None], preference, mask, beta=1.5
        )

    logits = jax.lax.fori_loop(0, 2000, lambda _, x: x - jax.grad(loss)(x), ref)
    optimum = np.exp(ref + 2.0 * reward.ravel() / 1.5)
    np.testing.assert_allclose(jax.nn.softmax(logits), optimum / optimum.sum(), atol=1e-5)


def test_hard_preference_splits_ties():
    reward = jnp.array([2.0, 1, 1])[None, :, None]
    expected = [[0.5, 1, 1], [0, 0.5, 0.5], [0, 0.5, 0.5]]
    np.testing.assert_array_equal(rewards.hard_preference(reward, jnp.ones((1, 3, 1), bool))[0], expected)
