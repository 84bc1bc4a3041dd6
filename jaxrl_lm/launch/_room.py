"""Chooses where the workers keep the weights that they download. Each fetches all of them."""

from collections.abc import Mapping

from jaxrl_lm.errors import UserError
from jaxrl_lm.files import is_remote
from jaxrl_lm.launch._job import Job

Downloads = Mapping[str, int | None]  # The bytes of each model, if they are known.

_ON_DISK = 40 * 2**30  # What the system, the packages and an export leave of a boot disk of 100 GB.
_MEMORY_PER_CHIP = {"v4": 100e9, "v5e": 48e9, "v5p": 112e9, "v6e": 176e9, "tpu7x": 240e9}  # The host's, in bytes.
_SHARE_OF_MEMORY = 0.75


def memory_for_weights(downloads: Downloads, job: Job) -> int:
    """The bytes of each host's memory to keep downloads in, or 0 if they go to the boot disk."""
    tpu = job.tpu
    room = int(_SHARE_OF_MEMORY * _MEMORY_PER_CHIP[tpu.generation] * tpu.chips / job.hosts)
    sizes = [size for name, size in downloads.items() if not _has_own_cache(name, job)]
    size = sum(x or 0 for x in sizes)
    if None in sizes and size <= room:
        return room if room > _ON_DISK else 0
    if size <= _ON_DISK:
        return 0
    if size > room:
        raise UserError(
            f"Each worker would download {size / 2**30:.0f} GiB of weights, and one of a {tpu.name} has room for "
            f"{max(room, _ON_DISK) / 2**30:.0f}. Take a TPU whose hosts have more memory, put the models under "
            "--mounted, or name a larger disk with --env HF_HOME=DIR (hub) and --env JAXRL_LM_CACHE=DIR (gs://)."
        )
    return room


def _has_own_cache(model: str, job: Job) -> bool:
    variables = {"JAXRL_LM_CACHE"} if is_remote(model) else {"HF_HOME", "HF_HUB_CACHE"}
    return bool(variables & job.variables.keys())
