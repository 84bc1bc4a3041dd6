import os

import pytest
from jaxlib import xla_client

from jaxrl_lm.accelerators import claim_gpu_memory, gpu_share, parse_gpu, parse_tpu, peak_rates
from jaxrl_lm.errors import UserError


@pytest.mark.parametrize(
    ("name", "generation", "chips", "devices", "hosts", "cloud_name"),
    [
        ("v4-8", "v4", 4, 4, 1, "v4-8"),
        ("v5e-8", "v5e", 8, 8, 1, "v5litepod-8"),
        ("v5litepod-256", "v5e", 256, 256, 64, "v5litepod-256"),
        ("v5p-256", "v5p", 128, 128, 32, "v5p-256"),
        ("V6e-64", "v6e", 64, 64, 16, "v6e-64"),
        ("tpu7x-128", "tpu7x", 64, 128, 16, "tpu7x-128"),
    ],
)
def test_names(name, generation, chips, devices, hosts, cloud_name):
    tpu = parse_tpu(name)
    assert (tpu.generation, tpu.chips, tpu.devices, tpu.hosts) == (generation, chips, devices, hosts)
    assert tpu.cloud_name == cloud_name and parse_tpu(tpu.name) == tpu


@pytest.mark.parametrize(
    "name", ["", "v5e", "v3-8", "v5e-0", "v5e-12", "v6e-512", "v5p-4", "v4-100", "v5e-8\n", "h100"]
)
def test_other_names_are_refused(name):
    with pytest.raises(UserError, match="There is no TPU"):
        parse_tpu(name)


@pytest.mark.parametrize(
    ("name", "full_name", "chips", "hosts", "gib"),
    [
        ("h100-8", "h100-8", 8, 1, 79),
        ("H100-64", "h100-64", 64, 8, 79),
        ("a100-1", "a100-80gb-1", 1, 1, 79),
        ("a100-40gb-4", "a100-40gb-4", 4, 1, 39),
        ("h200-16", "h200-16", 16, 2, 139),
        ("b200-8", "b200-8", 8, 1, 178),
    ],
)
def test_names_of_gpus(name, full_name, chips, hosts, gib):
    gpu = parse_gpu(name)
    assert (gpu.name, gpu.chips, gpu.hosts, gpu.card.memory >> 30) == (full_name, chips, hosts, gib)
    assert peak_rates(gpu.card.kind) == gpu.rates


@pytest.mark.parametrize("name", ["", "h100", "a100-40gb", "h100-0", "h100-12", "v100-8", "v5e-8", "h100-8\n"])
def test_other_names_of_gpus_are_refused(name):
    with pytest.raises(UserError, match="There is no GPU"):
        parse_gpu(name)


@pytest.mark.parametrize("variable", [None, "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"])
def test_jax_is_given_the_share_of_a_gpu_that_is_planned_with(variable, monkeypatch):
    monkeypatch.setattr(os, "environ", {variable: ".5"} if variable else {})
    planned = gpu_share()
    claim_gpu_memory()
    assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == planned == (0.5 if variable else 0.9)


@pytest.mark.parametrize("text", ["90%", "0", "90", "nan"])
def test_a_share_that_is_none_is_refused(text, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XLA_CLIENT_MEM_FRACTION": text})
    with pytest.raises(UserError, match="XLA_CLIENT_MEM_FRACTION must be a share"):
        gpu_share()
