"""Remembers what frozen roles say of the data's own responses, across epochs and runs.

A readout's last bits depend on the rows that it was packed with. So a run keeps, group by group, the values that it
saw first, beside its checkpoints; and runs share only whole batches, which are the same bit for bit whether they are
fetched or computed. No number of a run then depends on what other runs have left, or on when it was resumed.
"""

import functools
import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

import jaxrl_lm.models
import jaxrl_lm.runtime
from jaxrl_lm.data import digest
from jaxrl_lm.files import cache_folder, is_remote
from jaxrl_lm.models import Params, find_lora
from jaxrl_lm.runtime import READOUTS, Trajectory, TrajectoryGroup, trajectory_arrays
from jaxrl_lm.training._array_store import ArrayStore
from jaxrl_lm.training._binding import HIDDEN, POLICY, Arrays, array_names
from jaxrl_lm.training._plan import Plan


class ReferenceCache:
    """`names` are the arrays that it gives: none if there is no `workdir`, or if the episodes are sampled."""

    def __init__(self, plan: Plan, workdir: Path | None) -> None:
        self._plan, setting, method = plan, plan.config.reference_cache, plan.method
        # Several hosts would have to agree on each hit, or one would wait for the others' forward pass.
        workdir = None if workdir is None or is_remote(workdir) else workdir  # SQLite needs a disk.
        is_on = workdir and setting != "off" and plan.config.source == "data" and jax.process_count() == 1
        # A role whose logits are needed runs with each gradient anyway, and hidden states are too large to keep.
        others = {POLICY, *method.trained, *method.live_readouts}
        others |= {role for role, readouts in method.readouts.items() if HIDDEN in readouts}
        frozen = [name for name, role in plan.roles.items() if is_on and name not in others and not role.follows]
        self._roles = [name for name in frozen if array_names([name], READOUTS) & method.names_before_update]
        self.names = array_names(self._roles, READOUTS) & method.names_before_update
        if workdir and self.names:
            self._own = ArrayStore(workdir)
            self._shared = (
                None if setting == "run" else ArrayStore(Path(setting).expanduser() if setting else cache_folder())
            )
        self._models: str | None = None

    def read(
        self,
        params: Mapping[str, Params],
        groups: Sequence[TrajectoryGroup],
        shape: tuple[int, int, int],
        compute: Callable[[], Arrays],
    ) -> Arrays:
        """The arrays `names` for a batch. `compute` gives them by a forward pass."""
        if not self.names or not groups:
            return compute()
        self._models = self._models or self._describe_models(params)
        names, mask = sorted(self.names), trajectory_arrays(groups, shape)["mask"]
        keys = [_key(self._models, group.prompt, list(map(_fields, group.trajectories))) for group in groups]
        known = self._own.get(keys)
        if not known.keys() >= set(keys):
            flat = self._batch(keys, lambda: np.stack([np.asarray(x)[mask] for _, x in sorted(compute().items())], -1))
            parts = np.split(flat, len(names) * np.cumsum(mask.sum((1, 2))))
            # Of a group that is in the batch twice, the first counts.
            new = {key: x for key, x in reversed(list(zip(keys, parts, strict=False))) if key not in known}
            self._own.put(new)
            known |= new
        values = np.zeros((*mask.shape, len(names)), np.float32)
        values[mask] = np.concatenate([known[key] for key in keys]).reshape(-1, len(names))
        return {name: values[..., i] for i, name in enumerate(names)}

    def _batch(self, keys: Sequence[bytes], compute: Callable[[], np.ndarray]) -> np.ndarray:
        key = _key(self._program, [x.hex() for x in keys])
        if self._shared and (found := self._shared.get([key])):
            return found[key]
        flat = compute().ravel()
        if self._shared:
            self._shared.put({key: flat})
        return flat

    def _describe_models(self, params: Mapping[str, Params]) -> str:
        """All that decides a readout besides the tokens. Every byte of the weights counts, as they are in memory."""
        weights = hashlib.sha256()
        for path, x in jax.tree.leaves_with_path({role: params[role] for role in self._roles}):
            weights.update(f"{jax.tree_util.keystr(path)} {x.dtype} {x.shape}".encode())
            # NumPy's view of an array stays in memory as long as the array does, so it is taken of a copy.
            weights.update(np.ascontiguousarray(x.copy()).view(np.uint8).data)
        for lora in filter(None, (find_lora(params[role]) for role in self._roles)):
            weights.update(repr(lora).encode())
        decoders = [self._plan.roles[role].model.decoder for role in self._roles]
        models = [(repr(decoder.config), np.dtype(decoder.dtype).name) for decoder in decoders]
        return digest([weights.hexdigest(), models, self._plan.config.temperature, sorted(self.names)])

    @functools.cached_property
    def _program(self) -> str:
        """All that decides the last bits: shapes, devices, settings, and the code, which its user may have edited."""
        plan, mesh = self._plan, self._plan.policy.mesh
        files = [x for part in (jaxrl_lm.models, jaxrl_lm.runtime) for x in sorted(Path(part.__path__[0]).glob("*.py"))]
        code = [jax.__version__, jaxlib.__version__, *(hashlib.sha256(x.read_bytes()).hexdigest() for x in files)]
        settings = [jax.default_matmul_precision.value, *map(os.getenv, ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))]
        shapes = [plan.rollouts.programs.shape, plan.config.minibatches, repr(plan.buckets), plan.config.model.remat]
        return digest([code, settings, shapes, dict(mesh.shape), mesh.devices.flat[0].device_kind])


def _fields(episode: Trajectory) -> dict[str, Any]:
    """The data's responses never have a set of allowed tokens, and stored keys were made without that field."""
    return {name: x for name, x in vars(episode).items() if name != "allowed"}


def _key(*parts: object) -> bytes:
    return hashlib.sha256(json.dumps(parts, default=lambda x: x.tolist()).encode()).digest()
