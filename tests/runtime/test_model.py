"""What `Model.pack` takes, and what may be done with its result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import UserError
from tests import tiny
from tests.helpers import single_device

PROMPTS, RESPONSES = np.arange(5, 11).reshape(2, 3), np.arange(20, 32).reshape(2, 2, 3)


@pytest.fixture(scope="module")
def model(llama):
    return jaxrl_lm.load_model(llama, mesh=single_device())


@pytest.mark.parametrize("form", [np.asarray, jnp.asarray, list, np.uint16, lambda x: [tuple(row) for row in x]])
def test_ids_may_be_arrays(llama, model, form):
    logp = model.readouts(model.params, model.pack(form(PROMPTS), form(RESPONSES)))["logp"]
    expected = [
        [tiny.logp(tiny.read_weights(llama), x, y) for y in own] for x, own in zip(PROMPTS, RESPONSES, strict=True)
    ]
    np.testing.assert_allclose(logp, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("prompts", "responses", "message"),
    [
        (PROMPTS, RESPONSES[:, 0], r"responses \[B, G, tokens\]"),
        (PROMPTS[0, :2], RESPONSES, r"prompts are \[B, tokens\]"),
        (PROMPTS + 0.5, RESPONSES, "must be integers, not 5.5"),
        (RESPONSES, RESPONSES, "must be integers"),
        (PROMPTS[:0], RESPONSES[:0], "needs a list of prompts"),
        ("ab", [["c"], ["d"]], "needs a list of prompts"),
    ],
)
def test_ids_of_another_shape_or_type_are_refused(model, prompts, responses, message):
    with pytest.raises(UserError, match=message):
        model.pack(prompts, responses)


@pytest.mark.parametrize(
    "change", [lambda x: x[:1], lambda x: x[1:], lambda x: x[0], lambda x: jnp.concatenate([x, x])]
)
def test_a_batch_that_is_sliced_or_joined_is_refused(model, change):
    batch = jax.tree.map(change, model.pack(PROMPTS, RESPONSES, length=9))
    for read in (model.readouts, jax.jit(model.readouts)):
        with pytest.raises(UserError, match="cannot be sliced, joined or reordered"):
            read(model.params, batch)


def test_a_shuffled_batch_gives_no_numbers_and_stacked_ones_can_be_scanned(model):
    batch = model.pack(PROMPTS, RESPONSES, length=9)
    shuffled = jax.tree.map(lambda x: x[::-1], batch)
    with pytest.raises(UserError, match="reordered"):
        model.readouts(model.params, shuffled)
    stacked = jax.tree.map(lambda *x: jnp.stack(x), batch, shuffled)
    whole, spoilt = jax.lax.map(lambda x: model.readouts(model.params, x)["logp"], stacked)
    np.testing.assert_allclose(whole, model.readouts(model.params, batch)["logp"], atol=1e-6)
    assert np.isnan(spoilt).all()
