import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_lm import mdp


def test_ratios_by_hand():
    logp, other, mask = jnp.log(jnp.array([0.5, 0.1])), jnp.log(jnp.array([0.25, 0.9])), jnp.array([True, False])
    np.testing.assert_allclose(mdp.implicit_reward(logp, other, mask, beta=2.0), [2 * np.log(2), 0], rtol=1e-6)
    np.testing.assert_allclose(mdp.importance_ratio(logp, other, mask), [2, 1], rtol=1e-6)
    np.testing.assert_allclose(mdp.log_odds(logp), np.log([1, 1 / 9]), atol=1e-6)


def test_k3_is_unbiased():
    p, q = np.array([0.5, 0.3, 0.2]), np.array([0.1, 0.6, 0.3])
    estimates = mdp.kl_k3(jnp.log(p), jnp.log(q), jnp.ones(3, bool))
    assert p @ np.asarray(estimates) == pytest.approx(p @ np.log(p / q), abs=1e-6)


@pytest.mark.parametrize("fn", [mdp.kl_k3, mdp.importance_ratio, lambda *x: mdp.implicit_reward(*x, beta=0.1)])
def test_huge_log_ratios_and_masked_infinities_stay_finite(fn):
    logp, other = jnp.array([0.0, -100, -jnp.inf]), jnp.array([-100.0, 0, -jnp.inf])
    value, gradient = jax.value_and_grad(lambda x: fn(x, other, jnp.array([True, True, False])).sum())(logp)
    assert np.isfinite(value) and np.isfinite(gradient).all()


def test_log_odds_of_certainty_is_finite():
    assert np.isfinite(jax.value_and_grad(mdp.log_odds)(0.0)).all()
