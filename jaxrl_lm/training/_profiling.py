"""Writes a trace of JAX's profiler."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxrl_lm.errors import say
from jaxrl_lm.files import is_remote, upload
from jaxrl_lm.hosts import is_leader


@contextlib.contextmanager
def profiled(folder: Path, is_on: bool) -> Iterator[None]:
    """Traces the block, on the first host."""
    if not (is_on and is_leader()):
        yield
        return
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Every call of Python would slow the step, and crowd out the device's events.
    with tempfile.TemporaryDirectory(prefix="jaxrl-lm-") as staging:
        with jax.profiler.trace(staging if is_remote(folder) else folder, profiler_options=options):
            yield
        for file in filter(Path.is_file, Path(staging).rglob("*")):
            upload(file, folder / file.relative_to(staging))
    say(f"Wrote a profiler trace to {folder}.")
