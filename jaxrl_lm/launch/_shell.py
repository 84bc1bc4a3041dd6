"""Runs the cloud's tools, and asks before anything is rented or deleted. No command passes through a local shell."""

import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import IO

from jaxrl_lm.errors import UserError, say

Command = Sequence[str]
_INSTALL = {
    "gcloud": "Install the Google Cloud CLI, and run `gcloud auth login`.",
    "xpk": "Install it with `pipx install xpk`.",
    "docker": "Install Docker, and run `gcloud auth configure-docker` for your registry.",
    "ssh-add": "Install OpenSSH.",
    "ssh-keygen": "Install OpenSSH.",
}
_MEANWHILE_SECONDS = 60


class CommandError(UserError):
    """A tool ended with an error, or took too long."""


def require(*tools: str) -> None:
    for tool in tools:
        if not shutil.which(tool):
            raise UserError(f"{tool} is not on the PATH. {_INSTALL[tool]} --dry-run works without it.")


def show(command: Command, *, stdin: str = "") -> None:
    """Runs a command with its output on standard error. `stdin`, which is not shown, is its standard input."""
    say(f"$ {shlex.join(command)}")
    if status := subprocess.run(command, input=stdin.encode(), stdout=2).returncode:
        raise CommandError(f"`{_title(command)}` ended with status {status}. Its message is above.")


def capture(command: Command, *, timeout: float | None = 600, meanwhile: Callable[[], None] | None = None) -> str:
    """The output of a command that must succeed."""
    output, failure = attempt(command, timeout=timeout, meanwhile=meanwhile)
    if failure:
        raise CommandError(failure)
    return output


def attempt(
    command: Command, *, timeout: float | None = 600, meanwhile: Callable[[], None] | None = None
) -> tuple[str, str | None]:
    """What a command printed, and why it failed if it did. `meanwhile` is called each minute while it runs."""
    # gcloud has an ssh for each worker. Unlike a pipe, a file that they append to keeps each write whole.
    with tempfile.TemporaryFile("a+b") as output, tempfile.TemporaryFile("a+b") as errors:
        status = _call(command, output, errors, timeout, meanwhile)
        output.seek(0)
        errors.seek(0)
        text, lines = output.read().decode(errors="replace"), errors.read().decode(errors="replace").splitlines()
    ending = "took too long" if status is None else f"ended with status {status}"
    return text, None if status == 0 else "\n  ".join([f"`{_title(command)}` {ending}.", *lines[-8:]])


def _call(
    command: Command, output: IO[bytes], errors: IO[bytes], timeout: float | None, meanwhile: Callable[[], None] | None
) -> int | None:
    """The exit status, or None if the time ran out."""
    deadline = float("inf") if timeout is None else time.monotonic() + timeout
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors) as process:
        try:
            while (left := deadline - time.monotonic()) > 0:
                try:
                    return process.wait(min(left, _MEANWHILE_SECONDS))
                except subprocess.TimeoutExpired:
                    if meanwhile:
                        meanwhile()
            return None
        finally:
            process.kill()


def confirm(lines: Sequence[str], yes: bool) -> None:
    say("\n".join(lines))
    if yes:
        return
    if sys.stdin is None or not sys.stdin.isatty():
        raise UserError("Nothing was done, as there is no terminal to confirm this on. Add --yes to go ahead.")
    print("Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UserError("Nothing was done.")


def print_commands(steps: Sequence[tuple[str, Sequence[Command]]]) -> None:
    """A dry run: each step as a comment, and its commands as a shell would take them."""
    for title, commands in steps:
        if commands:
            print("\n".join([f"# {title}", *map(shlex.join, commands)]))


def _title(command: Command) -> str:
    return " ".join(word for word in command[:5] if not word.startswith("-"))
