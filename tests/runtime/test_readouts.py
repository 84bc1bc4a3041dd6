import dataclasses

import jax
import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import UserError, losses
from jaxrl_lm.models import unembedding
from jaxrl_lm.runtime import Bucket, Packed, _cpu, describe_model, outline, trajectory_arrays
from jaxrl_lm.runtime._trees import Subtree
from tests import tiny
from tests.helpers import distance, single_device

PROMPTS = [[5, 2, 7, 8], [9], [5, 2, 7, 8, 11, 12, 13]]
RESPONSES = [[[5, 6, 2], [5, 6, 7, 8, 9, 2]], [[20, 21], [30]], [[40, 41, 42], [40, 41]]]
NAMES = ("logp", "entropy", "log_partition")


@pytest.fixture(scope="module")
def model(family):
    return jaxrl_lm.load_model(family, mesh=single_device())


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_readouts_match_a_plain_forward_pass(family, model, temperature):
    batch = model.pack(PROMPTS, RESPONSES)
    arrays = model.readouts(model.params, batch, NAMES, temperature=temperature)
    for b, g in np.ndindex(3, 2):
        prompt, response = PROMPTS[b], RESPONSES[b][g]
        logits = tiny.logits(tiny.read_weights(family), prompt + response)[len(prompt) - 1 : -1] / temperature
        log_probs = tiny.log_softmax(logits)
        expected = {
            "logp": log_probs[np.arange(len(response)), response],
            "entropy": -(np.exp(log_probs) * log_probs).sum(-1),
            "log_partition": np.logaddexp.reduce(logits, -1),
        }
        for name in NAMES:
            np.testing.assert_allclose(arrays[name][b, g], np.pad(expected[name], (0, 6 - len(response))), atol=1e-5)


def test_hidden_states_give_the_logits_of_a_plain_forward_pass_and_their_gradient(family, model):
    batch, weights = model.pack(PROMPTS, RESPONSES), tiny.read_weights(family)
    hidden = np.asarray(model.readouts(model.params, batch, ["hidden"])["hidden"])
    assert hidden.shape == (3, 2, 6, tiny.WIDTH)
    assert not hidden[~np.asarray(batch.mask)].any()
    for b, g in np.ndindex(3, 2):
        logits = model.decoder.logits(hidden[b], unembedding(model.params))[g, : len(RESPONSES[b][g])]
        expected = tiny.logits(weights, PROMPTS[b] + RESPONSES[b][g])[len(PROMPTS[b]) - 1 : -1]
        np.testing.assert_allclose(logits, expected, atol=1e-5)

    def from_hidden(params):
        states = model.readouts(params, batch, ["hidden"])["hidden"][batch.mask]
        return jax.nn.logsumexp(model.decoder.logits(states[None], unembedding(params)), -1).sum()

    expected = jax.grad(lambda p: model.readouts(p, batch, ["log_partition"])["log_partition"].sum())(model.params)
    assert distance(jax.grad(from_hidden)(model.params), expected) < 1e-5


def test_masks_come_from_lengths_although_pad_is_eos(model):
    batch = model.pack([[4, 2, 7], [4, 7]], [[[5, 6, 2]]] * 2, max_actions=5)
    np.testing.assert_array_equal(batch.mask[0, 0], [1, 1, 1, 0, 0])
    logp = model.readouts(model.params, batch)["logp"]
    assert np.abs(logp[0] - logp[1]).max() > 1e-2, "the prompt's EOS must be attended to"


def test_padding_and_neighbours_change_nothing(model):
    def read(prompts, responses, **shape):
        return model.readouts(model.params, model.pack(prompts, responses, max_actions=3, **shape), NAMES)

    alone = read([[9, 10]], [[[20, 21, 22]]], length=5)
    padded = read([[9, 10]], [[[20, 21, 22]]], length=10, rows=3)
    after = [read([[9, 10], [4, 5, x]], [[[20, 21, 22]], [[6, 7, 8]]], length=11, rows=1) for x in (30, 31)]
    for name in NAMES:
        np.testing.assert_allclose(padded[name], alone[name], atol=1e-5)
        np.testing.assert_allclose(after[0][name][:1], alone[name], atol=1e-5)
        np.testing.assert_array_equal(after[0][name][0], after[1][name][0])


def loss_and_gradient(model, batch):
    def loss(params, batch):
        arrays = {name: x.reshape(3, 2, 6) for name, x in model.readouts(params, batch, NAMES).items()}
        mask = batch.mask.reshape(3, 2, 6)
        return (
            losses.dpo(arrays["logp"], -5.0 * mask, mask) + 0.01 * (arrays["entropy"] + arrays["log_partition"]).sum()
        )

    return jax.jit(jax.value_and_grad(loss))(model.params, batch)


@pytest.fixture(scope="module")
def one_per_row(model):
    """Each of the six sequences in a padded row of its own, with nothing shared."""

    prompts, responses = zip(*((PROMPTS[b], [RESPONSES[b][g]]) for b, g in np.ndindex(3, 2)), strict=True)
    groups = [model._encode(*x) for x in zip(prompts, responses, strict=True)]
    outlines = list(map(outline, groups))
    rows = [[Subtree(b, x.paths, [], x.size)] for b, x in enumerate(outlines)]
    [batch] = Packed(outlines, [(Bucket(6, 16), rows)], (6, 1, 6), model.mesh).microbatches
    return loss_and_gradient(model, batch.replace(mask=trajectory_arrays(groups, (6, 1, 6))["mask"]))


