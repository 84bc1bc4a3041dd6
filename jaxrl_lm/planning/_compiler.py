"""Compiles calls for accelerators that are not there, and reads their memory and collectives from the result.

libtpu compiles for TPUs and JAX's CUDA plugin for GPUs, each on any Linux machine.
"""

import contextlib
import dataclasses
import importlib.util
import itertools
import math
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from jaxrl_lm.accelerators import Card, Gpu, Tpu, gpu_share
from jaxrl_lm.errors import UserError, summarize
from jaxrl_lm.launch import LIBTPU_INIT_ARGS
from jaxrl_lm.planning._calls import PlannedCall
from jaxrl_lm.runtime import bytes_per_device

# The first two keep libtpu from asking a cloud's metadata server what machine this is. The others answer in its place.
_NO_CLOUD = {
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
}
_CUBE = 4  # Large slices of v4, v5p and tpu7x are built from cubes with this many chips on a side.
_loaded: list[str] = []  # The flags with which this process has loaded libtpu, which reads them only once.
# The CUDA plugin would otherwise look for a driver, and for libraries that only running needs.
_CUDA_ENVIRONMENT = {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
# Autotuning runs kernels, and CUB asks a device how much scratch memory a sort takes.
CUDA_COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_cub_radix_sort": False}
# The ways in which versions of libtpu say how much a program asked for.
_ASKED = re.compile(
    r"\(([\d.]+)([KMGT])\) exceeds available HBM|Used ([\d.]+)([KMGT]) of \S+ hbm|Allocation \(size=(\d+)()\)"
)
_UNITS = ("", "K", "M", "G", "T")
# The parts of a compiled program's text.
_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][a-z-]*)\((.*)", re.MULTILINE)
_CALLED = re.compile(r"\b(?:body|calls|to_apply|true_computation|false_computation|branch_computations)=(\{.*?\}|\S+)")
_NAME = re.compile(r"[A-Za-z_][\w.-]*")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\w*\[([\d,]*)\]")


class Collective(NamedTuple):
    """A collective in a compiled program, and how often its loops run it."""

    kind: str
    shape: str
    size: int  # The bytes of its larger side, on one device.
    runs: int


@dataclasses.dataclass(frozen=True)
class CompiledCall:
    """What the compiler made of a call. Sizes are bytes on one device."""

    call: PlannedCall
    fits: bool
    total: int  # At the call's peak, with all that stays on the device meanwhile.
    arguments: int
    temporary: int | None = None  # None if the compiler refused the call.
    collectives: Sequence[Collective] = ()


@contextlib.contextmanager
def compiler_environment(machine: Tpu | Gpu) -> Iterator[None]:
    """Sets the compiler's variables for a while. A real job must not inherit them: they hide its hosts."""
    settings = _CUDA_ENVIRONMENT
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


def slice_shape(tpu: Tpu) -> tuple[int, ...]:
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


def describe_machine(machine: Tpu | Gpu, slices: int = 1) -> tuple[list[Any], int]:
    """Devices that can only be compiled for, and the bytes of memory that JAX may use on each."""
    return _describe_tpu(machine, slices) if isinstance(machine, Tpu) else _describe_gpu(machine)


def _describe_tpu(tpu: Tpu, slices: int) -> tuple[list[Any], int]:
    if not _has_libtpu():
        raise UserError(
            "Planning needs libtpu, the TPU's compiler, which runs on x86-64 Linux without a TPU. It comes with the "
            "extra tpu: in the folder of jaxrl-lm, run pip install '.[tpu]'"
        )
    shape = slice_shape(tpu)
    options: dict[str, Any] = {"num_slices": slices} if slices > 1 else {}
    options |= {"chips_per_host_bounds": (*shape, 1)} if tpu.hosts == 1 and len(shape) == 2 else {}
    name = f"{tpu.generation}:{'x'.join(map(str, shape))}"
    try:
        devices = topologies.get_topology_desc(name, "tpu", **options).devices
    except RuntimeError as error:
        raise UserError(
            f"libtpu cannot describe a {tpu.name} ({summarize(error)}). It serves one process on a machine at a time, "
            "so wait for any other plan or TPU job to end. Otherwise upgrade jax[tpu]."
        ) from error
    _loaded.append(os.environ["LIBTPU_INIT_ARGS"])
    first: Any = devices[0]
    return devices, first.device_memory_bytes_limit


def has_cuda_plugin() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def _describe_gpu(gpu: Gpu) -> tuple[list[Any], int]:
    limit = int(gpu_share() * gpu.card.memory)
    if not has_cuda_plugin():
        raise UserError(
            "Planning for GPUs needs JAX's CUDA plugin, which compiles on Linux without a GPU. In the folder of "
            "jaxrl-lm, run pip install '.[gpu]', or pip install '.[gpu-plan]' for the compiler alone."
        )
    topology = f"1x{gpu.hosts}x{gpu.chips // gpu.hosts}"  # Slices, hosts and devices.
    try:
        found = topologies.get_topology_desc(gpu.name, "cuda", target_config=_gpu_target(gpu.card), topology=topology)
    except RuntimeError as error:
        raise UserError(
            f"JAX's CUDA plugin cannot describe {gpu.name} ({summarize(error)}). Set JAX_PLATFORMS=cpu before JAX "
            "starts, and see that the plugin has the version of jaxlib."
        ) from error
    return found.devices, limit


def _gpu_target(card: Card) -> str:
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


def compile_call(call: PlannedCall, resident: Any, limit: int, options: Any = None) -> CompiledCall:
    """Compiles a call. The compiler knows only its arguments, so the rest of what is `resident` is added here."""
    arguments = bytes_per_device(call.arguments)
    others = bytes_per_device((resident, call.beside, call.arguments)) - arguments
    try:
        executable = call.lower().compile(options)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        if (asked := bytes_asked_for(str(error))) is None:
            raise UserError(
                f"The compiler refused the program {call.name!r} ({summarize(error)}). Try a lower max_length, or "
                "compute_dtype=float32, which uses no attention kernel."
            ) from error
        return CompiledCall(call, False, others + max(asked, arguments), arguments)
    memory: Any = executable.memory_analysis()
    # The compiler leaves out arguments that are not read, and adds padding to the others.
    unread = max(arguments - memory.argument_size_in_bytes, 0)
    total = others + unread + peak_bytes(memory) + memory.generated_code_size_in_bytes
    found = find_collectives(executable.as_text() or "")
    return CompiledCall(call, total <= limit, total, memory.argument_size_in_bytes, memory.temp_size_in_bytes, found)


def peak_bytes(memory: Any) -> int:
    return int(memory.peak_memory_in_bytes)


def bytes_asked_for(message: str) -> int | None:
    """The bytes of main memory that the compiler's refusal says a program needs, or None if it does not say."""
    if not (match := _ASKED.search(message)) or "vmem" in message.splitlines()[0].lower():
        return None
    number, unit = (x for x in match.groups() if x is not None)
    return int(float(number) * 1024 ** _UNITS.index(unit))


def named_arrays(text: str) -> list[tuple[str, tuple[int, ...]]]:
    """The dtype and shape of each array that the text names."""
    return [(dtype, tuple(int(x) for x in dims.split(",") if x)) for dtype, dims in _ARRAY.findall(text)]


def _total_bytes(text: str) -> int:
    sizes = ((int(re.sub(r"\D", "", dtype) or 8), math.prod(shape)) for dtype, shape in named_arrays(text))
    return sum(max(bits // 8, 1) * count for bits, count in sizes)


def _callees(text: str) -> list[str]:
    return [x for names in _CALLED.findall(text) for x in _NAME.findall(names)]


def find_collectives(text: str) -> list[Collective]:
    """Finds a compiled program's collectives. All branches count, and loops run to their limit or else once."""
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    def inlined(name: str) -> str:
        return bodies.get(name, "") + "".join(map(inlined, _callees(bodies.get(name, ""))))

    def trips(rest: str) -> int:
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', rest):
            return int(known[1])
        condition = re.search(r"\bcondition=%?([\w.-]+)", rest)
        limits = re.findall(r"s32\[\]\S* constant\((\d+)\)", inlined(condition[1]) if condition else "")
        return max([1, *map(int, limits)])

    def walk(name: str, runs: int, scatters: bool) -> Iterator[tuple[object, Collective]]:
        instructions = _INSTRUCTION.findall(bodies.get(name, ""))
        types = {own: result for own, result, _, _ in instructions}
        for own, result, operation, rest in instructions:
            match = re.fullmatch(f"({_KINDS})(-start)?", operation)
            if match and not re.search(r"replica_groups=(\{\{\d+\}|\[\d+,1\])", rest):  # Not among groups of one.
                given = sum(_total_bytes(types.get(x, "")) for x in _NAME.findall(rest.partition("), ")[0]))
                # An asynchronous one also returns its operands.
                size = max(given, _total_bytes(result) - given * bool(match[2] and match[1] != "all-reduce"))
                kind = "reduce-scatter" if scatters and match[1] == "all-reduce" else match[1]
                shape = " ".join(f"{dtype}{list(dims)}" for dtype, dims in named_arrays(result))
                # A TPU repeats one collective in each of the fusions that it overlaps with, under one channel.
                channel = re.search(r"channel_id=(\d+)", rest)
                yield (channel[1] if channel else own, shape, runs), Collective(kind, shape, size, runs)
            for callee in _callees(rest):
                # On a TPU, a reduce-scatter is a fusion of this name around an all-reduce.
                inner = runs * (trips(rest) if operation == "while" else 1)
                yield from walk(callee, inner, scatters or callee.startswith("all-reduce-scatter"))

    return list(dict(pair for is_entry, name, _ in found if is_entry for pair in walk(name, 1, False)).values())
