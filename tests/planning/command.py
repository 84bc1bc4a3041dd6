"""Runs `jaxrl-lm plan` in a process of its own, without a network, and keeps the text of what it compiles."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jaxrl_lm.planning._compiler import has_cuda_plugin
from tests.helpers import ROOT, flags, run

needs_libtpu = pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="needs the extra tpu")
needs_cuda = pytest.mark.skipif(not has_cuda_plugin(), reason="needs the extra gpu-plan")


def plan(folder, recipe, machine, settings, *options, simulated=0, sampler_tensor=0):
    """The result, and each program's text by its name.

    With `simulated`, so many CPU devices stand in for the TPU. `sampler_tensor` takes the place of the engine's choice.
    """
    has_namespaces = shutil.which("unshare") and not subprocess.run(["unshare", "-n", "true"]).returncode
    command = [
        *["unshare", "-n"] * bool(has_namespaces),
        sys.executable,
        "-m",
        __name__,
        folder,
        simulated,
        sampler_tensor,
    ]
    command += [recipe, "--tpu" if machine.startswith(("v", "tpu")) else "--gpu", machine, "--json"]
    result = json.loads(run([*command, *flags(settings), *options], cwd=ROOT).stdout)
    texts = [x.read_text() for x in sorted(Path(folder).glob("*.hlo"))][-len(result["programs"]) :]
    return result, dict(zip((x["name"] for x in result["programs"]), texts, strict=False))


def _main(folder, simulated, sampler_tensor, *arguments):
    import jax

    from jaxrl_lm.cli import main
    from jaxrl_lm.planning import _compiler
    from jaxrl_lm.sampling import _layout
    from tests.planning.simulation import simulate

    if int(simulated):
        jax.config.update("jax_num_cpu_devices", int(simulated))
        simulate(pytest.MonkeyPatch())
    if int(sampler_tensor):
        _layout._tensor_sizes = lambda _: [int(sampler_tensor)]
    find = _compiler.find_collectives

    def keep(text):
        Path(folder, f"{len(list(Path(folder).glob('*.hlo'))):03}.hlo").write_text(text)
        return find(text)

    _compiler.find_collectives = keep
    return main(["plan", *arguments])


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
