"""The multi-turn methods on a game of two turns that is small enough to enumerate.

A turn is one of the utterances `0`, `1 0` and `1 1`. The environment answers the first with a random bit.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

from jaxrl_lm import advantages, losses
from jaxrl_lm.losses import archer, bc, filtered_bc, loop, refuel
from jaxrl_lm.mdp import OWN, REPLAYED

pytestmark = pytest.mark.usefixtures("float64")

RNG = np.random.default_rng(0)
UTTERANCES = [(0,), (1, 0), (1, 1)]
ANSWER = RNG.dirichlet([2, 2], 3)  # [first utterance, bit]
R1, R2 = RNG.normal(size=(3, 2)), RNG.normal(size=(3, 2, 3))
OLD, OTHER = RNG.normal(size=(2, 7, 2))  # For each of the 7 states of a turn, the logit of a 1 at both of its tokens.
EPISODES = list(itertools.product(range(3), range(2), range(3)))


def table():
    """For each action of the 18 episodes: state, place in the turn, token, utterance, turn, reward, and mask."""
    rows = np.zeros((18, 4, 7))
    for row, (first, bit, second) in zip(rows, EPISODES, strict=True):
        turns = [(0, first, R1[first, bit]), (1 + 2 * first + bit, second, R2[first, bit, second])]
        actions = [
            (state, place, token, said, turn, reward * (place == len(UTTERANCES[said]) - 1), 1)
            for turn, (state, said, reward) in enumerate(turns)
            for place, token in enumerate(UTTERANCES[said])
        ]
        row[: len(actions)] = actions
    return *np.moveaxis(rows[..., :5], -1, 0).astype(int), rows[..., 5], rows[..., 6] > 0


STATE, PLACE, TOKEN, SAID, TURN, REWARD, MASK = table()


def logp(logits):
    return jax.nn.log_sigmoid((2 * TOKEN - 1) * logits[STATE, PLACE]) * MASK


def policy(logits):
    """`[state, utterance]`."""
    first, second = jax.nn.sigmoid(logits).T
    return jnp.stack([1 - first, first * (1 - second), first * second], -1)


def chances(logits):
    return (policy(logits)[0, :, None, None] * ANSWER[..., None] * policy(logits)[1:].reshape(3, 2, 3)).ravel()


def exact_q(logits, gamma=1.0):
    later = (policy(logits)[1:].reshape(3, 2, 3) * R2).sum(-1)
    return jnp.concatenate([(ANSWER * (R1 + gamma * later)).sum(-1)[None], R2.reshape(6, 3)])


def expected_return(logits):
    return chances(logits) @ REWARD.sum(-1)


def minimize(objective, start):
    both = jax.jit(jax.value_and_grad(lambda x: objective(x.reshape(start.shape))))
    found = scipy.optimize.minimize(both, start.ravel(), jac=True, method="BFGS", options={"gtol": 1e-11})
    return found.x.reshape(start.shape)


@pytest.mark.parametrize("threshold", [None, -0.5])
def test_cloning_gives_the_frequencies_of_the_episodes_that_are_kept(threshold):
    def objective(logits):
        if threshold is None:
            return bc(logp(logits)[rows, None], MASK[rows, None])
        return filtered_bc(logp(logits)[rows, None], REWARD[rows, None], MASK[rows, None], threshold=threshold)

    rows, counts = np.random.default_rng(1).integers(18, size=200), np.zeros((7, 3))
    for first, bit, second in (EPISODES[i] for i in rows if threshold is None or REWARD[i].sum() > threshold):
        counts[[0, 1 + 2 * first + bit], [first, second]] += 1
    assert (counts.sum() < 400) == (threshold is not None)
    assert_allclose(policy(minimize(objective, OLD)) * counts.sum(-1, keepdims=True), counts, atol=1e-4)


def test_loop_starts_with_the_gradient_of_rloo_and_drops_episodes_without_advantage():
    mask, old = MASK.reshape(3, 6, 4), logp(OLD).reshape(3, 6, 4)
    reward = REWARD.reshape(3, 6, 4) * np.array([1, 1, 1e-4])[:, None, None]
    total = reward.sum(-1)
    others = (total.sum(-1, keepdims=True) - total) / 5
    expected = -((total - others) / mask.sum(-1))[..., None] * mask

    def gradient(**settings):
        return jax.jit(jax.grad(lambda x: loop(x, old, advantages.rloo(reward, mask), mask, **settings)))(old)

    assert_allclose(gradient(min_advantage=0), expected / 18, atol=1e-12)
    assert_allclose(gradient(), expected * np.array([1, 1, 0])[:, None, None] / 12, atol=1e-12)
    one = np.ones((1, 1, 1))
    assert loop(one, 0 * one, one, one > 0) == pytest.approx(-1.1)


@pytest.mark.parametrize(("k", "next_k", "zeta"), [(1.0, 2.0, 0.05), (0.0, 1.0, 0.0)])
def test_empg_against_a_loop_over_turns(k, next_k, zeta):
    mask, turn = (MASK & (np.arange(18) > 0)[:, None]).reshape(3, 6, 4), TURN.reshape(3, 6, 4)
    entropy = np.where(mask, np.random.default_rng(2).uniform(1, 3, mask.shape), np.nan)
    base = np.asarray(advantages.grpo(REWARD.reshape(3, 6, 4), mask))
    turns = [(b, g, mask[b, g] & (turn[b, g] == j)) for b, g, j in np.ndindex(3, 6, 2) if mask[b, g].any()]
    h = np.array([entropy[x].mean() for x in turns])
    n = (h - h.min()) / (h.max() - h.min() + 1e-8)
    bonus = np.where(np.arange(len(n)) % 2 == 0, np.exp(-next_k * np.roll(n, -1)), 0)
    shaped = np.array([base[x][0] for x in turns]) * np.exp(-k * n) / np.exp(-k * n).mean() + zeta * bonus
    expected = np.zeros(mask.shape)
    for x, value in zip(turns, shaped - shaped.mean(), strict=True):
        expected[x] = value

    empg = jax.jit(lambda x: advantages.empg(x, entropy, turn, mask, k=k, next_k=next_k, zeta=zeta))
    actual = np.asarray(empg(base))
    assert_allclose(actual, expected, atol=1e-12)
    assert np.mean([actual[x][0] for x in turns]) == pytest.approx(0, abs=1e-12)
    if k == 0:
        assert_allclose(actual, (base - np.mean([base[x][0] for x in turns])) * mask, atol=1e-12)
    else:  # An advantage of 1 becomes g less its mean, which is 1.
        scale = np.asarray(empg(1.0 * mask) - empg(0.0 * mask))
        assert_allclose([scale[x][0] + 1 for x in turns], np.exp(-k * n) / np.exp(-k * n).mean(), atol=1e-12)


def test_poad_discounts_turns_and_not_tokens():
    reward, turn, mask, value = REWARD[None], TURN[None], MASK[None], logp(OTHER)[None]
    first, second = ((reward * (turn == j)).sum(-1, keepdims=True) for j in range(2))
    expected = np.where(turn == 0, first + 0.5 * second, second) * mask
    assert_allclose(advantages.turn_lambda_return(reward, value, turn, mask, gamma=0.5, lam=1.0), expected, atol=1e-12)
    assert abs(advantages.lambda_return(reward, value, mask, gamma=0.5, lam=1.0) - expected).max() > 0.1

    ending, one_token = (np.arange(18)[None] % 2 == 0, np.full((1, 18), 3.0)), np.arange(4) * mask
    returns = advantages.turn_lambda_return(reward, value, one_token, mask, *ending, bootstrap=True)
    assert_allclose(returns - value, advantages.gae(reward, value, mask, *ending, gamma=0.95, lam=0.95), atol=1e-12)


def test_one_solve_of_refuel_is_a_step_of_mirror_descent_on_each_turn_in_a_random_environment():
    pairs = np.array([(h, i, j) for h, i, j in np.ndindex(2, 18, 18) if h == 0 or i // 3 == j // 3])
    branch, rows = pairs[:, 0], pairs[:, 1:]
    shared = np.where(branch == 1, chances(OLD).reshape(6, 3).sum(-1)[rows[:, 0] // 3], 1)

    def objective(logits):
        arrays = logp(logits)[rows], logp(OLD)[rows], REWARD[rows], TURN[rows], branch, MASK[rows]
        each = jax.vmap(lambda *x: refuel(*x, eta=0.7))(*(x[:, None] for x in arrays))
        return each @ (chances(OLD)[rows].prod(-1) / shared)

    assert_allclose(policy(minimize(objective, OLD)), jax.nn.softmax(np.log(policy(OLD)) + 0.7 * exact_q(OLD)), 1e-6)


def test_refuel_finds_the_better_move_when_a_hidden_coin_sets_the_length():
    """Move 0 earns 1 in the game of 1 turn, and move 1 earns 2 in that of 6. So they are worth 0.5 and 1."""
    old = np.log([0.6, 0.4])
    lengths, moves = np.repeat([1, 6], 4), np.array(2 * list(np.ndindex(2, 2)))
    reward = np.where(lengths[:, None] == 1, moves == 0, 2 * moves)[..., None].astype(float)
    # The chance of the coin, of drawing the first turn, and of the two moves.
    chance = 0.5 / lengths * np.exp(old[moves].sum(-1))

    def solved(weight):
        def objective(logits):
            turn = np.zeros(reward.shape, int)
            new = jax.nn.log_softmax(logits)[moves][..., None]
            arrays = new, old[moves][..., None], reward, turn, turn[:, 0, 0], turn == 0, weight
            return jax.vmap(refuel)(*(x[:, None] for x in arrays)) @ chance

        return jax.nn.softmax(minimize(objective, old))

    assert_allclose(solved(lengths / 6), jax.nn.softmax(old + np.array([0.5, 1])), rtol=1e-6)
    assert solved(np.ones(8))[0] > 0.6


def test_refuel_with_one_turn_is_rebel():
    new, old, reward, mask = (x.reshape(6, 3, 4) for x in (logp(OTHER), logp(OLD), REWARD, MASK))
    turn = np.zeros(mask.shape, int)
    ours = jax.jit(jax.value_and_grad(lambda x: refuel(x, old, reward, turn, turn[:, 0, 0], mask, eta=2.0)))(new)
    theirs = jax.jit(jax.value_and_grad(lambda x: losses.rebel(x, old, old, reward, mask, beta=0.0, eta=2.0)))(new)
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-12), ours, theirs)


def expected_archer(logits, critic, target, weights, **settings):
    """Over pairs of a fresh and a replayed episode. A critic is `[state, Q of 3 utterances, the twin's, V]`."""

    def heads(x):  # Only a turn's last Q and first V may be read, so the others are off by 9.
        unfinished = 9 * ((PLACE == 0) & (TOKEN == 1))
        return x[STATE, SAID] + unfinished, x[STATE, 3 + SAID] + unfinished, x[STATE, 6] + 9 * PLACE

    rows, kind = np.array(list(np.ndindex(18, 18))), np.array([[OWN, REPLAYED]])
    arrays = [x[rows][:, None] for x in (logp(logits), *heads(critic), *heads(target), REWARD, TURN, MASK)]
    return jax.vmap(lambda *x: archer(*x, kind=kind, **settings))(*arrays) @ weights.ravel()


def exact_critic(logits, gamma):
    q = exact_q(logits, gamma)
    return np.concatenate([q, q, (policy(logits) * q).sum(-1, keepdims=True)], -1)


def test_archers_critic_converges_to_the_policys_values_beside_episodes_of_another():
    weights, critic = np.outer(chances(OLD), chances(OTHER)), np.random.default_rng(3).normal(size=(7, 7))
    gradient = jax.jit(jax.grad(lambda x, target: expected_archer(OLD, x, target, weights, gamma=0.9)))
    curvature = gradient(critic + 1, critic) - gradient(critic, critic)  # Each entry has a regression of its own.
    for _ in range(4):
        critic = critic - gradient(critic, critic) / curvature
    assert_allclose(critic, exact_critic(OLD, 0.9), atol=1e-9)


def test_with_an_exact_critic_archers_actor_follows_the_gradient_of_the_return():
    weights, critic = np.outer(chances(OLD), chances(OTHER)), exact_critic(OLD, 1.0)
    critic[:, 3:6] += np.random.default_rng(4).uniform(size=(7, 3))  # The smaller Q counts.
    gradient = jax.jit(jax.grad(lambda x: expected_archer(x, critic, critic, weights, gamma=1.0)))(OLD)
    assert_allclose(gradient, -jax.jit(jax.grad(expected_return))(OLD) / 2, atol=1e-12)  # A mean over two turns.


@pytest.mark.parametrize(("bootstrap", "target"), [(False, 3.0), (True, 8.0)])
def test_archer_sums_a_turns_rewards_and_bootstraps_only_when_asked(bootstrap, target):
    zeros, mask = np.zeros((1, 1, 2)), np.ones((1, 1, 2), bool)
    rest = np.array([[[1.0, 2.0]]]), zeros.astype(int), mask, np.array([[False]]), np.array([[10.0]])
    assert archer(*[zeros] * 7, *rest, gamma=0.5, bootstrap=bootstrap) == pytest.approx(2 * target**2)
