"""Devices of a named machine, which can be compiled for on any other. libtpu does that for a TPU."""

import contextlib
import importlib.util
import itertools
import math
import os
import warnings
from collections.abc import Iterator
from typing import Any

from jax.experimental import topologies

from jaxrl_lm.accelerators import Gpu, Tpu
from jaxrl_lm.errors import UserError, summarize
from jaxrl_lm.launch._libtpu import LIBTPU_INIT_ARGS
from jaxrl_lm.planning import _cuda

# The first two keep libtpu from asking a cloud's metadata server what machine this is. The others answer in its place.
_NO_CLOUD = {
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
}
_CUBE = 4  # Large slices of v4, v5p and tpu7x are built from cubes with this many chips on a side.
_loaded: list[str] = []  # The flags with which this process has loaded libtpu, which reads them only once.


@contextlib.contextmanager
def compiler_environment(machine: Tpu | Gpu) -> Iterator[None]:
    """For as long as the compiler is used. A real job must not inherit these settings, which hide its other hosts."""
    settings = _cuda.ENVIRONMENT
    if isinstance(machine, Tpu):
        flags = " ".join([*LIBTPU_INIT_ARGS[machine.generation], *os.environ.get("LIBTPU_INIT_ARGS", "").split()])
        settings = _NO_CLOUD | {"LIBTPU_INIT_ARGS": flags}
    before = {name: os.environ[name] for name in settings.keys() & os.environ.keys()}
    os.environ.update(settings)
    try:
        with warnings.catch_warnings():  # A cached program cannot be read back without its device.
            warnings.filterwarnings("ignore", ".*persistent compilation cache")
            yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def has_other_flags() -> bool:
    """Whether an earlier plan in this process fixed other flags than those of the present `compiler_environment`."""
    return any(flags != os.environ["LIBTPU_INIT_ARGS"] for flags in _loaded[:1])


def sides(tpu: Tpu) -> tuple[int, ...]:
    """The chips along each axis of a slice, as near to a square or a cube as it can be."""
    axes = 2 if tpu.generation in ("v5e", "v6e") else 3
    if (axes, tpu.chips) == (3, 4):
        return 2, 2, 1
    unit = _CUBE if axes == 3 and tpu.chips >= _CUBE**3 else 1
    count = tpu.chips // unit**axes
    factors = itertools.combinations_with_replacement([x for x in range(1, count + 1) if count % x == 0], axes)
    return tuple(unit * x for x in min((x for x in factors if math.prod(x) == count), key=sum))


def _has_libtpu() -> bool:
    return bool(os.environ.get("TPU_LIBRARY_PATH") or importlib.util.find_spec("libtpu"))


def describe(machine: Tpu | Gpu, slices: int = 1) -> tuple[list[Any], int]:
    """The devices, and the bytes of memory that a program can use on each."""
    return _describe_tpu(machine, slices) if isinstance(machine, Tpu) else _cuda.describe(machine)


def _describe_tpu(tpu: Tpu, slices: int) -> tuple[list[Any], int]:
    if not _has_libtpu():
        raise UserError(
            "Planning needs libtpu, the TPU's compiler, which runs on x86-64 Linux without a TPU. It comes with the "
            "extra tpu: in the folder of jaxrl-lm, run pip install '.[tpu]'"
        )
    shape = sides(tpu)
    options: dict[str, Any] = {"num_slices": slices} if slices > 1 else {}
    options |= {"chips_per_host_bounds": (*shape, 1)} if tpu.hosts == 1 and len(shape) == 2 else {}
    try:
        devices = topologies.get_topology_desc(
            f"{tpu.generation}:{'x'.join(map(str, shape))}", "tpu", **options
        ).devices
    except RuntimeError as error:
        raise UserError(
            f"libtpu cannot describe a {tpu.name} ({summarize(error)}). It serves one process on a machine at a time, "
            "so wait for any other plan or TPU job to end. Otherwise upgrade jax[tpu]."
        ) from error
    _loaded.append(os.environ["LIBTPU_INIT_ARGS"])
    first: Any = devices[0]
    return devices, first.device_memory_bytes_limit
