"""What the workers report, and what that is taken to mean."""

import subprocess

import pytest

from jaxrl_lm import UserError
from jaxrl_lm.launch._bundle import SCRIPTS
from jaxrl_lm.launch._gcloud import Target
from jaxrl_lm.launch._supervisor import (
    Crashed,
    Interrupted,
    Stopped,
    TransientFailure,
    WorkerReport,
    Workers,
    parse_reports,
    raise_for_states,
)


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ("1 survivor 134 running", Crashed),
        ("2 2", Crashed),
        ("0 1", Crashed),
        ("75 survivor 134", TransientFailure),
        ("1 75", TransientFailure),
        ("143 143", Interrupted),
        ("143 1", Interrupted),  # Not every error that follows from a lost peer is recognised as such.
        ("lost 1", Interrupted),
        ("137 survivor 134", Interrupted),
        ("survivor survivor", Interrupted),
        ("stopped 134", Stopped),
    ],
)
def test_only_an_end_that_is_not_the_jobs_fault_leads_to_a_restart(states, expected):
    with pytest.raises(UserError) as error:
        raise_for_states(
            [WorkerReport(f"w-{i}", 2, "train", "d", x, 0, b"") for i, x in enumerate(states.split())], "train"
        )
    assert error.type is expected


def test_a_log_is_printed_once_whatever_pieces_it_comes_in(tmp_path, monkeypatch, capsys):
    attempt = tmp_path / "jaxrl-lm/attempts/2"
    attempt.mkdir(parents=True)
    (attempt / "job").write_text("train digest\n")
    (tmp_path / "jaxrl-lm/current").write_text("2\n")
    environment = {"HOME": str(tmp_path), "HOSTNAME": "w-0", "PATH": "/usr/bin:/bin"}
    workers = Workers(Target("pod", "us-east5-b"), [], ["password"])
    monkeypatch.chdir(tmp_path)
    # The lock, held around the report, makes the job look alive.
    script = ["flock", "jaxrl-lm/lock", "env", *map("=".join, environment.items()), "bash", SCRIPTS / "worker.sh"]
    monkeypatch.setattr(workers, "call", lambda *words: [[*script, *words]])

    def after(text):
        with (attempt / "log").open("ab") as log:
            log.write(text)
        assert [x.state for x in workers.poll(1)] == ["running"]
        return capsys.readouterr().out

    assert after(b"one\ncaf\xc3") == "one\n"
    assert after(b"\xa9 pass") == ""
    assert after(b"word\n\r1/9\r2/9\r3/") == "café [secret]\n2/9\n"
    flood = after(b"".join(b"line %d\n" % i for i in range(20_000))).splitlines()
    assert "attempts/2/log" in flood[0] and flood[1:] == [f"line {i}" for i in range(20_001 - len(flood), 20_000)]

    line = subprocess.check_output([*script, "report"], text=True)
    assert len(parse_reports(f"Welcome!\n{line}{line}")) == 1
    assert not parse_reports(line[:100] + line[104:]) and not parse_reports(line[:100] + "\n" + line[100:])
