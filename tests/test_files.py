"""Paths that need no connection. Buckets are tested with the hosts, against an emulator."""

from jaxrl_lm import files
from jaxrl_lm.training import RunFolder


def test_a_work_directory_is_absolute_and_stays_in_its_bucket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(files, "check_bucket", lambda path: None)
    assert RunFolder("run").path == tmp_path / "run"
    assert str(RunFolder("gs://bucket/run").config) == "gs://bucket/run/config.json"


def test_a_folder_is_written_moved_and_removed(tmp_path):
    source, target = tmp_path / "run[1]", tmp_path / "aside/run[1]"
    for text in ("old", "né"):
        files.write_atomically(source / "a.txt", text)
    assert {name: x["size"] for name, x in files.list_files(source).items()} == {"a.txt": 3}
    files.move(source, target)
    assert not source.exists() and (target / "a.txt").read_bytes() == "né".encode()
    (tmp_path / "aside/run1").mkdir()  # What the name would match as a glob.
    for _ in range(2):
        files.remove(target)
    assert [x.name for x in target.parent.iterdir()] == ["run1"]


def test_a_glob_leaves_out_folders_and_hidden_files(tmp_path):
    for name in ("b.jsonl", "a.jsonl", "._a.jsonl"):
        (tmp_path / name).touch()
    (tmp_path / "c.jsonl").mkdir()
    assert files.glob_files(f"{tmp_path}/*.jsonl") == [f"{tmp_path}/a.jsonl", f"{tmp_path}/b.jsonl"]
