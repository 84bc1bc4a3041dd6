"""However a launch ends, no TPU of ours is left with nothing running, and no other is deleted."""

import functools
import getpass
import json
import time

import pytest

from jaxrl_lm.cli import main
from jaxrl_lm.launch import _actions, _gcloud, _supervisor
from jaxrl_lm.launch._supervisor import WatchdogTimeouts
from tests.launch.cloud import RUN, TOKEN, WHERE, wait_until, write_script

ONE, TWO = [*RUN, "--tpu=v5e-8", "--yes"], [*RUN, "--tpu=v4-16", "--yes"]
UNTIL_GO = 'touch "$CLOUD/began"; until [[ -f $CLOUD/go ]]; do sleep 0.05; done'
verify = functools.partial(pytest.param, marks=pytest.mark.verify)


class Vanished(BaseException):
    """Ends the launcher as a flat battery would."""


@pytest.fixture
def looks(quick, monkeypatch):
    """Lets the watchdog of a TPU with one worker take so many looks, or fewer if it deletes the TPU.

    Each stands for five minutes. Between calls its clock stands still, so a slow machine changes nothing.
    """
    clock = quick.root / "clock"
    clock.mkdir()
    sleep = """
        if [[ $1 != 300 ]]; then exec /bin/sleep "$@"; fi
        touch "$CLOUD/clock/asleep"
        until mv "$CLOUD/clock/tick" "$CLOUD/clock/taken" 2>/dev/null; do
            [[ -d $HOME ]] && /bin/sleep 0.02 || exit 1
        done
    """
    write_script(quick.root / "worker-bin/sleep", sleep)
    monkeypatch.setattr(_actions, "Timeouts", functools.partial(_actions.Timeouts, watchdog=WatchdogTimeouts(tick=300)))

    def take(count):
        for _ in range(count):
            wait_until(lambda: (clock / "asleep").exists() or not quick.exists)
            (clock / "asleep").unlink(missing_ok=True)
            (clock / "tick").touch()
        wait_until(lambda: (clock / "asleep").exists() or not quick.exists)
        return quick.exists

    return take


def break_off(monkeypatch, command, when, error=Vanished):
    """Launches, and raises `error` at the first pause at which `when()` holds."""

    class Clock:
        monotonic = time.monotonic

        def sleep(seconds):
            if when():
                raise error
            time.sleep(seconds)

    with monkeypatch.context() as patch:
        patch.setattr(_supervisor, "time", Clock)
        if error is Vanished:
            patch.setattr(_actions, "_try_delete", lambda *_: False)
            with pytest.raises(Vanished):
                main(command)
        else:
            assert main(command) == 130


def status_of(cloud):
    path = cloud.root / "disks/pod-w-0/jaxrl-lm/attempts/2/status"
    wait_until(path.exists)
    time.sleep(0.2)  # The lock is freed next.
    return path.read_text().strip()


@pytest.mark.parametrize(("options", "event"), [([], "no-startup"), verify(["--queued"], "old-gcloud")], ids=str)
def test_without_its_launcher_a_tpu_lasts_as_long_as_its_run(quick, looks, monkeypatch, options, event):
    quick.trains(UNTIL_GO)
    quick.will(event)
    break_off(monkeypatch, [*ONE, *options], (quick.root / "began").exists)
    assert looks(10)
    (quick.root / "go").touch()
    assert status_of(quick) == "0" and not looks(1) and quick.changes == ["create"]
    assert {"delete", "pod", "--zone=us-east5-b", "--project=lab"} <= set(quick.calls_of_workers[-1])


def test_a_run_that_fails_after_the_login_has_expired_leaves_its_log_and_no_tpu(quick, looks, monkeypatch, capfd):
    monkeypatch.setattr(_actions, "Timeouts", functools.partial(_actions.Timeouts, silence=0))
    quick.trains(f'touch "$CLOUD/login-expired"; {UNTIL_GO}; echo "error: $HF_TOKEN was refused"; exit 1')
    assert main(ONE) == 1 and "Reauthentication failed" in capfd.readouterr().err and looks(5)
    (quick.root / "go").touch()
    assert status_of(quick) == "1" and looks(2) and not looks(1)
    log = (quick.root / "gs:__bucket_run_logs_pod-w-0.log").read_text()
    assert log == "error: [secret] was refused\n" and TOKEN not in log


def test_a_request_that_is_granted_after_the_launcher_has_gone_deletes_itself(quick, looks, monkeypatch):
    quick.will("stays-queued")
    break_off(monkeypatch, [*ONE, "--queued"], lambda: True)
    assert "ACTIVE" in quick.gcloud("compute", "tpus", "queued-resources", "list")
    assert looks(5) and not looks(1) and quick.changes == ["create"]


@pytest.mark.verify
def test_keep_calls_off_the_watchdog_of_an_earlier_launch(quick, looks, monkeypatch):
    quick.will("stays-queued")
    break_off(monkeypatch, [*ONE, "--queued"], lambda: True)
    assert main([*ONE, "--queued", "--keep"]) == 0 and looks(10)


