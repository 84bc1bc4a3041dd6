import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_lm
from jaxrl_lm.config import resolve
from jaxrl_lm.training._gradients import build_optimizer, learning_rate
from tests.helpers import distance, flat, trainer_for

PARAMS = {"w": jnp.array([1.0, -2.0])}


def config(**changes):
    section = jaxrl_lm.get_config("sft").optimizer
    section.update(changes)
    return section


def test_updates_are_those_of_clipped_adamw():
    ours = build_optimizer(config(learning_rate=0.1, weight_decay=0.2, b2=0.9), 3, PARAMS)
    theirs = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, b2=0.9, weight_decay=0.2))
    params, state, expected, their_state = PARAMS, ours.init(PARAMS), PARAMS, theirs.init(PARAMS)
    for update, gradient in enumerate([[3.0, 4.0], [0.1, -0.2], [-5.0, 0.0]]):
        grads = {"w": jnp.array(gradient)}
        params, state, info = ours.apply(params, state, grads, 0.0, update)
        changes, their_state = theirs.update(grads, their_state, expected)
        expected = optax.apply_updates(expected, changes)
        assert info["grad_norm"] == pytest.approx(np.linalg.norm(gradient))
    assert distance(params, expected) < 1e-6


@pytest.mark.parametrize(("loss", "gradient"), [(jnp.nan, 1.0), (1.0, jnp.inf), (1.0, jnp.nan)])
def test_what_is_not_finite_reaches_neither_weights_nor_state(loss, gradient):
    optimizer = build_optimizer(config(), 1, PARAMS)
    state = optimizer.init(PARAMS)
    *after, info = optimizer.apply(PARAMS, state, {"w": jnp.array([gradient, 1.0])}, loss, 0)
    np.testing.assert_array_equal(flat(after), flat((PARAMS, state)))
    assert not info["finite"]


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_warm_up_and_decay(schedule):
    rate = learning_rate(config(learning_rate=1.0, schedule=schedule, warmup_fraction=0.1), 80)
    np.testing.assert_allclose([rate(n) for n in (0, 4, 8, 44, 80)], [0, 0.5, 1, 0.5, 0], atol=1e-6)
    assert rate(79) > 0


def test_small_updates_survive_bfloat16_compute(settings_for, one_device):
    changes = {"compute_dtype": "bfloat16", "optimizer__learning_rate": 1e-5, "roles__ref__follow_rate": 1e-5}
    trainer = trainer_for("dpo", settings_for(**changes))
    state, optimizer = trainer.first_state(), trainer.setup.optimizers["policy"]
    params, moments, apply = (
        optax.tree.ones_like(state.params["policy"]),
        state.optimizer["policy"],
        jax.jit(optimizer.apply),
    )
    grads, reference = optax.tree.ones_like(params), optax.tree.ones_like(state.params["ref"])
    for step in range(100):
        params, moments, _ = apply(params, moments, grads, 0.0, step)
        reference = trainer.setup.roles["ref"].follow(reference, {"policy": optax.tree.zeros_like(params)}, step)
    np.testing.assert_allclose(flat((params, reference)), 0.999, atol=1e-5)


def test_weights_and_moments_are_created_sharded(settings_for):
    state = trainer_for("dpo", settings_for(mesh__fsdp=4, mesh__tensor=2)).first_state()
    matrices = [x for x in jax.tree.leaves((state.params, state.optimizer)) if x.size > 1000]
    assert len(matrices) == 4 * 9  # Policy, reference and two moments.
    assert all(shard.data.size == x.size // 8 for x in matrices for shard in x.addressable_shards)


def first_change(trainer):
    """The parameters, a gradient, and what the first update does with it."""
    state, optimizer = trainer.first_state(), trainer.setup.optimizers["policy"]
    params = state.params["policy"]
    grads = jax.tree.map(lambda x: jnp.sin(1000 * x), params)
    after = jax.jit(optimizer.apply)(params, state.optimizer["policy"], grads, 0.0, 0)[0]
    return params, grads, optax.tree.sub(after, params)


@pytest.mark.parametrize("fn", [optax.contrib.muon, optax.lamb])
def test_an_optimiser_that_looks_at_shapes_gets_each_layers_matrix_alone(settings_for, fn, one_device):
    changes = {"optimizer__fn": fn, "optimizer__learning_rate": 0.1, "optimizer__max_grad_norm": None}
    params, grads, change = first_change(trainer_for("sft", settings_for(**changes)))

    def check(optimizer, pick):
        expected = optimizer.update(pick(grads), optimizer.init(pick(params)), pick(params))[0]
        assert distance(pick(change), expected) < 1e-4

    check(fn(0.1), lambda x: x["layers"]["up"]["kernel"][1])
    check(fn(0.1), lambda x: x["layers"]["mlp_norm"]["scale"][1])
    check(optax.nadam(0.1) if fn is optax.contrib.muon else fn(0.1), lambda x: x["embedding"])


def test_the_state_of_each_layer_is_sharded(settings_for):
    trainer = trainer_for("sft", settings_for(optimizer__fn=optax.contrib.muon, mesh__fsdp=4, mesh__tensor=2))
    matrices = [x for x in jax.tree.leaves(trainer.abstract_state.optimizer) if x.ndim == 2]
    assert len(matrices) == 2 * 7 + 2 * 2  # Muon's momentum in two layers, and Adam's moments for two embeddings.
    assert all(np.prod(x.sharding.shard_shape(x.shape)) == x.size // 8 for x in matrices)


def test_weight_decay_spares_norms_and_biases(settings_for, gpt2, one_device):
    settings = settings_for(model__path=gpt2, optimizer__learning_rate=0.1)
    params, _, plain = first_change(trainer_for("sft", settings))
    decay = optax.tree.sub(first_change(trainer_for("sft", settings | {"optimizer.weight_decay": 0.5}))[2], plain)
    for (path, x), weight in zip(jax.tree.leaves_with_path(decay), jax.tree.leaves(params), strict=True):
        is_matrix = path[-1].key in ("kernel", "embedding", "positions")
        np.testing.assert_allclose(x, -0.05 * weight * is_matrix, atol=1e-6, err_msg=str(path))


def test_lora_has_ten_times_the_default_rate_and_just_the_one_that_is_given(settings_for):
    settings = settings_for(lora__rank=4)
    del settings["optimizer.learning_rate"]
    config = resolve(jaxrl_lm.get_config("ppo"), settings)
    assert (config.optimizer.learning_rate, config.roles.critic.optimizer.learning_rate) == (1e-5, 1e-4)
    recipe = jaxrl_lm.get_config("sft")
    assert resolve(recipe, settings).optimizer.learning_rate == 2e-4
    assert resolve(recipe, settings | {"lora.rank": None}).optimizer.learning_rate == 2e-5
    assert resolve(recipe, settings | {"optimizer.learning_rate": 2e-5}).optimizer.learning_rate == 2e-5
    recipe.optimizer.learning_rate = 2e-5
    assert resolve(recipe, settings).optimizer.learning_rate == 2e-5
