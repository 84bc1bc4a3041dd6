import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_lm.sampling import DrawSettings
from jaxrl_lm.sampling._decode import draw
from tests import tiny

KEY = jax.random.key(0)
jitted_draw = jax.jit(draw)


def draw_many(logits, count, **options):
    many = jnp.broadcast_to(jnp.asarray(logits), (1, count, len(logits)))
    tokens, logp = jitted_draw(many, jax.random.split(KEY, (1, count)), DrawSettings.of(len(logits), **options))
    return np.asarray(tokens[0]), np.asarray(logp[0])


@pytest.mark.parametrize(
    ("probabilities", "options", "expected"),
    [
        ([1 / 3, 2 / 3], {"temperature": 0.5}, [0.2, 0.8]),
        ([1 / 3, 2 / 3], {"temperature": 0}, [0, 1]),
        ([0.5, 0.3, 0.2], {"top_k": 2}, [0.625, 0.375, 0]),
        ([0.2, 0.5, 0.3], {"top_p": 0.6}, [0, 0.625, 0.375]),
        ([0.2, 0.5, 0.3], {"top_p": 0.01}, [0, 1, 0]),
        ([0.2, 0.5, 0.3], {"top_p": 0.81}, [0.2, 0.5, 0.3]),
        ([0.5, 0.3, 0.2], {"allowed": [255, 600]}, [0, 0.6, 0.4]),
        ([0.5, 0.3, 0.2], {"allowed": [255, 600], "top_k": 1}, [0, 1, 0]),
        ([0.4, 0.4, 0.2], {"temperature": 0}, [1, 0, 0]),
        ([0.2, 0.4, 0.4], {"top_k": 1}, [0, 0.5, 0.5]),
        ([0.5, 0.3, 0.2], {"top_k": 2, "top_p": 0.6}, [1, 0, 0]),
    ],
)
def test_draws_follow_the_stated_distribution(probabilities, options, expected):
    places = np.array([3, 255, 600])[: len(probabilities)]  # In the first block, at its end, and in a ragged last one.
    logits = np.full(601, -1e4, np.float32)
    logits[places] = np.log(probabilities) + 7
    tokens, logp = draw_many(logits, 10_000, **options)
    assert set(tokens.tolist()) == set(places[np.array(expected) > 0])
    np.testing.assert_allclose(np.bincount(tokens, minlength=601)[places] / 10_000, expected, atol=0.015)
    np.testing.assert_allclose(np.exp(logp), np.array(expected)[np.searchsorted(places, tokens)], atol=1e-5)


def test_each_row_keeps_what_sorting_gives_for_its_own_settings():
    logits = np.random.default_rng(0).standard_normal(500).astype(np.float32) * 3
    probabilities = np.exp(tiny.log_softmax(np.float64(logits)))
    ranked = np.sort(probabilities)[::-1]
    masses = [ranked[np.cumsum(ranked) - ranked < 0.9].sum(), ranked[:37].sum(), 1]
    rows = [DrawSettings.of(500, **x) for x in ({"top_p": 0.9}, {"top_k": 37}, {})]
    settings = jax.tree.map(lambda *x: np.stack(x), *rows)
    tokens, logp = jitted_draw(jnp.broadcast_to(logits, (3, 1, 500)), jax.random.split(KEY, (3, 1)), settings)
    np.testing.assert_allclose(logp[:, 0], np.log(probabilities[tokens[:, 0]] / masses), atol=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 1}, {"top_p": 0.5}], ids=str)
def test_a_logit_that_is_not_finite_shows_in_the_log_probability(bad, options):
    assert np.isnan(draw_many(np.float32([1, bad, 0]), 1, **options)[1]).all()
