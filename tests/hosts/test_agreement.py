"""Two processes of two devices give what one device gives."""

import json
import re
import shutil

import jax
import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm.training import RunFolder, read_records
from tests import tiny
from tests.helpers import flat, without_timing
from tests.hosts import scenarios
from tests.hosts.cluster import Cluster

SHAPES = {"tokens", "microbatches", "padding_share"}
IN_CI = ("grpo",)


def seen(folder, host=0):
    return read_records(folder.with_suffix(f".{host}.seen"))


def numbers(records):
    return [{key: x for key, x in record.items() if key not in SHAPES} for record in without_timing(records)]


def weight_files(folder):
    """Those of models and adapters. The reference cache has such files too, but only on one host."""
    found = (x.relative_to(folder) for x in folder.rglob("*.safetensors"))
    return sorted(x for x in found if not x.parts[0].startswith("reference"))


def check_same_results(actual, expected):
    for ours, theirs in zip(*(numbers(read_records(x / "metrics.jsonl")) for x in (actual, expected)), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)
    files = weight_files(expected)
    assert files == weight_files(actual)
    for file in files:
        ours, theirs = (flat(tiny.safetensors.numpy.load_file(x / file)) for x in (actual, expected))
        print(f"{actual.name}, {file}: the weights differ by {np.abs(ours - theirs).max():.1e}")
        np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def on_two_hosts(root, *arguments):
    """The hosts have other hash seeds. A TPU would hang, or mix up arrays, if the order of a set reached a program."""
    dumps = [root / f"programs{host}" for host in range(2)]
    cluster = Cluster(["call", *arguments], each=lambda host: {"JAX_DUMP_IR_TO": dumps[host]}).succeed()
    texts = [[re.sub(r"(?m)^#loc.*\n?| loc\(.*", "", x.read_text()) for x in sorted(d.glob("*.mlir"))] for d in dumps]
    first, second = ([x for x in own if "num_partitions = 4" in x] for own in texts)
    assert len(first) > 3 and first == second
    for folder in dumps:
        shutil.rmtree(folder)
    return cluster


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.slow if x in IN_CI else pytest.mark.verify) for x in scenarios.RUNS]
)
def test_training_gives_the_samples_and_weights_of_one_process(root, name, monkeypatch):
    cluster = on_two_hosts(root, "train", root, "two", name)
    assert "rows read" in cluster.outputs[0] and "rows read" not in cluster.outputs[1]
    devices = jax.devices()
    monkeypatch.setattr(jax, "devices", lambda *_: devices[:1])
    scenarios.train(root, "one", name)
    one, two = root / "one" / name, root / "two" / name
    check_same_results(two, one)
    if name != "classifier":
        trained = one / ("roles/critic" if name == "targets" else "model")
        assert np.abs(flat(tiny.read_weights(trained)) - flat(tiny.read_weights(root / "model"))).max() > 1e-3
    assert sorted(seen(two, 0) + seen(two, 1)) == sorted(seen(one))
    if seen(one):
        assert 0 < len(seen(two, 1)) < len(seen(one))
    if name == "grpo":
        assert len({x[1] for x in seen(one)}) == len(seen(one))
    logged = [read_records(folder / "rollouts.jsonl") for folder in (one, two)]
    assert [(x["step"], x["text"]) for x in logged[0]] == [(x["step"], x["text"]) for x in logged[1]]
    assert bool(logged[0]) == (RunFolder(one).record()["config"]["source"] != "data")
    first, second = ([x["samples"] for x in read_records(folder / "evaluations.jsonl")] for folder in (one, two))
    assert [[y["tokens"] for y in x["sampled"]] for x in first[-1]] == [
        [y["tokens"] for y in x["sampled"]] for x in second[-1]
    ]

    if name in ("dpo", "tbrm", "grpo", "multi_turn", "lora"):  # From the checkpoint of step 2, on another mesh.
        of_last_step = shutil.ignore_patterns("3", "model", "adapter", "roles")
        moved = shutil.copytree(two, root / "moved" / name, ignore=of_last_step)
        monkeypatch.setattr(jax, "devices", lambda *_: devices[:2])
        monkeypatch.setitem(scenarios.SHARE, "folder", moved)
        mesh = {"mesh.data": 1, "mesh.tensor": 2}
        jaxrl_lm.train(scenarios.RUNS[name][0], moved, scenarios.settings(root, name) | mesh)
        check_same_results(moved, one)
        last = seen(one)[len(seen(one)) - len(seen(moved)) :]  # Environments step in threads, in any order.
        assert bool(last) == bool(seen(one)) and sorted(seen(moved)) == sorted(last)


@pytest.mark.verify
def test_searches_scores_and_exports_are_those_of_one_process(root, one_device):
    on_two_hosts(root, "decode", root, "two")
    scenarios.decode(root, "one")
    one, *two = (json.loads((root / f"{x}.json").read_text()) for x in ("one.0", "two.0", "two.1"))
    assert two[0] == two[1] == one | {"scores": pytest.approx(one["scores"], abs=1e-4)}
    np.testing.assert_array_equal(*(flat(tiny.read_weights(root / x)) for x in ("two.exported", "model")))


@pytest.mark.verify
def test_two_hosts_draw_a_mixture_as_one_does_and_leave_a_fork_together(root, one_device):
    cluster = Cluster(["call", "fork_a_mixture", root, "mixed_two"]).succeed()
    assert "Left after step 3" in cluster.outputs[0]
    scenarios.fork_a_mixture(root, "mixed_one")
    check_same_results(root / "mixed_two/fork", root / "mixed_one/source")
    source, fork = (read_records(root / "mixed_two" / x / "metrics.jsonl") for x in ("source", "fork"))
    assert without_timing(fork) == without_timing(source)