@pytest.mark.verify
def test_a_stopped_run_leaves_time_to_start_another(quick, looks, monkeypatch):
    quick.trains(UNTIL_GO)
    break_off(monkeypatch, ONE, (quick.root / "began").exists, KeyboardInterrupt)
    assert main(["launch", "stop", *WHERE]) == 0
    assert looks(3) and not looks(1)


@pytest.mark.verify
def test_a_setup_that_hangs_does_not_keep_the_tpu(quick, looks, monkeypatch, tmp_path):
    (tmp_path / "slow.sh").write_text(UNTIL_GO)
    break_off(monkeypatch, [*ONE, f"--setup={tmp_path}/slow.sh"], (quick.root / "began").exists)
    assert looks(3) and not looks(1)


@pytest.mark.verify
def test_a_worker_that_hangs_after_the_run_has_finished_does_not_keep_the_tpu(quick, monkeypatch):
    monkeypatch.setattr(_actions, "Timeouts", functools.partial(_actions.Timeouts, silence=1))
    quick.trains(f"if [[ $HOSTNAME == *-1 ]]; then {UNTIL_GO}; fi")
    assert main(TWO) == 0 and not quick.exists


@pytest.mark.verify
def test_a_launcher_that_is_busy_uploading_keeps_in_touch(quick, monkeypatch):
    monkeypatch.setattr(_gcloud, "_HEARTBEAT_SECONDS", 0.001)
    assert main(ONE) == 0
    upload = next(i for i, x in enumerate(quick.calls) if any(word.endswith("job.tar.gz") for word in x))
    assert any("--command=bash jaxrl-lm-worker.sh visit" in x for x in quick.calls[upload - 1 : upload + 2])


@pytest.mark.parametrize("command", [ONE, ["launch", "create", *WHERE, "--tpu=v5e-8", "--yes"]], ids=["run", "create"])
def test_ctrl_c_withdraws_a_request(quick, monkeypatch, command):
    quick.will("stays-queued", 9)
    break_off(monkeypatch, [*command, "--queued"], lambda: True, KeyboardInterrupt)
    assert not quick.exists


@pytest.mark.verify
def test_ctrl_c_during_the_setup_deletes_the_tpu(quick, monkeypatch, tmp_path):
    (tmp_path / "slow.sh").write_text(UNTIL_GO)
    break_off(monkeypatch, [*ONE, f"--setup={tmp_path}/slow.sh"], (quick.root / "began").exists, KeyboardInterrupt)
    assert not quick.exists


@pytest.mark.parametrize(
    ("event", "silence", "message"),
    [
        ("key-not-in-agent", 1800, "ssh-add"),
        ("unreachable", 0, "Gave up"),
        ("lost-answer", 1800, "ended with status 1"),
        verify("no-scope", 1800, "insufficient authentication scopes"),
    ],
)
def test_a_tpu_on_which_nothing_could_start_is_deleted(quick, monkeypatch, capfd, event, silence, message):
    limits = WatchdogTimeouts(tick=0.5)
    monkeypatch.setattr(_actions, "Timeouts", functools.partial(_actions.Timeouts, silence=silence, watchdog=limits))
    quick.will(event, 99)
    assert main(TWO) == 1 and message in capfd.readouterr().err
    assert quick.changes == ["create", "delete"] and not quick.exists and not quick.starts


@pytest.mark.verify
def test_without_a_watchdog_the_launcher_still_deletes(quick):
    quick.will("no-scope")
    assert main([*ONE, "--no-watchdog"]) == 0 and not quick.exists and not quick.calls_of_workers


@pytest.mark.verify
def test_a_colleagues_tpu_of_the_same_name_is_not_deleted(quick, monkeypatch):
    quick.will("stays-queued")
    break_off(monkeypatch, [*ONE, "--queued"], lambda: True)
    monkeypatch.setattr(getpass, "getuser", lambda: "another")
    quick.trains("echo 'error: the TPU is in use'; exit 1")
    assert main([*ONE, "--queued"]) == 1 and quick.changes == ["create"]


@pytest.mark.parametrize("moment", ["before it is rented", verify("while the launcher sleeps")])
def test_a_tpu_that_takes_the_name_of_ours_is_left_alone(quick, monkeypatch, moment):
    def take_the_name(*_):
        quick.close()
        quick.gcloud("compute", "tpus", "tpu-vm", "create", "pod", "--accelerator-type=v5litepod-8")

    if moment == "before it is rented":
        monkeypatch.setattr(_actions, "_confirm", take_the_name)
    else:
        monkeypatch.setattr(_supervisor.Supervisor, "_upload", take_the_name)
    assert main(ONE) == 1 and json.loads((quick.root / "tpu.json").read_text())["labels"] == {} and not quick.starts


def test_the_users_labels_and_metadata_join_ours(quick, capfd):
    flags = ["--create-flag=--labels=team=a", "--create-flag=--metadata-from-file=motd=hello.txt"]
    assert main([*ONE, *flags, "--dry-run"]) == 0
    words = next(x for x in capfd.readouterr().out.splitlines() if " create " in x).split()
    [labels], [files] = ([x for x in words if x.startswith(flag)] for flag in ("--labels=", "--metadata-from-file="))
    assert labels.startswith("--labels=jaxrl-lm=run,") and labels.endswith(",team=a")
    assert files.startswith("--metadata-from-file=startup-script=") and files.endswith(",motd=hello.txt")
