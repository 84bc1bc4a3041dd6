"""Every recipe resolves, binds, and gives a loss, metrics and a gradient on a made-up batch, with no model.

test_every_recipe.py trains each of them, which is too long for CI.
"""

import dataclasses

import jax
import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm.config import REQUIRED, flatten, resolve
from jaxrl_lm.recipes import recipe_names
from jaxrl_lm.runtime import WIDE_OUTPUTS
from jaxrl_lm.training import array_names, build_method
from jaxrl_lm.training._checks import check_signatures

B, T, VOCAB, TERMS = 3, 4, 5, 2
AUXILIARY_KINDS = {None: 0, "mismatched": 1, "greedy": 2, "reference": 3, "mixture": 4}


def config_of(name):
    recipe = jaxrl_lm.get_config(name)
    given = {key: 0.1 if key.startswith("loss.") else "unread" for key, x in flatten(recipe).items() if x is REQUIRED}
    if "lagrangian" in recipe.stages:
        given["stages.lagrangian.thresholds"] = [0.5, None]
    return resolve(recipe, given | {"model.path": "unread", "data.path": "unread"})


def from_source(config, rng):
    """What data or samples can give, but nothing that only a stage makes. The last group is padding."""
    size = 1 if "labels" in config.metrics else min(config.group_size or 2, 4)
    extra = {None: 0, "mismatched": size}.get(config.auxiliary, 1)
    shape = (B, size + extra, T)
    lengths = rng.integers(3, T + 1, shape[:2]) * (np.arange(B) < B - 1)[:, None]
    mask = np.arange(T) < lengths[..., None]
    totals = np.linspace(1, 0, shape[1]) * np.array([[1], [0.9], [0]])  # The best episode comes first.
    arrays = {
        "mask": mask,
        "action": rng.integers(VOCAB, size=shape) * mask,
        "turn": np.arange(T) // 2 * mask,
        "terminated": np.ones(shape[:2], bool),
        "reward": (np.arange(T) == lengths[..., None] - 1) * totals[..., None],
        "reward_terms": rng.random((*shape[:2], TERMS)),
        "prompt_id": np.array([0, 1, -1]),
        "data_label": np.array([1, 0, 0]),
        "data_probability": np.full(B, 0.9),
        "data_similarity": np.full(B, 0.5),
    }
    if config.auxiliary or config.selection.replay.fn:
        arrays["kind"] = np.tile([0] * size + [AUXILIARY_KINDS[config.auxiliary]] * extra, (B, 1))
    if config.source == "data":
        return arrays | {"preference": (np.sign(totals[..., None] - totals[:, None]) + 1) / 2}
    return arrays | {
        "sampler_logp": -rng.uniform(1, 1.1, shape) * mask,
        "ref_rewards": rng.random((B, 3)),
        "segment_value": np.where(np.arange(T) % 2, np.nan, rng.random(shape)),
        "answer": np.tile(np.arange(shape[1]) // 3, (B, 1)),
        "tool_calls": rng.integers(3, size=shape[:2]),
        "branch_turn": np.zeros(B, int),
        "branch_weight": np.ones(B),
    }


def from_roles(method, mask, rng):
    """Readouts and logits. Log-probabilities lie so close together that no ratio is clipped."""
    shapes = {name: x for name, x in method.readout_shapes(mask.shape).items() if name not in method.vocabulary}
    arrays = {name: rng.uniform(1, 1.1, mask.shape) * mask * (-1 if "logp" in name else 0.3) for name in sorted(shapes)}
    wide = array_names(method.roles, WIDE_OUTPUTS) & method.names
    return arrays | {name: rng.normal(size=(*mask.shape, VOCAB)) for name in sorted(wide)}


@pytest.mark.parametrize("name", recipe_names())
def test_a_recipe_trains_each_of_its_roles_and_no_padding(name):
    config, rng = config_of(name), np.random.default_rng(0)
    method = dataclasses.replace(build_method(config), prompt_ids=B, reward_terms=TERMS)
    check_signatures(method)
    source = from_source(config, rng)
    readouts = from_roles(method, source["mask"], rng)

    def with_vocabulary(arrays):
        return arrays | {key: function(arrays) * arrays["mask"] for key, function in method.vocabulary.items()}

    @jax.jit
    def step(source, readouts):
        arrays = with_vocabulary(source | readouts | {"step": jax.numpy.int32(0), "key": jax.random.key(0)})
        available = {*arrays, "raw_reward", "state", *(x.output for x in method.stages.values())}
        for function in method.functions:
            assert {x for x in function.required if "bootstrap" not in x} <= available, function
        staged = method.run_stages(arrays, method.first_memory())[0]
        gradient = jax.grad(lambda x: method.loss_terms(with_vocabulary(staged | x))["loss"])(readouts)
        return method.measure(staged), gradient

    measured, gradient = jax.device_get(step(source, readouts))
    assert [key for key, x in measured.items() if not np.isfinite(x)] == []
    assert method.trained
    for role, own in method.trained_readouts.items():
        slopes = [gradient[key] for key in array_names([role], own)]
        assert all(np.isfinite(x).all() and not x[~source["mask"]].any() for x in slopes), role
        assert any(x.any() for x in slopes), role
