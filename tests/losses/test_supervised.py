"""The losses of reward, preference and process models, by hand and at their minima."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit

from jaxrl_lm import losses, metrics

NAN = np.nan


def nls(x):
    return np.logaddexp(0, -np.asarray(x))


def solve(loss, size):
    with jax.enable_x64(True):
        return minimize(jax.jit(jax.value_and_grad(loss)), np.linspace(0.3, 1, size), jac=True, tol=1e-10).x


def test_a_reward_model_reads_the_last_action_and_skips_half_pairs():
    value = jnp.array([[[9, 2, NAN], [0.5, NAN, NAN]], [[7, 7, 7], [NAN] * 3]])
    settings = {"margin": 0.25, "label_smoothing": 0.1, "centering": 0.01}
    loss, slope = jax.value_and_grad(losses.reward_model)(value, ~np.isnan(value), jnp.array([0.5, 3]), **settings)
    assert loss == pytest.approx(0.9 * nls(0.75) + 0.1 * nls(-0.75) + 0.01 * 2.5**2)
    expected, pull = np.zeros((2, 2, 3)), expit(0.75) - 0.9
    expected[0, 0, 1], expected[0, 1, 0] = pull + 0.05, -pull + 0.05
    np.testing.assert_allclose(slope, expected, atol=1e-6)
    logged = metrics.reward_model(value, ~np.isnan(value))
    assert logged == {"chosen_reward": 2, "rejected_reward": 0.5, "margin": 1.5, "accuracy": 1}


def test_one_pair_settles_at_the_margin_plus_the_log_odds_and_is_centred():
    settings = {"margin": 0.5, "label_smoothing": 0.2, "centering": 0.01}
    scores = solve(lambda x: losses.reward_model(x.reshape(1, 2, 1), np.ones((1, 2, 1), bool), **settings), 2)
    np.testing.assert_allclose(scores, np.array([1, -1]) * (0.5 + np.log(4)) / 2, atol=1e-6)


def test_bradley_terry_labels_give_back_the_reward_up_to_a_constant():
    truth, pairs = np.array([0.0, 1.5, -0.7, 0.2]), np.array(list(itertools.permutations(range(4), 2)))
    chance, mask = expit(truth[pairs[:, 0]] - truth[pairs[:, 1]]), np.ones((12, 2, 1), bool)
    found = solve(lambda x: losses.reward_model(x[pairs][..., None], mask, None, jnp.asarray(chance)), 4)
    np.testing.assert_allclose(found - found[0], truth, atol=1e-6)


def test_a_preference_model_averages_over_orders():
    logp = jnp.array([[[-1, -4, NAN], [-3, -3, NAN]], [[NAN] * 3] * 2])
    loss, slope = jax.value_and_grad(losses.preference_model)(logp, ~np.isnan(logp), label_smoothing=0.1)
    lead = np.array([2, -1])
    assert loss == pytest.approx(np.mean(0.9 * nls(lead) + 0.1 * nls(-lead)))
    pull = np.append((expit(lead) - 0.9) / 2, 0)
    np.testing.assert_allclose(slope, [[pull, -pull], np.zeros((2, 3))], atol=1e-6)
    assert metrics.preference_model(logp, ~np.isnan(logp)) == {"accuracy": 1, "consistency": 0}


def test_a_process_model_averages_over_the_ends_of_steps():
    value = jnp.array([[[9, 1, 2, NAN]], [[9, -1, NAN, NAN]]])
    arrays = jnp.array([[[0, 1, 0, 0]], [[0, 0, 0, 0]]]), jnp.array([[[0, 0, 1, 0]], [[0, 0, 0, 0]]]), ~np.isnan(value)
    loss, slope = jax.value_and_grad(losses.process_reward_model)(value, *arrays)
    assert loss == pytest.approx(np.mean(nls([1, -2, 1])))
    np.testing.assert_allclose(3 * slope[:, 0], [[0, expit(1) - 1, expit(2), 0], [0, expit(-1), 0, 0]], atol=1e-6)
    assert metrics.process_reward_model(value, *arrays) == pytest.approx({"accuracy": 2 / 3, "right_steps": 1 / 3})
    smoothed = losses.process_reward_model(value, *arrays, label_smoothing=0.2)
    assert smoothed == pytest.approx(0.8 * loss + 0.2 * np.mean(nls([-1, 2, -1])))
