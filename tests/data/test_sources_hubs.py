"""`hf:` and `tfds:`, on data sets that are made here."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from jaxrl_lm import UserError, inspect
from jaxrl_lm.data._sources import _without_metadata_probe
from tests import tiny
from tests.helpers import ROOT, run

ROWS = [
    {"messages": [{"role": "user", "content": f"Café {i}?"}, {"role": "assistant", "content": "Sí"}], "label": i > 0}
    for i in range(3)
]


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    return datasets


@pytest.fixture(scope="module")
def builder():
    import tensorflow_datasets as tfds

    class TinyChats(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        pkg_dir_path = tfds.core.Path(__file__).parent

        def _info(self):
            message = {"role": tfds.features.Text(), "content": tfds.features.Text()}
            features = {"messages": tfds.features.Sequence(message), "label": np.bool_}
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples(ROWS), "test": self._generate_examples(ROWS[:1])}

        def _generate_examples(self, rows):
            yield from enumerate(rows)

    return TinyChats


@pytest.mark.parametrize(("scheme", "module"), [("hf", "datasets"), ("tfds", "tensorflow_datasets")])
def test_a_missing_extra_is_named(monkeypatch, scheme, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=f"pip install {module}"):
        inspect(f"{scheme}:name")


@pytest.mark.parametrize("before", [None, "false"])
def test_the_metadata_probe_is_off_only_while_tfds_loads(monkeypatch, before):
    from google.auth.compute_engine import _metadata

    monkeypatch.setattr(_metadata, "_NO_GCE_CHECK", False)
    monkeypatch.delenv("NO_GCE_CHECK", raising=False)
    if before:
        monkeypatch.setenv("NO_GCE_CHECK", before)
    with pytest.raises(KeyError), _without_metadata_probe():
        assert (os.environ["NO_GCE_CHECK"], _metadata._NO_GCE_CHECK) == ("true", True)
        raise KeyError
    assert (os.environ.get("NO_GCE_CHECK"), _metadata._NO_GCE_CHECK) == (before, False)


@pytest.mark.slow
def test_hugging_face_rows_do_not_gain_the_keys_of_other_rows(datasets):
    rows = [{"prompt": "Q", "calls": [{"arguments": x}]} for x in ({"port": "Oban"}, {"a": 1, "b": 2})]
    data = datasets.Dataset.from_list(rows)
    data.save_to_disk("saved")
    assert inspect(data) == inspect("hf:saved") == inspect(rows)


@pytest.mark.slow
def test_hugging_face_splits_configs_and_saved_data_sets(datasets, tmp_path):
    (tmp_path / "chats").mkdir()
    tiny.write_jsonl("chats/train.jsonl", ROWS)
    tiny.write_jsonl("chats/test.jsonl", ROWS[:1])
    assert inspect("hf:chats") == inspect(ROWS) and inspect("hf:chats@train[1:]") == inspect(ROWS[1:])
    assert inspect("hf:chats@test") == inspect(ROWS[:1])
    with pytest.raises(UserError, match=r"hf:chats@dev cannot be loaded.*dev.*train"):
        inspect("hf:chats@dev")
    (tmp_path / "chats/README.md").write_text("---\nconfigs:\n- config_name: few\n  data_files: test.jsonl\n---\n")
    assert inspect("hf:chats:few") == inspect(ROWS[:1])

    datasets.DatasetDict(dev=datasets.Dataset.from_list(ROWS)).save_to_disk("saved")
    assert inspect("hf:saved@dev") == inspect("hf:saved/dev") == inspect(ROWS)
    with pytest.raises(UserError, match=r"no split train.*@dev"):
        inspect("hf:saved")


@pytest.mark.slow
def test_a_hugging_face_script_is_not_run(datasets, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/own.py").write_text("open('ran', 'w').close()")
    with pytest.raises(UserError, match="hf:own cannot be loaded"):
        inspect("hf:own")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_tfds_is_prepared_and_read_without_tensorflow(request, tmp_path, monkeypatch, capsys):
    if not os.environ.get(
        "JAXRL_LM_TEST_OFFLINE"
    ):  # TFDS has cloud clients, so the test reruns itself with no network.
        if not shutil.which("unshare") or subprocess.run(["unshare", "-rn", "true"]).returncode:
            pytest.skip("needs a network namespace")
        command = ["unshare", "-rn", sys.executable, "-m", "pytest", "-m", "slow", request.node.nodeid]
        assert "1 passed" in run(command, cwd=ROOT, env=os.environ | {"JAXRL_LM_TEST_OFFLINE": "1"}).stdout
        return
    request.getfixturevalue("builder")
    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path))
    folder = tmp_path / "tiny_chats/1.0.0"
    rows = inspect("tfds:tiny_chats")
    assert sorted(rows, key=str) == inspect(ROWS) and not capsys.readouterr().out
    assert inspect(f"tfds:{folder}") == rows and inspect("tfds:tiny_chats:1.0.0@test") == inspect(ROWS[:1])
    assert "tensorflow" not in sys.modules
    for name, message in (("tiny_chats@dev", "dev"), ("absent", "not found"), ("someone:chats", "neither a folder")):
        with pytest.raises(UserError, match=f"tfds:{name} .*{message}"):
            inspect(f"tfds:{name}")

    monkeypatch.syspath_prepend(folder)
    (folder / "own_feature.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    features = json.loads((folder / "features.json").read_text())
    features["featuresDict"]["features"]["label"]["pythonClassName"] = "own_feature.Label"
    (folder / "features.json").write_text(json.dumps(features))
    with pytest.raises(UserError, match="own code is never run"):
        inspect(f"tfds:{folder}")
    assert not (tmp_path / "ran").exists()
