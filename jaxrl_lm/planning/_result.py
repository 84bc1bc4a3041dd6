"""Compiles a run as `train` would lay it out, and sums up what was found."""

from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from jaxrl_lm.accelerators import Gpu, Rates, Tpu
from jaxrl_lm.errors import say
from jaxrl_lm.planning import _cuda, _topology
from jaxrl_lm.planning._compiling import Compiled, compile_program
from jaxrl_lm.planning._layout import Layout
from jaxrl_lm.planning._notes import notes
from jaxrl_lm.planning._roofline import seconds
from jaxrl_lm.planning._sampling import Sampling
from jaxrl_lm.runtime import GIB, bytes_per_device, choose_kernel, describe_mesh, row_shards
from jaxrl_lm.sampling import sizes_for
from jaxrl_lm.training import is_mesh_free, remedies


def plan_on(config: ConfigDict, machine: Tpu | Gpu, slices: int) -> dict[str, Any]:
    with _topology.compiler_environment(machine):
        devices, limit = _topology.describe(machine, slices)
        layout = Layout(config, devices, limit, slices)
        compiled = _compile(layout, limit)
        remarks = list(notes(layout, config, machine, slices))
        if isinstance(machine, Tpu) and _topology.has_other_flags():
            remarks.append("libtpu kept the flags of this process's first plan. Use one process for each generation.")

    plan, rates = layout.plan, machine.rates
    decoder = plan.policy.decoder
    kernel = choose_kernel(devices[0].platform, layout.step.bucket.length, decoder.dtype, decoder.config.head_dim)
    fits = all(x.fits for x in compiled)
    step_seconds = sum(x.program.runs * max(seconds(x, rates).values()) for x in compiled)
    speed = layout.step.tokens / step_seconds / (machine.chips * slices)
    settings = {f"mesh.{axis}": size for axis, size in layout.mesh.shape.items()}
    settings |= {
        "microbatch.rows": layout.step.bucket.rows // row_shards(layout.mesh),
        "microbatch.length": layout.step.bucket.length,
    }
    return {
        "fits": fits,
        "hbm_gib": _gib(max(x.total for x in compiled)),
        "hbm_limit_gib": _gib(limit),
        "tpu": machine.name if isinstance(machine, Tpu) else None,
        "gpu": machine.name if isinstance(machine, Gpu) else None,
        "slices": slices,
        "mesh": dict(layout.mesh.shape),
        "mesh_proposed": is_mesh_free(config),
        "settings": settings,
        "attention": type(kernel).__name__.lower(),
        "step": {
            **{key: plan.config[key] for key in ("batch_size", "group_size", "max_length", "max_new_tokens")},
            "microbatches": layout.step.microbatches,
            "tokens": layout.step.tokens,
            "slots": {x.name: x.layout.slots for x in layout.engines},
        },
        "engines": {x.name: _describe_engine(x) for x in layout.engines},
        "resident_gib": {name: _gib(bytes_per_device(x)) for name, x in layout.resident.items()},
        "programs": [_describe(x, rates) for x in compiled],
        "estimate": {"step_seconds": step_seconds, "tokens_per_second_per_chip": speed} if fits else None,
        "advice": remedies(layout.trainer, {x.program.kind for x in compiled if not x.fits}, slices),
        "notes": remarks,
    }


def _compile(layout: Layout, limit: int) -> Sequence[Compiled]:
    compiled, mesh = [], describe_mesh(layout.mesh)
    options = _cuda.COMPILER_OPTIONS if layout.mesh.devices.flat[0].platform == "gpu" else None
    for program in layout.programs():
        say(f"Compiling for the mesh {mesh}: {program.name}")
        compiled.append(compile_program(program, layout.resident, limit, options))
    return compiled


def _describe(compiled: Compiled, rates: Rates) -> dict[str, Any]:
    kinds = {x.kind: [y for y in compiled.collectives if y.kind == x.kind] for x in compiled.collectives}
    return {
        "name": compiled.program.name,
        "fits": compiled.fits,
        "hbm_gib": _gib(compiled.total),
        "arguments_gib": _gib(compiled.arguments),
        "temporary_gib": None if compiled.temporary is None else _gib(compiled.temporary),
        "runs_per_step": compiled.program.runs,
        "collectives": {
            kind: {"count": sum(x.runs for x in own), "gib": _gib(sum(x.runs * x.size for x in own))}
            for kind, own in sorted(kinds.items())
        },
        "estimate_seconds": seconds(compiled, rates),
    }


def _describe_engine(engine: Sampling) -> dict[str, Any]:
    layout, mesh = engine.layout, engine.models[0].mesh
    return {
        "tensor": layout.tensor,
        "cache_tokens": layout.pages * sizes_for(mesh).page * row_shards(mesh),
        "weights_gib": _gib(layout.weight_bytes),
        "cache_gib": _gib(layout.cache_bytes),
    }


def _gib(size: int) -> float:
    return round(size / GIB, 6)
