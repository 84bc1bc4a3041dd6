"""Simulated CPU devices in place of a TPU's. XLA splits a program among either in the same way."""

import sys

import jax

from jaxrl_lm import planning
from jaxrl_lm.api import _loading
from jaxrl_lm.planning import _compiler
from jaxrl_lm.runtime import _attention, choose_kernel
from jaxrl_lm.training import _setup

HBM_GIB = {"v5e": 15.75, "v6e": 31.2, "v5p": 95.7}  # As libtpu reports them.


def peak_on_a_cpu(memory):
    """A CPU's own figure leaves out the temporaries."""
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return kept + memory.temp_size_in_bytes


def simulate(monkeypatch, hbm_gib=None, kernels_of="other"):
    """Gives CPU devices an accelerator's defaults and attention in `plan` and, with `hbm_gib`, in real runs too."""

    def describe(tpu, slices):
        return jax.devices()[: tpu.devices * slices], int((hbm_gib or HBM_GIB[tpu.generation]) * 2**30)

    monkeypatch.setattr(_compiler, "describe_machine", describe)
    for module in (_setup, _loading) if hbm_gib else ():
        monkeypatch.setattr(module, "device_memory", lambda: int(hbm_gib * 2**30))
    monkeypatch.setattr(_compiler, "peak_bytes", peak_on_a_cpu)
    for module in (_attention, planning):
        monkeypatch.setattr(module, "choose_kernel", lambda _, *rest: choose_kernel(kernels_of, *rest))
    for name, module in list(sys.modules.items()):
        if name.startswith("jaxrl_lm.") and hasattr(module, "on_cpu"):
            monkeypatch.setattr(module, "on_cpu", lambda _: False)
