"""Kernels with deliberate faults, which run on a CPU, and a check that is small enough for tests."""

import dataclasses
import sys

import jax
import jax.numpy as jnp

from jaxrl_lm import checking, cli, runtime
from jaxrl_lm.runtime import AttentionSpec, _attention
from jaxrl_lm.runtime._kernels import Triton


class WindowTooWide(Triton):
    def prepare(self, mask):
        return super().prepare(mask if mask.window is None else mask._replace(window=mask.window + 1))


class SeesASibling(Triton):
    def prepare(self, mask):
        return super().prepare(mask._replace(end=jnp.minimum(mask.end + 1, mask.end.shape[1])))


class IgnoresTheCap(Triton):
    def __call__(self, softcap, *arguments):
        return super().__call__(None, *arguments)


class WrongKeyGradient(Triton):
    def run(self, sweep, *arguments):
        sums = super().run(sweep, *arguments)
        return (1.05 * sums[0], sums[1]) if sweep.name.endswith("dkv") else sums


class GivesNaN(Triton):
    def __call__(self, *arguments):
        return super().__call__(*arguments).at[0, 7].set(jnp.nan)


class DoesNotCompile(Triton):
    def run(self, *arguments):
        return Triton.run(dataclasses.replace(self, interpret=False), *arguments)


class WrongOnTheSecondHost(Triton):
    def __call__(self, *arguments):
        return super().__call__(*arguments) * (1 + jax.process_index())


def use_kernel(monkeypatch, kind):
    """Makes bfloat16 on a CPU take this kernel."""

    def choose(platform, length, dtype, head_dim):
        return None if dtype == jnp.float32 else kind(128, 64, dtype, interpret=True)

    for module in (_attention, runtime):
        monkeypatch.setattr(module, "choose_kernel", choose)


def shrink_check(monkeypatch):
    monkeypatch.setattr(checking, "_SHAPES", {"tiny": ("qwen3", 2, 64, 128, 2, 1, 32, 512, False)})
    monkeypatch.setattr(checking, "_ON_A_CPU", checking._Workload((21, 13), 4, 24, 256, 128, 2**20))
    monkeypatch.setattr(checking, "_SPECS", (AttentionSpec(16, True, 50.0),))


def check_with_a_faulty_host(monkeypatch):
    shrink_check(monkeypatch)
    use_kernel(monkeypatch, WrongOnTheSecondHost)
    sys.exit(cli.main(["check", "--json"]))
