"""Runs the check from start to end, and puts its result into words."""

import time
from typing import Any

import jax

from jaxrl_lm.checking import _workload
from jaxrl_lm.checking._comparisons import compare_gradient, compare_kernels, compare_sampler, reader_of
from jaxrl_lm.checking._speed import peaks, time_decoding, time_gradient
from jaxrl_lm.errors import say
from jaxrl_lm.hosts import gather
from jaxrl_lm.runtime import kernel_for, kernel_name, on_cpu, row_shards


def run_check() -> dict[str, Any]:
    """On all devices. All hosts call it together, and get the same comparisons."""
    start, mesh = time.perf_counter(), _workload.mesh_for(jax.devices())
    device = mesh.local_devices[0]
    workload = _workload.ON_A_CPU if on_cpu(mesh) else _workload.ON_AN_ACCELERATOR
    memory = min(gather(lambda: (device.memory_stats() or {}).get("bytes_limit", 0)))
    shape = _workload.choose_shape(mesh, workload, memory)
    say(f"Checking {mesh.size} x {device.device_kind} with the shape of {shape}. This takes a few minutes.")

    say("Attention kernels")
    comparisons = list(compare_kernels(mesh, workload.row_length))
    peak = peaks(mesh, workload)

    say("Sampling")
    model = _workload.with_random_weights(_workload.describe(shape, mesh, "bfloat16", remat=not on_cpu(mesh)))
    samples, decoding = time_decoding(model, workload, peak)
    batch = model.pack(samples.prompts, samples.tokens.tolist(), rows=row_shards(mesh), length=workload.row_length)

    say("A gradient")
    gradient, training = time_gradient(model, samples, batch, peak)

    say("The plain path in float32")
    plain = _workload.describe(shape, mesh, "float32", remat=True).with_params(model.params)
    read = reader_of(plain, batch)
    comparisons += compare_sampler(samples, read(plain.params))
    comparisons += compare_gradient(gradient, plain, batch, read)
    return {
        "ok": all(x["ok"] for x in comparisons),
        "platform": device.platform,
        "device_kind": device.device_kind,
        "devices": mesh.size,
        "hosts": jax.process_count(),
        "jax": jax.__version__,
        "model": shape,
        "mesh": dict(mesh.shape),
        "attention": kernel_name(kernel_for(mesh, workload.row_length, model.decoder)),
        "comparisons": comparisons,
        "training": training,
        "decoding": decoding,
        "peak": {"flops_per_second": peak.flops, "bytes_per_second": peak.bytes, "measured": peak.measured},
        "seconds": time.perf_counter() - start,
    }


def failures(result: dict[str, Any]) -> str:
    """The message for a result that is not `ok`."""
    names = "; ".join(x["name"] for x in result["comparisons"] if not x["ok"])
    return f"These comparisons failed: {names}. docs/check.md says what each means."


def as_text(result: dict[str, Any]) -> str:
    training, decoding, peak = result["training"], result["decoding"], result["peak"]
    width = max(len(x["name"]) for x in result["comparisons"])
    lines = [
        f"Devices   {result['devices']} x {result['device_kind']} on {result['hosts']} host(s), JAX {result['jax']}",
        f"Model     random weights in the shape of {result['model']}, bfloat16, {result['attention']} attention",
        "",
        f"{'':6}  {'Comparison':{width}}  {'Error':>8}  Tolerance",
    ]
    for x in result["comparisons"]:
        line = f"{'ok' if x['ok'] else 'FAILED':6}  {x['name']:{width}}  {x['error']:8.2g}  {x['tolerance']:9.2g}"
        lines.append(f"{line}  {x['note']}" if x["note"] and not x["ok"] else line)
    source = "measured here, as none is on record" if peak["measured"] else "as published"
    lines += [
        "",
        f"Training  {training['tokens_per_second']:,.0f} tokens a second, MFU {training['mfu']:.1%}",
        f"Decoding  {decoding['tokens_per_second']:,.0f} tokens a second in {decoding['sequences']} sequences, "
        f"{decoding['bandwidth_share']:.1%} of the memory's bandwidth",
        f"Peak      {peak['flops_per_second'] / 1e12:.3g} TFLOP/s and {peak['bytes_per_second'] / 1e9:,.0f} GB/s "
        f"for each device, {source}",
    ]
    return "\n".join(lines)
