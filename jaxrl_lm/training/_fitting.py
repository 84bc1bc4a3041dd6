"""Fits a run to the memory of its devices: the mesh, the size of a microbatch, and what is left for sampling.

`train` and `plan` both choose here. The choice reads the config and the models' shapes, and no data.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import Mesh
from ml_collections import ConfigDict

from jaxrl_lm.config import sections
from jaxrl_lm.judges import with_scoring
from jaxrl_lm.models import locate_model, read_decoder_config, read_json, trainable_params
from jaxrl_lm.runtime import (
    GIB,
    Model,
    backward_bytes,
    bytes_per_device,
    candidate_meshes,
    describe_mesh,
    describe_model,
    forward_bytes,
    kept_bytes,
    make_mesh,
    reading_bucket,
    row_shards,
    usable_memory,
    with_heads,
)
from jaxrl_lm.training._adapters import with_adapters
from jaxrl_lm.training._method import Streams
from jaxrl_lm.training._optimizer import build_optimizer, role_settings
from jaxrl_lm.training._policy import describe_policy
from jaxrl_lm.training._programs import sampled_roles
from jaxrl_lm.training._roles import Role, build_roles, on_bases

# The bounds on a microbatch's tokens per device. At the largest, moving the weights takes a tenth of the time.
_TOKENS = (16384, 12288, 8192, 6144, 4096, 3072, 2048, 1024, 512)
_BATCH_ARRAYS, _READOUT_COPIES = 10, 6  # How many `[B, G, T]` arrays a stream holds, and how many of each readout.
# Of what is free. A cache is a few huge arrays, which must find room between whatever training has left behind.
_ENGINE_SHARE = 5 / 6
_UNSET_AXES = {"data": 1, "fsdp": -1, "tensor": 1}


@dataclasses.dataclass(frozen=True)
class Fit:
    """The sizes are those of one device. A CPU has none."""

    mesh: Mesh
    memory: int | None = None  # The bytes that the other two count on.
    tokens: int | None = None  # The most in a microbatch, unless one episode has more.
    engine_memory: int | None = None  # The bytes for all engines together.

    def sizes(self) -> dict[str, int | None]:
        """For a run's record."""
        return {"memory": self.memory, "tokens": self.tokens, "engine_memory": self.engine_memory}

    def summary(self) -> str:
        sampling = (self.engine_memory or 0) / GIB
        return (
            f"Mesh: {describe_mesh(self.mesh)}. Each device takes up to {self.tokens} tokens of a microbatch, or one "
            f"longer episode, and has {sampling:.1f} GiB for sampling."
        )


def is_mesh_free(config: ConfigDict) -> bool:
    """Whether the config leaves it to the devices' memory how the weights are split."""
    return config.mesh.fsdp is None and config.mesh.tensor is None


def mesh_as_given(config: ConfigDict, devices: Sequence[Any]) -> Mesh:
    """The config's mesh. An axis that is not set is 1, but for fsdp, which takes what is left."""
    return make_mesh(*(config.mesh[axis] or size for axis, size in _UNSET_AXES.items()), devices=devices)


def describe_devices(devices: Sequence[Any]) -> str:
    return f"{len(devices)} x {devices[0].device_kind}"


def choose_fit(
    config: ConfigDict,
    streams: Streams,
    devices: Sequence[Any],
    memory: int | None,
    *,
    stored: Mapping[str, Any] | None = None,
    slices: int | None = None,
) -> Fit:
    """Chooses what the config leaves open, and fills in its mesh. If nothing fits, this is what comes nearest.

    Args:
      config: the run's.
      streams: its methods.
      devices: all hosts'.
      memory: the bytes that JAX may use on each, or None on a CPU.
      stored: the record of a run that is resumed. On the same devices, it keeps its choices.
      slices: how many slices the devices form, if they do not say.
    """
    if memory is None:
        config.mesh.update({axis: config.mesh[axis] or size for axis, size in _UNSET_AXES.items()})
        return Fit(mesh_as_given(config, devices))
    memory = usable_memory(memory)
    if stored and stored.get("devices") != describe_devices(devices):
        stored = None
    if stored and is_mesh_free(config) and config.mesh.data in (None, stored["config"]["mesh"]["data"]):
        config.mesh.update(stored["config"]["mesh"])
    if is_mesh_free(config):
        needs = _on_best_mesh(config, streams, devices, memory, slices)
    else:
        needs = Needs(config, streams, mesh_as_given(config, devices))
    config.mesh.update(dict(needs.mesh.shape))
    if stored and _still_holds(stored, config, memory):
        return Fit(needs.mesh, **stored["fit"])
    tokens = next((x for x in _TOKENS if needs.training(x) <= memory), _TOKENS[-1])
    return Fit(needs.mesh, memory, tokens, max(int(_ENGINE_SHARE * (memory - needs.beside_engines())), 0))


