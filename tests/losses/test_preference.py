"""The offline preference losses: identities, hand calculations and minimisers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import sigmoid
from numpy.testing import assert_allclose

from jaxrl_lm import exact, losses, vocabulary
from jaxrl_lm.mdp import masked_sum
from tests import oracle
from tests.losses.test_bellman import LOGP, MASK, PARTITION, REF, VALUE, D, both
from tests.oracle import BETA, MDP

pytestmark = pytest.mark.usefixtures("float64")
check = functools.partial(exact.check, mdp=MDP, beta=BETA)
ONE = np.ones((1, 2, 1), bool)


def nls(x):
    return jnp.logaddexp(0, -x)


def assert_same(first, second, *arguments):
    jax.tree.map(
        functools.partial(assert_allclose, atol=1e-12), *(both(f, *arguments or [LOGP]) for f in (first, second))
    )


def dpo(logp, ref=REF, mask=MASK, **options):
    return losses.dpo(logp, ref, mask, **options)


def flipped(logp):
    return losses.dpo(logp[:, ::-1], REF[:, ::-1], MASK[:, ::-1])


def slope(loss, margin, *arrays, **options):
    """Of a loss on one pair, where `beta h` is `margin`."""
    return jax.grad(lambda h: loss(jnp.array([[[h], [0]]]), 0.0 * ONE, *arrays, ONE, beta=1, **options))(margin)


def test_smoothing_and_soft_labels():
    assert_same(lambda x: losses.cdpo(x, REF, MASK, label_smoothing=0.2), lambda x: 0.8 * dpo(x) + 0.2 * flipped(x))
    assert_same(lambda x: losses.soft_dpo(x, REF, np.full(3, 0.3), MASK), lambda x: 0.3 * dpo(x) + 0.7 * flipped(x))
    assert abs(slope(losses.cdpo, np.log(4), label_smoothing=0.2)) < 1e-12
    assert abs(slope(losses.soft_dpo, np.log(3 / 7), np.array([0.3]))) < 1e-12
    assert np.isnan(losses.soft_dpo(LOGP, REF, np.full(3, 70.0), MASK))
    assert slope(losses.dpo, 20.0) < 0 and slope(losses.ipo, 0.5) == 0, "on one-sided labels only IPO stops"
    assert check(losses.soft_dpo, stages={"data_probability": lambda preference: preference[:, 0, 1]}).optimal
    with pytest.raises(ValueError, match=r"below 0\.5"):
        losses.robust_dpo(LOGP, REF, MASK, label_smoothing=0.5)


def test_discopop_falls_with_the_margin_everywhere_unlike_at_its_authors_tau():
    assert slope(losses.discopop, 0.0) == pytest.approx((1 - np.log(2)) / (4 * 0.2) - 0.75)
    assert (jax.vmap(lambda x: slope(losses.discopop, x))(jnp.linspace(-10, 10, 2001)) < 0).all()
    assert slope(losses.discopop, 0.0, tau=0.05) == pytest.approx((1 - np.log(2)) / (4 * 0.05) - 0.75)
    assert slope(losses.discopop, 0.0, tau=0.1) > 0 > slope(losses.discopop, 0.0, tau=0.11)


@pytest.mark.parametrize(("token", "weight"), [(0, 1), (1, 4 / 9)])
def test_a_pair_weighs_at_most_one_in_wpo(token, weight):
    pi = np.array([1 / 2, 1 / 4, 1 / 4])  # An episode weighs 4/3 or 2/3.
    logp, collision = np.log(pi[token]) * ONE, -np.log(pi @ pi) * ONE
    value, gradient = both(lambda x: losses.wpo(x, logp, collision, ONE), logp)
    assert value == pytest.approx(weight * np.log(2))
    assert_allclose(jax.tree.leaves(gradient)[0].ravel(), weight * np.array([-0.05, 0.05]))
    assert losses.wpo(logp, logp, collision, ONE, cap=False) == pytest.approx((pi[token] * 8 / 3) ** 2 * np.log(2))


def test_the_alpha_of_f_dpo_is_the_papers():
    def loss(x, **options):
        return losses.alpha_dpo(x, 0 * x, ONE, beta=1, **options)

    moved, margin = np.array([[[1.0], [0]]]), (1 - np.exp(-0.1)) / 0.1
    assert loss(moved, alpha=0.1) == pytest.approx(0.3265, abs=5e-5)
    assert_allclose(jax.grad(loss)(moved, alpha=0.1).ravel(), sigmoid(-margin) * np.array([-np.exp(-0.1), 1]))
    assert loss(moved, alpha=0.9, convention="trl") == pytest.approx(float(nls(margin)))
    assert_same(lambda x: losses.alpha_dpo(x, REF, MASK, alpha=0), dpo)
    with pytest.raises(ValueError, match="paper or trl"):
        loss(moved, convention="TRL")


def test_robust_dpo_undoes_flips_and_cdpo_does_not():
    def noisy(loss):
        def expected(logp, ref_logp, mask, *, beta=0.1):
            one = functools.partial(loss, beta=beta, label_smoothing=0.3)
            return 0.7 * one(logp, ref_logp, mask) + 0.3 * one(logp[:, ::-1], ref_logp[:, ::-1], mask[:, ::-1])

        return expected

    assert_same(lambda x: noisy(losses.robust_dpo)(x, REF, MASK), dpo)
    assert check(noisy(losses.robust_dpo)).optimal and check(noisy(losses.cdpo)).kl > 1e-2


def assert_tilts_the_reference(report, tilt):
    expected = oracle.probabilities(MDP.ref_logits) * np.exp(tilt / BETA)
    assert_allclose(oracle.probabilities(report.logits), expected / expected.sum(), atol=1e-7)


def test_ipo_follows_the_win_rate_against_the_data():
    wins = sigmoid(oracle.totals()[:, None] - oracle.totals()) @ oracle.probabilities(MDP.ref_logits)
    assert_tilts_the_reference(check(losses.ipo), wins)


def test_a_weight_that_depends_on_the_winner_moves_the_optimum():
    report = check(losses.sem_dpo, stages={"data_similarity": lambda mask: mask[:, 0].sum(-1) / 3}, alpha=2.0)
    assert_tilts_the_reference(report, oracle.totals() - 2 * (1 - MDP.mask.sum(-1) / 3))
    assert_same(lambda x: losses.sem_dpo(x, REF, np.zeros(3), MASK, alpha=0), dpo)


def test_losses_without_a_reference():
    zero, full, short = 0 * REF, MASK | True, -abs(LOGP)
    assert_same(
        lambda x: 0.5 * losses.slic(x, MASK, margin=2, sft_weight=0), lambda x: losses.rso(x, zero, MASK, beta=0.5)
    )
    assert_same(
        lambda x: losses.slic(x, MASK, margin=-99, sft_weight=0.3), lambda x: -0.3 * masked_sum(x, MASK)[:, 0].mean()
    )
    assert_same(lambda x: losses.simpo(x, full, margin=0), lambda x: dpo(x, zero, full, beta=2 / 4))
    assert_same(lambda x: losses.simpo(x.repeat(2, -1), MASK.repeat(2, -1)), lambda x: losses.simpo(x, MASK))
    assert_same(lambda x: losses.alphapo(x, MASK, alpha=0), lambda x: losses.simpo(x, MASK))
    assert_same(lambda x: losses.orpo(x, MASK, lam=0), lambda x: losses.sft(x[:, :1], MASK[:, :1]), short)
    assert_same(
        lambda x: losses.orpo(x, MASK) - losses.chosen_sft(x, MASK),
        lambda x: 0.1 * losses.simpo(x, MASK, beta=1, margin=0),
        short - 40,
    )
    assert np.isfinite(both(lambda x: losses.orpo(x, MASK), zero)[1]).all()
    assert_same(lambda x: losses.cpo(x, MASK, sft_weight=0), lambda x: dpo(x, zero))
    assert check(losses.cpo, sft_weight=0, reference=False).optimal


@pytest.mark.parametrize(("mismatched", "baseline"), [(0, 0), (-3, 0), (3, 3)])
def test_kto_by_hand(mismatched, baseline):
    logp, kind = np.array([[[0.0], [mismatched]]] * 2), np.array([[0, 1]] * 2)
    options = {"beta": 0.5, "desirable_weight": 2.0, "undesirable_weight": 3.0}
    value, gradient = both(lambda x: losses.kto(x, 0 * logp, kind, logp < 9, np.array([1.0, 0]), **options), logp)
    low = sigmoid(-0.5 * baseline)
    assert value == pytest.approx((2 * (1 - low) + 3 * low) / 2)
    assert_allclose(gradient[0, ..., 0], np.array([[-2, 0], [3, 0]]) * 0.5 * low * (1 - low) / 2)


def test_unpaired_losses_take_pairs_as_they_are():
    assert_same(lambda x: 2 * losses.apo_zero_unpaired(x, REF, MASK), lambda x: losses.apo_zero(x, REF, MASK))
    with pytest.raises(ValueError, match="need a column label"):
        losses.apo_zero_unpaired(LOGP[:, :1], REF[:, :1], MASK[:, :1])


def test_tdpo():
    assert_same(lambda x: losses.tdpo(x, REF, VALUE, MASK, alpha=0), dpo)
    first, second = (
        both(lambda x, k, on=on: losses.tdpo(x, REF, k, MASK, alpha=1, freeze_chosen=on), LOGP, VALUE)
        for on in (False, True)
    )
    margin = 0.1 * np.subtract(*(D + VALUE.sum(-1)).T)
    assert first[0] == second[0] == pytest.approx(float(nls(margin).mean()))
    assert_allclose(first[1], [0.1 * sigmoid(-margin)[:, None, None] * np.array([[-1], [1]]) * MASK / 3] * 2)
    assert_allclose(second[1], [first[1][0], first[1][1] * np.array([[0], [1]])])
    logits = oracle.random_logits(0)
    summed = oracle.batch(vocabulary.ref_forward_kl(logits, MDP.ref_logits))[0].sum(-1)
    assert oracle.probabilities(MDP.ref_logits) @ summed == pytest.approx(MDP.kl(MDP.ref_logits, logits))


def test_lipo():
    first_wins = MASK * (np.arange(4) == 0) * np.array([[1.0], [0]])
    assert_same(lambda x: losses.lipo(x, REF, first_wins, MASK, beta=0.1), lambda x: (1 - 1 / np.log2(3)) * dpo(x))
    assert losses.lipo(LOGP, REF, 0 * first_wins, MASK) == 0
    scores, labels = np.array([[[1.0], [3], [2]]]), np.array([[[1.0], [0.5], [0]]])
    discounts, gains = 1 / np.log2(1 + np.array([3, 1, 2])), 2 ** labels.ravel()

    def by_hand(x):
        pairs = ((0, 1), (0, 2), (1, 2))
        return sum(
            (gains[i] - gains[j]) * abs(discounts[i] - discounts[j]) * nls(x[0, i, 0] - x[0, j, 0]) for i, j in pairs
        )

    assert_same(lambda x: losses.lipo(x, 0 * scores, labels, scores > 0, beta=1), by_hand, scores)


@pytest.mark.parametrize(
    ("rewards", "gains"),
    [([40, 39, 0], [2.0**40, 2.0**39, 1]), ([200, 199, 0], [2.0**40, 2.0**39, 0]), ([1e30, 0, -1e30], [2.0**40, 0, 0])],
)
def test_lipo_keeps_the_ratios_of_gains_that_would_overflow(rewards, gains):
    scores, mask = np.float32([[[1], [3], [2]]] * 2), np.ones((2, 3, 1), bool)
    labels = np.float32([rewards, [1, 0.5, 0]])[..., None]
    value, gradient = jax.value_and_grad(losses.lipo)(scores, 0 * scores, labels, mask, beta=1)

    def by_hand(gains):
        discounts, x = 1 / np.log2(1 + np.array([3, 1, 2])), scores[0, :, 0]
        weights = np.maximum(np.subtract.outer(gains, gains), 0) * np.abs(np.subtract.outer(discounts, discounts))
        slopes = weights / (1 + np.exp(np.subtract.outer(x, x)))
        return (weights * np.logaddexp(0, -np.subtract.outer(x, x))).sum() / 2, (slopes.sum(0) - slopes.sum(1)) / 2

    (large, large_slope), (small, small_slope) = by_hand(gains), by_hand([2, 2**0.5, 1])
    assert value == pytest.approx(large + small, rel=1e-5)
    np.testing.assert_allclose(gradient[..., 0], [large_slope, small_slope], rtol=1e-5)


def test_multi_preference():
    first_wins = MASK * (np.arange(4) == 0) * np.array([[0.7], [0.2]])
    assert_same(lambda x: losses.multi_preference(x, REF, first_wins, MASK, alpha=3), dpo)
    rewards = np.array([[1.0, 0, 0.9, 0, 0], [0.1] * 5])[..., None]
    assert losses.multi_preference(rewards, rewards, rewards, rewards < 9) == pytest.approx(np.log(5 / 2))


@pytest.mark.parametrize(("step", "rejected"), [(0, [3, 2]), (9, [3, 2]), (10, [2, 1]), (20, [1, 1]), (99, [1, 1])])
def test_curry_dpo_goes_from_the_worst_response_to_the_second_best(step, rejected):
    mask, logp = (np.arange(4) < np.array([[4], [3]]))[..., None], PARTITION[:2, 0, :, None] + np.arange(4.0)[:, None]
    assert_same(
        lambda x: losses.curry_dpo(x, 0 * logp, jnp.array(step), mask, steps_per_stage=10),
        lambda x: nls(0.1 * (x[:, 0] - x[np.arange(2), np.array(rejected)])).mean(),
        logp,
    )
