"""What to change in a run that does not fit its devices."""

import contextlib
import math
from collections.abc import Collection, Iterator
from typing import Literal

from ml_collections import ConfigDict

from jaxrl_lm.errors import advising
from jaxrl_lm.models import trainable_params
from jaxrl_lm.runtime import GIB, bytes_per_device, count_slices, on_cpu, row_shards
from jaxrl_lm.training._plan import Plan
from jaxrl_lm.training._step import Trainer

# What decides a program's memory: the weights and the optimiser's state, a microbatch, or an engine.
Kind = Literal["state", "rows", "decoding"]
_STATE_SHARE = 0.6  # Of the memory. Activations need the rest.


def while_running(trainer: Trainer, activity: str, *kinds: Kind) -> contextlib.AbstractContextManager[None]:
    """Adds advice to an error of the block that says that memory ran out."""
    return advising(lambda: " ".join([f"That was while {activity}.", *remedies(trainer, kinds)]))


def remedies(trainer: Trainer, failed: Collection[Kind], slices: int | None = None) -> list[str]:
    """What helps programs of the `failed` kinds, the likeliest first."""
    plan, state = trainer.plan, state_bytes(trainer)
    memory = plan.fit.memory or math.inf
    for_state = list(_for_state(plan, state, slices or count_slices(list(plan.policy.mesh.devices.flat))))
    if failed and state > memory:
        return for_state
    found = [*(_for_decoding(plan) if "decoding" in failed else ()), *(_for_rows(plan) if "rows" in failed else ())]
    if "state" in failed or (failed and state > _STATE_SHARE * memory):
        found = [*for_state, *found]
    return list(dict.fromkeys(found))


def state_bytes(trainer: Trainer) -> int:
    """What no batch size or length lowers on a device: the roles' weights, the optimiser's state and a gradient."""
    state = trainer.abstract_state
    gradients = sum(bytes_per_device(trainable_params(state.params[role])) for role in trainer.plan.streams.trained)
    return bytes_per_device((state.params, state.optimizer, state.memory)) + gradients


def _for_state(plan: Plan, size: int, slices: int) -> Iterator[str]:
    state = f"Weights, optimiser state and gradients alone take {size / GIB:.1f} GiB of each device."
    if plan.policy.mesh.shape["data"] > slices:
        yield f"{state} mesh.data repeats them: lower it to {slices}, and raise mesh.fsdp or mesh.tensor."
    elif plan.fit.memory:
        times = 2 ** max(math.ceil(math.log2(size / (_STATE_SHARE * plan.fit.memory))), 1)
        yield f"{state} Use {times} times the chips, or chips with more memory."
    else:
        yield f"{state} Use a smaller model."
    if plan.config.lora.rank is None:
        yield "Train an adapter, with --config.lora.rank=16. It needs one frozen copy of the weights."


def _for_decoding(plan: Plan) -> Iterator[str]:
    config = plan.config
    if config.source == "data":
        yield "Only evaluations sample. --config.eval.samples=0 turns that off."
    elif config.rollout.slots:
        yield f"Lower rollout.slots, which is {config.rollout.slots}, or leave it to the memory."
    else:
        yield f"Decode fewer sequences at once, as with --config.rollout.slots={max(plan.policy.mesh.size, 8)}."
    yield f"Lower max_new_tokens, which is {config.max_new_tokens}, or max_length. The cache grows with them."
    yield from _bfloat16(config)


def _for_rows(plan: Plan) -> Iterator[str]:
    config, mesh, bucket = plan.config, plan.policy.mesh, plan.buckets.usual
    if not config.model.remat:
        yield "Recompute the layers in the backward pass, with --config.model.remat=true."
    if bucket.rows > row_shards(mesh) or bucket.length > config.max_length + 127:
        yield (
            "Give each device one short row at a time, with --config.microbatch.rows=1 "
            f"--config.microbatch.length={config.max_length}."
        )
    fsdp, tensor = mesh.shape["fsdp"], mesh.shape["tensor"]
    if fsdp % 2 == 0 and plan.policy.decoder.config.num_heads % (2 * tensor) == 0 and not on_cpu(mesh):
        yield (
            "Only mesh.tensor splits a row's activations and logits. Try "
            f"--config.mesh.data={mesh.shape['data']} --config.mesh.fsdp={fsdp // 2} --config.mesh.tensor={2 * tensor}."
        )
    yield from _bfloat16(config)
    yield f"Lower max_length, which is {config.max_length}. Activations grow with it."
    if (array := 4 * math.prod(plan.rollouts.programs.shape)) > GIB / 8:
        yield f"Lower batch_size or group_size. Each of a loss's arrays takes {array / GIB:.1f} GiB of every device."


def _bfloat16(config: ConfigDict) -> Iterator[str]:
    if config.compute_dtype != "bfloat16":
        yield "Halve the copies of the weights, with --config.compute_dtype=bfloat16."
