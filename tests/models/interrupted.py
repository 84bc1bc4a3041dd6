"""Breaks off an export over an earlier one at every write, move and deletion in turn, on disk or in a bucket."""

import itertools

import jax
import pytest
import safetensors

import jaxrl_lm
from jaxrl_lm import files
from jaxrl_lm.models import _export, save_adapter, save_merged
from tests.helpers import single_device


class Killed(BaseException):
    pass


def contents(folder):
    """Each file's bytes or tensors. The order of a safetensors file's metadata varies."""
    found = {name: (folder / name).read_bytes() for name in files.list_files(folder)}
    return {name: dict(safetensors.deserialize(x)) if name.endswith(".safetensors") else x for name, x in found.items()}


def is_killed(export, operations, survives):
    """Runs `export`, and says whether it needed more than `survives` calls of the `operations`."""
    calls = itertools.count()

    def failing(operation):
        def call(*args, **kwargs):
            if next(calls) >= survives:
                raise Killed
            return operation(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in operations:
            patch.setattr(owner, name, failing(getattr(owner, name)))
        try:
            export()
        except Killed:
            return True
    return False


def check_no_failure_loses_an_export(source, target, adapter):
    """`source` is a model with a value head. The two exports differ in every weight."""
    model = jaxrl_lm.load_model(source, mesh=single_device(), lora_rank=2 if adapter else None)
    params, config = jax.device_get(model.params), model.decoder.config

    def export_old():
        (save_adapter if adapter else save_merged)(target, source, config, params, model.base, {})

    def export_new():
        changed = jax.tree.map(lambda x: x + 1, params)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_export, "_MAX_SHARD_BYTES", sum(x.nbytes for x in jax.tree.leaves(params)) // 2)
            (save_adapter if adapter else save_merged)(target, source, config, changed, model.base, {})

    export_new()
    files.write_atomically(target / "notes.txt", "The user's own.")
    new = contents(target)
    export_old()
    old = contents(target)
    assert "notes.txt" in old and old != new and (adapter or old.keys() != new.keys())

    write = (_export, "_write_tensors")
    operations = [write, (type(target), "unlink"), *((files, name) for name in ("upload", "move", "remove"))]
    outcomes = []
    while is_killed(export_new, operations, survives=len(outcomes)):
        found = contents(target)
        outcomes.append("old" if found == old else "new" if found == new else "moving")
        if outcomes[-1] == "moving":  # It must not load, and even an export that fails at once must complete it.
            assert not {"config.json", "adapter_config.json"} & found.keys()
            assert is_killed(export_old, [write], survives=0) and contents(target) == new
        export_old()
    assert [x for x, _ in itertools.groupby(outcomes)] == ["old", "moving", "new"]
    assert contents(target) == new and not (target / ".partial").exists()
