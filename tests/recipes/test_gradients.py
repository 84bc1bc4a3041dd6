"""Every recipe resolves, binds, and gives a loss, metrics and a gradient on a made-up batch, with no model.

Each of its streams does so on a batch of its own. An array that its rollout program sets gets random numbers in the
first shape that the method takes, unless its task gives `arrays`. test_every_recipe.py trains each recipe, which is too
long for CI.
"""

import collections
import dataclasses

import jax
import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm.config import KEYS, REQUIRED, flatten, resolve
from jaxrl_lm.config._keys import find_key
from jaxrl_lm.recipes import recipe_names
from jaxrl_lm.runtime import WIDE_OUTPUTS
from jaxrl_lm.training import array_names, bind_program, build_streams
from jaxrl_lm.training._checks import check_signatures, check_with_zeros, made_by_trainer
from tests.helpers import rounded_products
from tests.recipes.tasks import Task, all_tasks

B, T, VOCAB, TERMS, WIDTH = 3, 4, 5, 2, 6
TASKS = collections.defaultdict(Task, all_tasks())
PROGRAM_KIND = 6
AUXILIARY_KINDS = {None: 0, "mismatched": 1, "greedy": 2, "reference": 3, "mixture": 4}


def made_up_value(key):
    known = find_key(key)
    return next(x for x in ("unread", 1) if known.kind.accepts(x)) if known else 0.1


def config_of(name):
    recipe = jaxrl_lm.get_config(name)
    given = {key: made_up_value(key) for key, x in flatten(recipe).items() if x is REQUIRED}
    if "lagrangian" in recipe.stages:
        given["stages.lagrangian.thresholds"] = [0.5, None]
    return resolve(recipe, given | {"model.path": "unread", "data.path": "unread"}, jaxrl_lm.get_config)


def from_source(config, size, rng):
    """What data or samples can give, but nothing that only a stage makes. The last group is padding."""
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
    if config.source == "data" or config.rollout.fn:
        arrays["preference"] = (np.sign(totals[..., None] - totals[:, None]) + 1) / 2
    if config.source == "data":
        return arrays
    return arrays | {
        "sampler_logp": -rng.uniform(1, 1.1, shape) * mask,
        "ref_rewards": rng.random((B, 3)),
        "segment_value": np.where(np.arange(T) % 2, np.nan, rng.random(shape)),
        "answer": np.tile(np.arange(shape[1]) // 3, (B, 1)),
        "tool_calls": rng.integers(3, size=shape[:2]),
        "branch_turn": np.zeros(B, int),
        "branch_weight": np.ones(B),
    }


def with_program_arrays(config, method, source, given, rng):
    """Adds the arrays that the method takes and the program's code names. A UserError says that none fit."""
    settings = {key: x for key, x in config.rollout.items() if f"rollout.{key}" not in KEYS}
    named = bind_program(config.rollout.fn, settings).keyword_arguments
    taken = {name for function in method.functions for name in function.inputs} - method.made
    mask = source["mask"]
    if "kind" in named:
        source = source | {"kind": np.tile(PROGRAM_KIND * (np.arange(mask.shape[1]) == 3), (B, 1))}
    source = {name: x for name, x in (source | given(source, rng)).items() if name in taken | {"mask", "reward"}}
    unset = sorted((taken & named) - {*source, *made_by_trainer(method), *method.vocabulary})
    for name, zeros in check_with_zeros(method, source, unset, VOCAB, config)[1].items():
        values = rng.uniform(0.2, 0.8, zeros.shape)
        real = mask.any(tuple(range(zeros.ndim, 3)))
        source[name] = ((values if zeros.dtype.kind == "f" else values > 0.4) * real).astype(zeros.dtype)
    return source


def made_up_source(name, config, method, rng):
    size, given = 1 if "labels" in config.metrics else min(config.group_size or 2, 4), TASKS[name].arrays
    if not config.rollout.fn:
        source = from_source(config, size, rng)
        return source | given(source, rng)
    errors = []
    for tried in dict.fromkeys([max(size, 2), 2, 1]):  # A program may make pairs of larger groups.
        try:
            return with_program_arrays(config, method, from_source(config, tried, rng), given, rng)
        except jaxrl_lm.UserError as error:
            errors.append(error)
    raise errors[0]


def from_roles(method, mask, rng):
    """Readouts and logits. Log-probabilities lie so close together that no ratio is clipped."""
    arrays = {}
    for name, shape in sorted(method.readout_shapes(mask.shape).items()):
        if shape != mask.shape:
            arrays[name] = rng.normal(size=shape) * mask[..., None]
        elif name not in method.vocabulary:
            arrays[name] = rng.uniform(1, 1.1, shape) * mask * (-1 if "logp" in name else 0.3)
    wide = array_names(method.roles, WIDE_OUTPUTS) & method.names
    return arrays | {name: rng.normal(size=(*mask.shape, VOCAB)) for name in sorted(wide)}


@pytest.mark.parametrize("name", recipe_names())
def test_a_recipe_trains_each_of_its_roles_and_no_padding(name):
    config, rng = config_of(name), np.random.default_rng(0)
    for method in build_streams(config):
        widths = dict.fromkeys(method.roles, WIDTH)
        method = dataclasses.replace(method, prompt_ids=B, reward_terms=TERMS, widths=widths)
        check_signatures(method)
        source = made_up_source(name, config, method, rng)
        check_gradient(method, source, from_roles(method, source["mask"], rng))


def check_gradient(method, source, readouts):
    def with_vocabulary(arrays):
        return arrays | {key: function(arrays) * arrays["mask"] for key, function in method.vocabulary.items()}

    @jax.jit
    def step(source, readouts):
        arrays = with_vocabulary(source | readouts | {"step": jax.numpy.int32(0), "key": jax.random.key(0)})
        available = {*arrays, "raw_reward", "state", "unembed", *(x.output for x in method.stages.values())}
        for function in method.functions:
            assert {x for x in function.required if "bootstrap" not in x} <= available, function
        staged = method.run_stages(arrays, method.first_memory())[0]
        gradient = jax.grad(lambda x: method.loss_terms(with_vocabulary(staged | x))["loss"])(readouts)
        return method.measure(staged), gradient

    lowered = step.lower(source, readouts)
    assert rounded_products(lowered) == []
    measured, gradient = jax.device_get(lowered.compile()(source, readouts))
    assert [key for key, x in measured.items() if not np.isfinite(x)] == []
    assert method.trained
    for role, own in method.trained_readouts.items():
        slopes = [gradient[key] for key in array_names([role], own)]
        assert all(np.isfinite(x).all() and not x[~source["mask"]].any() for x in slopes), role
        assert any(x.any() for x in slopes), role
