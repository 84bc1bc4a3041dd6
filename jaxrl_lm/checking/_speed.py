"""Times sampling and a gradient in bfloat16, against the devices' peak rates."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl_lm.accelerators import peak_bandwidth, peak_flops
from jaxrl_lm.checking._workload import Workload
from jaxrl_lm.models import Params, einsum
from jaxrl_lm.runtime import (
    Batch,
    Model,
    attention_flops,
    compiler_options,
    layer_weights,
    on_cpu,
    output_weights,
    sharding,
    shardings_of,
)
from jaxrl_lm.sampling import Engine, Request

T = TypeVar("T")
_TIMED_RUNS = 2


class Peaks(NamedTuple):
    """Of one device, in a second."""

    flops: float
    bytes: float
    measured: bool  # Whether they are not the maker's figures.


class Samples(NamedTuple):
    prompts: list[list[int]]
    tokens: np.ndarray  # [B, G, T]
    logp: np.ndarray  # [B, G, T]


def _timed(fn: Callable[[], T], runs: int = _TIMED_RUNS) -> tuple[T, float]:
    """The last result of `fn`, and its least time in seconds after a first run, in which it compiles."""
    seconds = []
    for _ in range(1 + runs):
        result = None  # Frees its memory for the next.
        start = time.perf_counter()
        result = jax.block_until_ready(fn())
        seconds.append(time.perf_counter() - start)
    return result, min(seconds[1:])  # type: ignore[return-value]


def peaks(mesh: Mesh, workload: Workload) -> Peaks:
    """Those that are published or else the best of a large product and of an addition in place, on all devices."""
    kind = mesh.devices.flat[0].device_kind
    if (flops := peak_flops(kind)) and (bandwidth := peak_bandwidth(kind)):
        return Peaks(flops, bandwidth, measured=False)

    def on_each_device(*shape: int, dtype: Any) -> jax.Array:
        shape = mesh.size, *shape
        return jax.jit(lambda: jnp.ones(shape, dtype), out_shardings=sharding(mesh, shape, ("rows",)))()

    size = workload.matrix_size
    matrix = on_each_device(size, size, dtype=jnp.bfloat16)
    product = jax.jit(lambda x: einsum("dij,djk->dik", x, x, jnp.bfloat16), compiler_options=compiler_options(mesh))
    flops = 2 * size**3 / _timed(lambda: product(matrix), 5)[1]

    array_bytes = workload.array_bytes // (len(mesh.local_devices) if on_cpu(mesh) else 1)
    array = on_each_device(array_bytes // 4, dtype=jnp.float32)
    add = jax.jit(lambda x: x + 1, donate_argnums=0)

    def add_in_place() -> jax.Array:
        nonlocal array
        array = add(array)
        return array

    return Peaks(flops, 2 * array_bytes / _timed(add_in_place, 5)[1], measured=True)


def time_decoding(model: Model, workload: Workload, peak: Peaks) -> tuple[Samples, dict[str, float]]:
    """All samples decode at once, on the engine of training and `generate`. The timed runs find the prompts cached."""
    prompts, size, steps = workload.prompts(model), workload.group_size, workload.new_tokens
    sequences = len(prompts) * size
    longest = max(workload.prompt_lengths) + steps
    engine = Engine(model, max_length=longest, stop_ids=(), sequences=sequences, slots=sequences)

    def sample() -> list[Any]:
        for i, prompt in enumerate(prompts):
            engine.submit(i, Request(prompt, (0, i), size, steps))
        done: dict[Any, Any] = {}
        while engine.busy:
            done |= engine.tick()
        return [np.array([[getattr(x, name) for x in done[i]] for i in sorted(done)]) for name in ("tokens", "logp")]

    drawn, seconds = _timed(sample)
    # In a step each copy of the model reads its matrices, each group its prompt, and each sample its own tokens.
    config, copies = model.decoder.config, model.mesh.size // engine.layout.tensor
    cached_tokens = sum(map(len, prompts)) + sequences * steps / 2
    cache = cached_tokens * 2 * config.num_layers * config.num_kv_heads * config.head_dim
    step_bytes = jnp.dtype(model.decoder.dtype).itemsize * (copies * _matrices(model) + cache)
    return Samples(prompts, *drawn), {
        "sequences": sequences,
        "tokens": sequences * steps,
        "seconds": seconds,
        "tokens_per_second": sequences * steps / seconds,
        "bandwidth_share": steps * step_bytes / seconds / (peak.bytes * model.mesh.size),
    }


def _matrices(model: Model) -> int:
    return layer_weights(model) + output_weights(model)


def objective(logp: Any) -> Any:
    """A policy gradient's, from `[B, G, T]` log-probabilities, with advantages that rise from -1 to 1 in each group."""
    return (logp * np.linspace(-1, 1, logp.shape[1], dtype=np.float32)[:, None]).mean()


def gradient_of(model: Model) -> Callable[[Params, Batch], Params]:
    return jax.jit(
        jax.grad(lambda params, batch: objective(model.readouts(params, batch)["logp"])),
        out_shardings=shardings_of(model.params),
        compiler_options=compiler_options(model.mesh),
    )


def time_gradient(model: Model, samples: Samples, batch: Batch, peak: Peaks) -> tuple[Params, dict[str, float]]:
    """One microbatch, forward and backward. As in a run's `mfu`, padding and recomputation do not count."""
    program = gradient_of(model)
    gradient, seconds = _timed(lambda: program(model.params, batch))
    _, size, steps = samples.tokens.shape
    lengths, actions = list(map(len, samples.prompts)), samples.tokens.size
    tokens = sum(lengths) + actions
    pairs = sum(math.comb(n + 1, 2) + size * (n * steps + math.comb(steps + 1, 2)) for n in lengths)
    forward = 2 * (tokens * layer_weights(model) + actions * output_weights(model))
    forward += int(tokens * attention_flops(model, pairs / tokens))
    return gradient, {
        "tokens": tokens,
        "seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "mfu": 3 * forward / seconds / (peak.flops * model.mesh.size),
    }