def _still_holds(stored: Mapping[str, Any], config: ConfigDict, memory: int) -> bool:
    """Whether a run's sizes were chosen for this mesh and this way to recompute, and for no more than this memory."""
    old = stored["config"]
    is_alike = old["mesh"] == config.mesh.to_dict() and old["model"]["remat"] == config.model.remat
    return bool(is_alike and "fit" in stored and stored["fit"]["memory"] <= memory)


def _on_best_mesh(
    config: ConfigDict, streams: Streams, devices: Sequence[Any], memory: int, slices: int | None
) -> "Needs":
    """The first mesh on which the longest episode fits and every shard of the batch has an episode."""
    shape = read_decoder_config(locate_model(config.model.path, weights=False))
    meshes = list(candidate_meshes(shape, devices, config.mesh.data, slices))
    episodes = config.batch_size * (config.group_size or 2) // config.minibatches
    # More devices than key heads would repeat work, so a small batch does not lead that far.
    useful = [x for x in meshes if shape.num_kv_heads % x.shape["tensor"] == 0]
    first = next((x for x in useful if row_shards(x) <= episodes), useful[-1])
    tried = []
    for mesh in meshes[meshes.index(first) :]:
        tried.append(needs := Needs(config, streams, mesh))
        if needs.least() <= memory:
            return needs
    return min(tried, key=Needs.least)


class Needs:
    """Estimates of the bytes that a run needs on each device of a mesh."""

    def __init__(self, config: ConfigDict, streams: Streams, mesh: Mesh) -> None:
        self.mesh, self._config = mesh, config
        policy = describe_policy(config, mesh, shapes_only=True)
        roles = with_adapters(config.lora, build_roles(config, policy, streams, sampled_roles(config, streams.names)))
        own = {name: role.own(role.abstract_params()) for name, role in roles.items()}
        trained = {name: trainable_params(own[name]) for name in streams.trained}
        moments = [build_optimizer(role_settings(config, x), 1, p).abstract_state(p, mesh) for x, p in trained.items()]
        self._models = [role.model for role in roles.values()]
        self._trained = [roles[name].model for name in trained]
        self._judges = [x for x in reward_models(config, mesh).values() if x]
        params = on_bases(roles, own, Role.abstract_base), [x.params for x in self._judges]
        self._resident = bytes_per_device((params, moments))
        # The sum so far, a microbatch's own, and that of earlier streams.
        self._gradients = bytes_per_device(trained) * (2 + (len(streams.methods) > 1))
        self._arrays = _array_bytes(config, streams, roles)

    def training(self, tokens: int) -> int:
        """With so many tokens of a microbatch on each device."""
        kept = sum(kept_bytes(model, tokens) for model in self._trained)
        backward = [backward_bytes(model, tokens, not self._config.lora.rank) for model in self._trained]
        scratch = max(*backward, *(forward_bytes(model, tokens) for model in self._models), 0)
        return self._resident + self._gradients + self._arrays + kept + scratch

    def least(self) -> int:
        """With the smallest microbatch that the config allows."""
        microbatch = self._config.microbatch
        return self.training((microbatch.rows or 1) * (microbatch.length or self._config.max_length))

    def beside_engines(self) -> int:
        """Reward models read episodes while others are being sampled, and a user's program may read with any role."""
        longest = self._config.max_length
        tokens = reading_bucket(self.mesh, longest, 2 * longest).length
        readers = self._judges + (self._models if self._config.rollout.fn is not None else [])
        return self._resident + max((forward_bytes(model, tokens) for model in readers), default=0)


def _array_bytes(config: ConfigDict, streams: Streams, roles: Mapping[str, Role]) -> int:
    """Of the arrays that losses and stages take. Every device has them whole."""
    turns = config.env.max_turns if config.env.fn else 1
    actions = config.rollout.max_actions or turns * config.max_new_tokens
    shape = config.batch_size, config.group_size or 2, config.max_length if config.source == "data" else actions
    widths = {name: role.model.decoder.config.width for name, role in roles.items()}
    readouts = [
        x for method in streams for x in dataclasses.replace(method, widths=widths).readout_shapes(shape).values()
    ]
    others = len(streams.methods) * _BATCH_ARRAYS * math.prod(shape)
    return 4 * (others + _READOUT_COPIES * sum(map(math.prod, readouts)))


def reward_models(config: ConfigDict, mesh: Mesh) -> dict[str, Model | None]:
    """With abstract parameters, by the name of the term. A DistilBERT, which is small, is None."""

    def describe(path: str) -> Model | None:
        if read_json(locate_model(path, weights=False) / "config.json").get("model_type") == "distilbert":
            return None
        model = describe_model(path, mesh, "float32", shapes_only=True)
        model = with_scoring(model, model.decoder.config.scoring)
        return with_heads(model, ["value"] if model.decoder.config.classifier else [])

    return {term or "reward": describe(x["model"]) for term, x in sections(config.reward).items() if "model" in x}