def assert_same(actual, expected):
    assert actual[0] == pytest.approx(float(expected[0]), rel=1e-5)
    assert distance(actual[1], expected[1]) < 1e-5


@pytest.mark.parametrize("changes", [{}, {"unroll": False}, {"unroll": False, "remat": True}])
def test_trees_agree_with_one_padded_sequence_per_row(model, one_per_row, changes):
    model = dataclasses.replace(model, decoder=model.decoder.clone(**changes))
    batch = model.pack(PROMPTS, RESPONSES)
    assert batch.tokens.shape[0] == 1
    assert_same(loss_and_gradient(model, batch), one_per_row)


@pytest.mark.parametrize("sizes", [(8, 1, 1), (1, 8, 1), (1, 1, 8), (2, 2, 2)])
def test_eight_devices_agree_with_one(family, one_per_row, sizes):
    model = jaxrl_lm.load_model(family, mesh=jaxrl_lm.make_mesh(*sizes))
    assert_same(loss_and_gradient(model, model.pack(PROMPTS, RESPONSES, length=12)), one_per_row)


@pytest.mark.slow
def test_gathering_in_bfloat16_leaves_the_gradient_as_on_one_device_and_in_float32(llama):
    def gradient(mesh, remat):
        model = jaxrl_lm.load_model(llama, mesh=mesh, compute_dtype="bfloat16", remat=remat)
        return loss_and_gradient(model, model.pack(PROMPTS, RESPONSES, length=12))[1]

    gathered = gradient(jaxrl_lm.make_mesh(1, 4, 2), remat=True)
    assert distance(gathered, gradient(single_device(), remat=False)) < 1e-3  # Rounding it would give more.
    for x in (gathered["layers"]["up"]["kernel"], gathered.get("unembedding", gathered["embedding"])):
        assert np.mean(x != x.astype("bfloat16").astype("float32")) > 0.9


def test_small_chunks_agree_with_one(model, one_per_row, monkeypatch):
    monkeypatch.setattr(_cpu, "CPU_SIZES", _cpu.CPU_SIZES._replace(logit_chunk=3))
    assert_same(loss_and_gradient(model, model.pack(PROMPTS, RESPONSES, length=41)), one_per_row)


def test_the_gradient_matches_finite_differences_of_the_plain_forward_pass(family, model, tmp_path):
    batch = model.pack(PROMPTS, RESPONSES)
    gradient = jax.grad(lambda p: model.readouts(p, batch)["logp"].sum())(model.params)
    gradient = tiny.read_weights(jaxrl_lm.export(model.with_params(gradient), tmp_path / "gradient"))
    weights, rng = tiny.read_weights(family), np.random.default_rng(0)
    for name, weight in weights.items():
        direction = rng.standard_normal(weight.shape)
        up, down = (
            sum(
                tiny.logp(weights | {name: weight + size * direction}, PROMPTS[b], RESPONSES[b][g]).sum()
                for b, g in np.ndindex(3, 2)
            )
            for size in (1e-6, -1e-6)
        )
        error = (gradient[name] * direction).sum() - (up - down) / 2e-6
        assert abs(error) < 1e-5 * np.linalg.norm(gradient[name]), name


def temporary_bytes(folder, remat, **changes):
    """Of the backward pass on 8 rows of 2,048 tokens, compiled but not run."""
    changes |= {"max_position_embeddings": 2048, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = describe_model(tiny.write_model(folder, "llama", **changes), single_device(), "bfloat16", remat)
    batch = model.pack([[1]] * 8, [[[5] * 2047]] * 8)
    assert batch.tokens.shape == (8, 2048)
    gradient = jax.grad(lambda params, batch: sum(x.sum() for x in model.readouts(params, batch, NAMES).values()))
    return jax.jit(gradient).lower(model.params, batch).compile().memory_analysis().temp_size_in_bytes


def test_the_logits_of_all_tokens_never_exist(tmp_path):
    assert temporary_bytes(tmp_path, remat=True, vocab_size=152_064) < 0.1 * (8 * 2048 * 152_064 * 4)


def test_remat_saves_memory(tmp_path):
    kept, recomputed = (temporary_bytes(tmp_path, remat, num_hidden_layers=8) for remat in (False, True))
    assert recomputed < kept / 3


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((["a"], ["b"]), {}, "a list of responses"),
        (([[1]], [[[999]]]), {}, "from 0 to 271"),
        (([[]], [[[1]]]), {}, "at least one"),
        (([[1]], [[[1] * 200]]), {}, "context length"),
        ((PROMPTS, RESPONSES), {"length": 12, "rows": 1}, "for rows"),
        ((PROMPTS, RESPONSES), {"max_actions": 2}, "needs 6 for max_actions"),
    ],
)
def test_pack_refuses_what_it_would_have_to_cut(model, arguments, options, message):
    with pytest.raises(UserError, match=message):
        model.pack(*arguments, **options)
