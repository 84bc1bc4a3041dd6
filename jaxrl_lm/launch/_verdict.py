"""The ways in which a job ends short of finishing, and which of them the workers' exit statuses mean."""

from collections.abc import Sequence

from jaxrl_lm.errors import UserError
from jaxrl_lm.launch._workers import Report

_FROM_OUTSIDE = ("lost", "143")  # A reboot, or SIGTERM. Whatever else went wrong may have followed from that.
_TEMPORARY = "75"  # EX_TEMPFAIL of sysexits.h.


class Broken(UserError):
    """Through no fault of the job's, so starting it again should help."""


class Preempted(Broken):
    """The TPU has to be rented again."""


class Temporary(Broken):
    """A service that the job needs has failed, and may be back after a pause."""


class Failed(UserError):
    """Nothing is running, and nothing will be started."""


class Crashed(Failed):
    """The job or its set-up has ended with an error of its own."""


class Stopped(UserError):
    """By `launch stop`. The user may want the TPU for another job."""


class Gone(UserError):
    """The TPU was deleted or stopped, by somebody or by its watchdog."""


def raise_for(reports: Sequence[Report], phase: str) -> None:
    """Raises unless every worker has ended with status 0. Those still running do not count."""
    ended = [x for x in reports if x.state not in ("running", "0")]
    if any(x.state == "stopped" for x in ended):
        raise Stopped("The run was stopped. The same command resumes it.")
    outside = [x for x in ended if x.state in _FROM_OUTSIDE]
    errors = [x for x in ended if x.state.isdigit() and int(x.state) < 128]
    if errors and not outside:
        what = "Setting up" if phase == "setup" else "The run"
        if temporary := [x for x in errors if x.state == _TEMPORARY]:
            raise Temporary(f"{what} met a failure that may pass, on {temporary[0].host}.")
        message = f"{what} failed on {errors[0].host} with status {errors[0].state}. Its log is above."
        if phase == "setup" and any(x.state == "0" for x in reports):  # The same script has worked on another.
            raise Temporary(message)
        raise Crashed(message)
    # Survivors, and those that JAX aborted, only tell of another's end.
    if ended:
        first = min(outside or ended, key=lambda x: x.state in ("survivor", "134"))
        how = {"lost": "lost its job", "survivor": "lost another worker", "143": "was sent SIGTERM"}
        raise Broken(f"{first.host} {how.get(first.state, f'ended with status {first.state}')}.")
