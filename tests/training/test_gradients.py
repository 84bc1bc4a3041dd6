"""The accumulated gradient must be that of the whole batch, whatever the loss and however the batch is split."""

import gc
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import losses, mdp
from jaxrl_lm.runtime import Bucket, Trajectory, TrajectoryGroup, pack, trajectory_arrays
from jaxrl_lm.training._gradients import Coupling, ForwardPass, GradientAccumulator
from tests.helpers import distance, flat, single_device, tiered

PROMPTS = [[5, 6, 7], [8], [9, 10], [11, 12, 13, 14]]
RESPONSES = [[[20], [21, 22, 23]], [[24, 25, 26, 27, 28], [24, 29]], [[30, 31], [32, 33, 34, 35]], [[36, 37], [38]]]
GROUPS = [TrajectoryGroup(p, [Trajectory(x, [0] * len(x)) for x in r]) for p, r in zip(PROMPTS, RESPONSES, strict=True)]
SHAPE = (4, 2, 5)
ARRAYS = trajectory_arrays(GROUPS, SHAPE) | {
    "ref_logp": np.random.default_rng(0).uniform(-7, -5, SHAPE).astype(np.float32)
}
ARRAYS["step"] = 0


def gradient_of(model, loss):
    return GradientAccumulator(ForwardPass({"policy": model}, {"policy": ("logp",)}), ["policy"], loss)


def dpo(x):
    return losses.dpo(x["logp"], x["ref_logp"], x["mask"])


def batch_baseline(x):
    """Couples the groups behind a stop_gradient, as KTO does."""
    returns = mdp.masked_sum(x["logp"] - x["ref_logp"], x["mask"])
    return jax.nn.sigmoid(returns - jax.lax.stop_gradient(returns.mean())).mean()


def likelier_half(x):
    """Couples the groups through a threshold, which has no derivative at all."""
    median = jnp.nanmedian(jnp.where(x["mask"], x["logp"], jnp.nan))
    return losses.sft(x["logp"], x["mask"] & (x["logp"] > median + 1e-3))


def undefined_at_zero(x):
    return mdp.token_mean(jnp.log(-jnp.where(x["mask"], x["logp"], -1)), x["mask"]) ** 2


def sft(reduction):
    return lambda x: losses.sft(x["logp"], x["mask"], reduction=reduction)


LOSSES = {fn.__name__: fn for fn in (dpo, batch_baseline, likelier_half, undefined_at_zero)}
LOSSES |= {name: sft(name) for name in ("token_mean", "length_mean", "episode_sum")}


@pytest.fixture(scope="module")
def model(llama):
    return jaxrl_lm.load_model(llama, mesh=single_device())


@pytest.mark.parametrize("name", tiered(LOSSES, quick=["dpo", "batch_baseline"], slow=["likelier_half"]))
def test_microbatches_split_groups_and_devices_leave_the_gradient_alone(llama, model, name):
    loss, whole = LOSSES[name], model.pack(PROMPTS, RESPONSES)
    value, expected = jax.jit(jax.value_and_grad(lambda p: loss(ARRAYS | model.readouts(p, whole))))(model.params)
    sharded = jaxrl_lm.load_model(llama, mesh=jaxrl_lm.make_mesh(2, 1, 4))
    for subject, bucket, count, split in (
        (model, Bucket(1, 8), 4, 0),
        (model, Bucket(1, 7), 5, 2),
        (sharded, Bucket(2, 8), 2, 0),
    ):
        packed = pack(GROUPS, SHAPE, bucket, subject.mesh)
        assert (len(packed.microbatches), sum(packed.is_partial)) == (count, split)
        gradient, values = gradient_of(subject, loss)({"policy": subject.params}, packed, ARRAYS)
        assert loss(ARRAYS | values) == pytest.approx(float(value), rel=1e-5)
        assert distance(gradient, expected) < 1e-5


@pytest.mark.parametrize(
    ("loss", "coupling", "reads"),
    [(LOSSES["length_mean"], Coupling.NOTHING, 0), (dpo, Coupling.EPISODES, 2), (batch_baseline, Coupling.GROUPS, 5)],
)
def test_only_a_coupled_loss_pays_for_a_forward_pass_and_remembering_it_changes_no_bit(model, loss, coupling, reads):
    gradient, packed = gradient_of(model, loss), pack(GROUPS, SHAPE, Bucket(1, 7), model.mesh)
    gradient.jitted_forward = mock.Mock(wraps=gradient.jitted_forward)
    first = gradient(params := {"policy": model.params}, packed, ARRAYS)
    assert (gradient._coupling, gradient.jitted_forward.call_count) == (coupling, reads)
    for gradient._coupling in Coupling:
        np.testing.assert_array_equal(flat(gradient(params, packed, ARRAYS)), flat(first))


def test_memory_does_not_grow_with_the_number_of_microbatches(model):
    gradient, alive = gradient_of(model, LOSSES["length_mean"]), []
    accumulate, shape = gradient.jitted_accumulate, (40, 2, 5)

    def counting(*arguments):
        alive.append(sum(x.nbytes for x in jax.live_arrays()))
        return accumulate(*arguments)

    gradient.jitted_accumulate = counting
    packed = pack(GROUPS * 10, shape, Bucket(1, 8), model.mesh)
    gc.collect()
    gradient({"policy": model.params}, packed, trajectory_arrays(GROUPS * 10, shape) | {"step": 0})
    assert len(alive) == 40 and max(alive[1:]) <= alive[1]
