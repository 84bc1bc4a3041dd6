"""Devices of named GPUs, for which JAX's CUDA plugin compiles on any machine."""

import importlib.util
from typing import Any

from jax.experimental import topologies

from jaxrl_lm.accelerators import Card, Gpu, gpu_share
from jaxrl_lm.errors import UserError, summarize

# The plugin would otherwise look for a driver, and for libraries that only running needs.
ENVIRONMENT = {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
# Autotuning runs kernels, and CUB asks a device how much scratch memory a sort takes.
COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_cub_radix_sort": False}


def has_plugin() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def describe(gpu: Gpu) -> tuple[list[Any], int]:
    """The devices, and the bytes of memory that JAX takes on each."""
    limit = int(gpu_share() * gpu.card.memory)
    if not has_plugin():
        raise UserError(
            "Planning for GPUs needs JAX's CUDA plugin, which compiles on Linux without a GPU. In the folder of "
            "jaxrl-lm, run pip install '.[gpu]', or pip install '.[gpu-plan]' for the compiler alone."
        )
    topology = f"1x{gpu.hosts}x{gpu.chips // gpu.hosts}"  # Slices, hosts and devices.
    try:
        found = topologies.get_topology_desc(gpu.name, "cuda", target_config=_target(gpu.card), topology=topology)
    except RuntimeError as error:
        raise UserError(
            f"JAX's CUDA plugin cannot describe {gpu.name} ({summarize(error)}). Set JAX_PLATFORMS=cpu before JAX "
            "starts, and see that the plugin has the version of jaxlib."
        ) from error
    return found.devices, limit


def _target(card: Card) -> str:
    """The card as XLA's `GpuTargetConfigProto`, in text form."""
    is_ampere = card.compute_capability == 8
    shared_memory = (164 if is_ampere else 228) * 1024
    fields = {
        "core_count": card.cores,
        "fpus_per_core": 64 if is_ampere else 128,
        "clock_rate_ghz": card.clock_ghz,
        "device_memory_size": card.memory,
        "memory_bandwidth": int(card.rates.memory),
        "l2_cache_size": card.l2_cache,
        "shared_memory_per_core": shared_memory,
        "shared_memory_per_block_optin": shared_memory - 1024,
        "shared_memory_per_block": 48 * 1024,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 65536,
        "registers_per_core_limit": 65536,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
    }
    features = "NONE" if is_ampere else "ACCELERATED_FEATURES"
    capability = f"cuda_compute_capability {{ major: {card.compute_capability} feature_extension: {features} }}"
    device = " ".join([*(f"{name}: {value}" for name, value in fields.items()), capability])
    return (
        f'gpu_device_info {{ {device} }} platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} '
        f'device_description_str: "{card.kind}"'
    )
