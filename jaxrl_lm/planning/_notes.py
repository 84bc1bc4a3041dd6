"""What the user of a plan should know of its assumptions."""

import math
from collections.abc import Iterator

import jax
from ml_collections import ConfigDict

from jaxrl_lm.accelerators import Gpu, Tpu, gpu_share
from jaxrl_lm.planning._layout import Layout
from jaxrl_lm.runtime import GIB, row_shards


def notes(layout: Layout, given: ConfigDict, machine: Tpu | Gpu, slices: int) -> Iterator[str]:
    """`given` is the config before defaults were filled in."""
    config, mesh = layout.plan.config, layout.mesh
    if not layout.is_full:
        yield f"batch_size={config.batch_size} leaves some of the batch's {row_shards(mesh)} shards idle. Raise it."
    matrices = [(path, x) for path, x in jax.tree.leaves_with_path(layout.plan.policy.params) if x.size > 2**24]
    shards = mesh.shape["fsdp"] * mesh.shape["tensor"]
    uneven = [path for path, x in matrices if math.prod(x.sharding.shard_shape(x.shape)) * shards > x.size]
    if names := [jax.tree_util.keystr(x, simple=True, separator=".") for x in uneven if "lora" not in str(x[-1])]:
        yield f"mesh.fsdp or mesh.tensor does not divide an axis of {', '.join(names)}, so that axis stays whole."
    if given.group_size is None:
        yield f"group_size would come from the data, and is taken to be {config.group_size}. Set it if that is wrong."
    for name in (name for name, model in layout.judges.items() if model is None):
        yield f"The DistilBERT of {name} is not counted. Its weights are on every chip."
    if layout.plan.has_program:
        yield (
            "rollout.fn is not run. It is taken to sample batch_size groups of group_size episodes for each stream, "
            "from that stream's role."
        )
    if slices > 1:
        yield "The estimate leaves out the network between slices, which gradients cross after each microbatch."
    if isinstance(machine, Gpu):
        yield (
            f"JAX is taken to have {gpu_share():.0%} of each GPU's {machine.card.memory / GIB:.1f} GiB, as under "
            f"`jaxrl-lm train`. In Python, set XLA_PYTHON_CLIENT_MEM_FRACTION={gpu_share()} before JAX starts."
        )
    if isinstance(machine, Gpu) and machine.hosts > 1:
        yield "The estimate counts all collectives at the speed of NVLink. The network between nodes is slower."
