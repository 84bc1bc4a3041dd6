"""Self-play on a cyclic preference, which no reward can express."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl_lm import UserError, exact, losses, rewards
from jaxrl_lm.mdp import masked_sum
from tests import oracle
from tests.losses.test_bellman import LOGP, MASK, REF, REWARD, VALUE, R, both
from tests.losses.test_preference import assert_same
from tests.oracle import MDP, probabilities
from tests.tiny import log_softmax

pytestmark = pytest.mark.usefixtures("float64")
BETA, GAME = 0.2, exact.cyclic_preference(MDP)
check = functools.partial(exact.check, mdp=MDP, beta=BETA, preference=GAME, on_policy=True)
PREVIOUS = oracle.random_logits(4)
WINS = np.array([[0.75, 0.25], [0.5, 0.5], [0.3, 0.7]])


@pytest.mark.parametrize("beta", [0.05, BETA, 3.0])
def test_nothing_beats_the_nash_policy(beta):
    nash, ref = (
        np.exp(MDP.log_probabilities(x)) for x in (exact.solve_game(MDP, GAME, beta=beta).logits, MDP.ref_logits)
    )
    best_reply = beta * np.log(ref @ np.exp(GAME @ nash / beta))
    assert best_reply == pytest.approx(0.5 - beta * nash @ np.log(nash / ref), abs=1e-9)
    with pytest.raises(UserError, match="probabilities"):
        exact.solve_game(MDP, GAME + 0.1)


@pytest.mark.parametrize(("name", "options"), [("ipo", {}), ("inpo", {"eta": 1.0}), ("win_rate_self_play", {})])
def test_the_fixed_point_is_the_nash_policy(name, options):
    assert check(getattr(losses, name), **options).optimal


def test_a_bradley_terry_method_misses_it_and_so_does_ipo_off_policy():
    for report in (check(losses.online_dpo), check(losses.ipo, on_policy=False)):
        assert report.converged and report.kl > 1e-2
    with pytest.raises(UserError, match="takes reward"):
        check(losses.copg)


def assert_minimised_at(log_weights, loss):
    """`loss` takes the log-probabilities of all sequences as one group, each of them one action."""
    gradient = jax.grad(lambda x: loss(jax.nn.log_softmax(x)[None, :, None]))
    assert abs(gradient(log_weights)).max() < 1e-10 < 1e-4 < abs(gradient(0.9 * log_weights)).max()


def test_one_round_of_dno_and_of_inpo():
    ref, previous = MDP.log_probabilities(MDP.ref_logits), MDP.log_probabilities(PREVIOUS)
    wins, mask = GAME @ np.exp(previous), np.ones((1, len(ref), 1), bool)
    assert_minimised_at(previous + wins / 2, lambda x: losses.dno(x, previous[None, :, None], wins[None], mask, eta=2))
    pairs = np.argwhere(GAME >= 0)

    def inpo(logp):
        def one(pair):
            own = (jnp.asarray(x).ravel()[pair][None, :, None] for x in (logp, ref, previous))
            return losses.inpo(*own, jnp.asarray(GAME)[pair][:, pair][None], mask[:, :2], beta=0.5, eta=2)

        return np.exp(previous[pairs].sum(1)) @ jax.vmap(one)(pairs)

    assert_minimised_at(wins / 2 + ref / 4 + previous * 3 / 4, inpo)
    first_wins = np.tile([[0.5, 1], [0, 0.5]], (3, 1, 1))
    assert_same(
        lambda x: losses.inpo(x, REF, VALUE, first_wins, MASK, beta=0.3, eta=0.3),
        lambda x: losses.ipo(x, REF, MASK, beta=0.3),
    )


def test_the_average_of_dnos_iterates_nears_the_nash_policy_while_the_last_circles():
    game, mask = GAME[:3, :3], np.ones((1, 3, 1), bool)

    def solve_round(previous, _):
        def loss(x):
            return losses.dno(x[None, :, None], previous[None, :, None], (game @ jnp.exp(previous))[None], mask, eta=20)

        new = jax.lax.fori_loop(0, 30, lambda _, x: x - jax.grad(loss)(x) / 150, previous)
        return (jax.nn.log_softmax(new),) * 2

    path = np.exp(jax.lax.scan(solve_round, jnp.log(jnp.array([0.6, 0.3, 0.1])), length=4000)[1])
    assert abs(path.mean(0) - 1 / 3).max() < 0.02 < 0.2 < abs(path[-1] - 1 / 3).max()


def test_win_rates_count_an_episode_against_itself_and_not_against_filler():
    mask, preference = np.array([[[1], [1], [1], [0]]], bool), np.full((1, 4, 4), 9.0)
    preference[0, :3, :3] = [[0.5, 1, 0.6], [0, 0.5, 1], [0.4, 0, 0.5]]
    assert_allclose(rewards.win_rate(preference, mask), [[0.7, 0.5, 0.3, 0]])
    gradient = both(lambda x: losses.win_rate_self_play(x, x, preference, mask), 0.0 * mask)[1]
    assert_allclose(gradient.ravel(), [-0.1, 0, 0.1, 0], atol=1e-12)


def test_sppo_and_rspo_by_hand():
    def moved(x, other):
        return masked_sum(x - other, MASK)

    def sppo(x):
        return losses.sppo(x, VALUE, WINS, MASK, eta=3)

    assert_same(sppo, lambda x: ((moved(x, VALUE) - 3 * (WINS - 0.5)) ** 2).mean())
    assert losses.sppo(VALUE, VALUE, 0 * WINS + 0.5, MASK) == 0
    assert_same(lambda x: losses.rspo(x, REF, VALUE, WINS, MASK, eta=3, reverse_weight=0), sppo)
    assert_same(
        lambda x: losses.rspo(x, REF, VALUE, WINS, MASK, eta=3, forward_weight=0.1, max_log_ratio=1) - sppo(x),
        lambda x: (0.5 * moved(x, REF) ** 2 + 0.1 * jnp.exp(jnp.minimum(-moved(x, REF), 1))).sum(1).mean(),
    )
    middle = both(lambda x: losses.sppo(x, 0 * x, np.array([[0.6, 0.2, 0.7]]), x < 9), np.ones((1, 3, 1)))[1]
    assert (middle.ravel() != 0).tolist() == [False, True, True]


@pytest.mark.parametrize("forward", [0, 1])
def test_rspos_penalties_have_the_gradients_of_the_kl(forward):
    ref = oracle.logp(MDP.ref_logits)[0]

    def expected(logits):
        def one(*arrays):
            logp, ref, mask = (jnp.stack([x, x])[None] for x in arrays)
            weights = {"reverse_weight": (1 - forward) / 4, "forward_weight": forward / 2, "max_log_ratio": 99}
            return losses.rspo(logp, ref, logp, np.full((1, 2), 0.5), mask, **weights)

        return jax.lax.stop_gradient(probabilities(logits)) @ jax.vmap(one)(oracle.logp(logits)[0], ref, MDP.mask)

    def kl(logits):
        p, q = (probabilities(x) for x in (logits, MDP.ref_logits)[:: 1 - 2 * forward])
        return p @ jnp.log(p / q)

    assert_allclose(both(expected, PREVIOUS)[1], both(kl, PREVIOUS)[1], atol=1e-12)


@pytest.mark.parametrize("joint", [True, False])
def test_p3o(joint):
    def gradient(old, reward=REWARD, epsilon=1e9):
        return both(lambda x: losses.p3o(x, REF, old, reward, MASK, beta=0.3, epsilon=epsilon, joint=joint), LOGP)[1][0]

    for old in (LOGP, LOGP + VALUE / 4):
        returns, rho = R - 0.3 * (old - REF).sum(-1), np.exp((LOGP - old).sum(-1))
        expected = -((returns - returns[:, ::-1]) * rho.prod(-1, keepdims=True) / 2 / 3)[..., None] * MASK
        assert_allclose(gradient(old), expected)
        assert_allclose(gradient(old, REWARD + 7 * (np.arange(4) == 0)), expected)
    far = LOGP - MASK * np.array([[0.5], [-0.5]])  # The first episode has become much likelier, the second much less.
    first_wins = 99 * MASK * np.array([[1.0], [0]])
    assert not gradient(far, first_wins, 0.2).any() and gradient(far, -first_wins, 0.2)[MASK].all()
    assert exact.check(losses.p3o, MDP, on_policy=True, joint=joint).optimal


def test_iterated_dpo_tilts_its_previous_iterate():
    report = exact.check(losses.iterated_dpo, MDP, roles={"previous": PREVIOUS})
    assert_allclose(
        MDP.log_probabilities(report.logits), log_softmax(MDP.log_probabilities(PREVIOUS) + oracle.totals()), atol=1e-6
    )
