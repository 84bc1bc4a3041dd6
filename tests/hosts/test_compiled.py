"""The compiled programs that a run keeps in its folder."""

import json
import shutil
import tempfile

import jax
import numpy as np
import pytest

from jaxrl_lm import UserError
from jaxrl_lm.runtime import CACHE_SECRET_VARIABLE, cached_in, secret_for
from jaxrl_lm.runtime._compilation import user_secret
from tests.hosts.cluster import Cluster


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Runs a program anew with the cache in `tmp_path`, and says whether the compiler had to make it."""
    before, compile_and_load = jax.config.jax_compilation_cache_dir, jax._src.compiler.backend_compile_and_load
    jax.config.update("jax_compilation_cache_dir", None)
    calls = []
    monkeypatch.setattr(
        jax._src.compiler, "backend_compile_and_load", lambda *x, **y: calls.append(1) or compile_and_load(*x, **y)
    )

    def run(secret="a" * 32, factor=2):
        monkeypatch.setenv(CACHE_SECRET_VARIABLE, secret)
        calls.clear()
        with cached_in(tmp_path):
            assert int(jax.jit(lambda x: factor * x)(np.int32(3))) == factor * 3
        return bool(calls)

    yield run
    jax.config.update("jax_compilation_cache_dir", before)
    jax._src.compilation_cache.reset_cache()


def test_only_a_whole_program_with_the_users_signature_is_loaded(compiles, tmp_path):
    assert compiles() and not compiles()
    [file] = tmp_path.iterdir()
    assert compiles(secret="b" * 32) and compiles() and not compiles()

    file.write_bytes(file.read_bytes()[:-1])  # As a preemption leaves it.
    assert compiles() and not compiles()

    assert compiles(factor=5)
    [other] = set(tmp_path.iterdir()) - {file}
    shutil.copy(other, file)
    assert compiles()
    assert compiles(secret="b" * 32) and list(tmp_path.iterdir()) == [file]
    with pytest.raises(UserError, match="32 random characters"):
        compiles(secret="short")


def test_the_secret_is_private_lasts_and_differs_between_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXRL_LM_CACHE", str(tmp_path))
    monkeypatch.delenv(CACHE_SECRET_VARIABLE, raising=False)
    assert user_secret() == user_secret() and (tmp_path / "secret").stat().st_mode & 0o077 == 0
    assert len({user_secret(), secret_for("gs://b/1"), secret_for("gs://b/1/"), secret_for("gs://b/2")}) == 3


@pytest.mark.verify
def test_new_hosts_find_the_same_programs_or_none(root, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")

    def resume(name, steps, secret, *unreadable):
        def each(host):
            return {"JAXRL_LM_CACHE": tempfile.mkdtemp(dir=tmp_path)} | (
                {} if host else {CACHE_SECRET_VARIABLE: secret * 32}
            )

        Cluster(["call", "train_and_note_hits", root, tmp_path / name, steps, *unreadable], each=each).succeed()
        hits = [{"jit_accumulate", "jit_update"} & set(json.loads((root / f"hits.{x}").read_text())) for x in range(2)]
        assert hits[0] == hits[1]
        return hits[0]

    assert resume("own", 1, "a") == set()
    shutil.copytree(tmp_path / "own", tmp_path / "foreign")
    assert resume("own", 2, "a", "jit_update") == {"jit_accumulate"}
    assert resume("foreign", 2, "b") == set()
    assert len({(tmp_path / x / "model/model.safetensors").read_bytes() for x in ("own", "foreign")}) == 1
