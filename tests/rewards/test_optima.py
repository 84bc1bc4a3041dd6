"""Where each reward takes a policy that is small enough to solve."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from scipy.special import expit, logsumexp, softmax

from jaxrl_lm import advantages, losses, rewards

pytestmark = pytest.mark.usefixtures("float64")
COUNTS, SCORES, BETA = np.array([1, 2, 3, 4]), np.array([1.5, -1.0, 0.5, 0.0]), 0.5
REF, MASK = COUNTS / 10, np.ones((1, 4, 1), bool)


def ascend(stage, state=(), steps=400, rate=0.5, beta=BETA):
    """The policies of a bandit under exact natural-gradient steps. `stage` gives each arm's reward and a new state."""

    def step(carry, _):
        logp, state = carry
        penalty = rewards.kl_penalty(
            0.0 * MASK, logp.reshape(MASK.shape), np.log(REF).reshape(MASK.shape), MASK, beta=beta
        )
        reward, state = stage(jnp.exp(logp), penalty, state)
        return (jax.nn.log_softmax(logp + rate * reward.ravel()), state), jnp.exp(logp)

    return np.asarray(jax.jit(lambda: jax.lax.scan(step, (jnp.log(REF), state), length=steps)[1])())


def shaped(fn, **options):
    reward = fn(SCORES.reshape(MASK.shape), np.repeat(SCORES, COUNTS)[None], MASK, **options)
    return ascend(lambda pi, penalty, state: (reward + penalty, state))[-1]


def test_par_has_the_optimum_of_ipo():
    chosen, rejected = np.indices((4, 4)).reshape(2, -1)
    weights = REF[chosen] * REF[rejected] * expit(SCORES[chosen] - SCORES[rejected])
    pairs = np.stack([chosen, rejected], -1)[:, None, :, None]

    def ipo(logits):
        one = lambda x: losses.ipo(jax.nn.log_softmax(logits)[x], jnp.log(REF)[x], jnp.ones(x.shape, bool), beta=BETA)  # noqa: E731
        return weights @ jax.vmap(one)(pairs)

    fit = scipy.optimize.minimize(jax.jit(jax.value_and_grad(ipo)), np.zeros(4), jac=True, tol=1e-12)
    np.testing.assert_allclose(shaped(rewards.par), softmax(fit.x), atol=1e-7)


def test_infalign_tilts_the_reference_by_its_own_quantiles():
    expected = softmax(np.log(REF) + np.exp(np.array([0.95, 0.1, 0.75, 0.4])) / BETA)
    np.testing.assert_allclose(shaped(rewards.infalign, tilt=1.0), expected, atol=1e-7)


def with_expectation(terms, pi):
    """Each arm as an auxiliary episode, and one own episode with the policy's mean: batch means are then exact."""
    return jnp.vstack([terms, pi @ terms])[None], jnp.ones((1, 5, 1), bool), jnp.array([[3, 3, 3, 3, 0]])


@pytest.mark.parametrize(
    ("threshold", "equality", "expected"),
    [(0.5, False, 0.5), (0, False, 0.1), (0.07, True, 0.07), (0.01, True, 1 / (1 + 9 * np.exp(0.5)))],
)
def test_a_binding_constraint_is_met_and_a_slack_one_ignored(threshold, equality, expected):
    """An equality can weigh its term by no less than -1/2 of the objective, so 0.01 is out of reach."""
    terms = np.array([[1.0], [0], [0], [0]])

    def stage(pi, penalty, state):
        penalty = jnp.pad(penalty, [(0, 0), (0, 1), (0, 0)])
        options = {"thresholds": threshold, "equality": equality, "rate": 1.0}
        reward, state = rewards.lagrangian(penalty, *with_expectation(terms, pi), state, **options)
        return reward[:, :4], state

    path = ascend(stage, rewards._comparisons._no_multipliers(1), steps=4000, beta=1.0)
    assert path[2000:, 0].mean() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("count", [1, 2])
def test_maxmin_reaches_the_policy_of_the_hardest_mixture(count):
    terms = np.stack([SCORES + 50, [-1, 0.2, 0.6, -0.3]], -1)[:, :count]
    centred = terms - REF @ terms

    def stage(pi, penalty, state):
        reward, state = rewards.maxmin(*with_expectation(terms, pi), state)
        return reward[:, :4] + penalty, state

    def logits(k):
        return np.log(REF) + centred @ ([k, 1 - k] if count == 2 else [1]) / BETA

    best = scipy.optimize.minimize_scalar(lambda k: logsumexp(logits(k)), bounds=(0, 1)).x
    pi = ascend(stage, rewards._comparisons._no_offsets(count), steps=40_000, rate=1e-3)[-1000:].mean(0)
    np.testing.assert_allclose(pi, softmax(logits(best)), atol=1e-3)
    assert np.ptp(pi @ centred) < 1e-3 < min(pi @ centred)


def test_grpo_on_a_sum_of_terms():
    terms, mask = np.random.default_rng(0).normal(size=(2, 4, 3)), np.ones((2, 4, 1), bool)
    advantage = jax.jit(lambda weights: advantages.grpo(rewards.weighted_sum(terms, mask, weights=weights), mask))
    single = (terms[..., 1] - terms[..., 1].mean(-1, keepdims=True)) / terms[..., 1].std(-1, ddof=1, keepdims=True)
    np.testing.assert_allclose(advantage([0.0, 1.0, 0.0])[..., 0], single, atol=1e-5)
    np.testing.assert_allclose(advantage([1.0, 2.0, 3.0]), advantage([5.0, 10.0, 15.0]), atol=1e-5)


def test_a_unanimous_vote_gives_no_advantage():
    assert not jax.jit(lambda x: advantages.grpo(rewards.majority_vote(x, MASK), MASK))(np.full((1, 4), 2)).any()
