import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl_lm
from jaxrl_lm import UserError, search
from jaxrl_lm.sampling import _executor
from tests import tiny
from tests.helpers import single_device

TEXTS = ["A prompt that is longer than one page", "Hi", "x"]


@pytest.fixture(scope="module")
def model(llama):
    return jaxrl_lm.load_model(llama, mesh=single_device())


def test_ids_and_a_key_give_what_text_and_a_seed_give(model):
    expected = jaxrl_lm.generate(TEXTS, model, seed=3)
    ids = [np.array(x["prompt_ids"]) for x in expected]
    for key in (jax.random.key(3), jax.random.PRNGKey(3)):
        assert jaxrl_lm.generate(ids, model, key=key) == expected
    assert jaxrl_lm.generate(jnp.array(ids[:1]), model, seed=3) == expected[:1]


def test_another_temperature_or_number_of_prompts_compiles_nothing(model):
    jaxrl_lm.generate(TEXTS[:1], model)
    before = _executor.prefill._cache_size(), _executor.jitted_decode(model.mesh)._cache_size()
    jaxrl_lm.generate(TEXTS * 7, model, temperature=0.3, top_p=0.9, samples=2, max_new_tokens=9)
    assert (_executor.prefill._cache_size(), _executor.jitted_decode(model.mesh)._cache_size()) == before


def test_stop_strings_and_allowed_tokens(model):
    letters = model.tokenizer.encode_prompt("ab")
    [result] = jaxrl_lm.generate(["Hi"], model, samples=4, allowed=letters, stop=["ba"])
    assert all(result["terminated"]) and all(x.index("ba") == len(x) - 2 for x in result["responses"])
    [beams] = jaxrl_lm.generate(["Hi"], model, samples=4, allowed=letters, max_new_tokens=2, search=search.Beam())
    assert sorted(beams["responses"]) == ["aa", "ab", "ba", "bb"] and np.exp(beams["scores"]).sum() == pytest.approx(1)


def test_the_checkpoints_sampling_settings_are_not_inherited(tmp_path, one_device):
    folder = tiny.write_model(tmp_path, "llama")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "temperature": 0.01}))
    [result] = jaxrl_lm.generate(["Hi"], folder, samples=8, max_new_tokens=4)
    assert len(set(map(tuple, result["token_ids"]))) == 8


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([5, 6], {}, r"write \[ids\]"),
        ([[5], "Hi"], {}, "all must be"),
        ([[5, 272]], {}, "integers from 0 to 271"),
        ([[5.0]], {}, "integers from 0 to 271"),
        ([[5] * 100], {}, "leaves 64"),
        ([[5]], {"chat": True}, "no effect"),
        (["Hi"], {"key": 3}, "one JAX random key"),
        (["Hi"], {"stop": "ab"}, "a list of strings"),
        (["Hi"], {"stop": [""]}, "a list of strings"),
        (["Hi"], {"stop": ["a"], "search": search.Beam()}, "cannot be combined"),
        (["Hi"], {"allowed": [-1]}, "allowed must list"),
        (["Hi"], {"guide": search.Mixture()}, "as the first critic"),
    ],
)
def test_mistakes(model, prompts, options, message):
    with pytest.raises(UserError, match=message):
        jaxrl_lm.generate(prompts, model, **options)


@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.verify)])
def test_the_pure_function_draws_what_generate_draws(llama, model, sharded):
    options = {"samples": 2, "max_new_tokens": 80, "stop_ids": [2, 3]}
    expected = jaxrl_lm.generate(TEXTS, model, temperature=0.8, **options)
    lengths = np.array([len(x["prompt_ids"]) for x in expected])
    prompts = np.array([np.pad(x["prompt_ids"], (0, 40 - n)) for x, n in zip(expected, lengths, strict=True)])
    own = jaxrl_lm.load_model(llama, mesh=jaxrl_lm.make_mesh(2, 2, 2)) if sharded else model

    @jax.jit
    def sample(params, lengths, key, temperature):
        return jaxrl_lm.sample(own, params, prompts, lengths, key, temperature=temperature, **options)

    drawn = jax.device_get(sample(own.params, lengths, jax.random.key(0), 0.8))
    assert drawn["terminated"].tolist() == [x["terminated"] for x in expected]
    assert drawn["mask"].all(-1).any() and not drawn["tokens"][~drawn["mask"]].any()
    for b, g in np.ndindex(3, 2):
        tokens, logp = (drawn[name][b, g][drawn["mask"][b, g]] for name in ("tokens", "logp"))
        assert tokens.tolist() == expected[b]["token_ids"][g]
        assert_allclose(logp, tiny.logp(tiny.read_weights(llama), expected[b]["prompt_ids"], tokens, 0.8), atol=1e-5)

    odd = jax.device_get(sample(own.params, np.array([41, 0, 1]), jax.random.key(0), 0.8))
    assert np.isnan(odd["logp"][0]).all() and not odd["mask"][1].any() and np.isfinite(odd["logp"][1:]).all()
    with pytest.raises(UserError, match="lengths from 0 to 40"):
        jaxrl_lm.sample(own, own.params, prompts, lengths + 30, jax.random.key(0), **options)
