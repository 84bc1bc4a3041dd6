"""Checks that gcloud will be able to use its ssh key while nobody is at the terminal."""

from pathlib import Path

from jaxrl_lm.errors import UserError
from jaxrl_lm.launch._shell import attempt, require, show

NOT_IN_AGENT = "SSH Key is not present in the SSH agent"  # How gcloud says so.


def key_file() -> Path:
    return Path.home() / ".ssh/google_compute_engine"


def check_key(hosts: int) -> None:
    """`hosts` are those of one slice. For more than one, gcloud refuses an agent that has keys but not its own."""
    require("ssh-add", "ssh-keygen")
    key = key_file()
    in_agent, is_empty = attempt(["ssh-add", "-l"])
    if key.exists():
        described, _ = attempt(["ssh-keygen", "-lf", str(key)])
        if any(word.startswith("SHA256:") and word in in_agent for word in described.split()):
            return
        _, is_locked = attempt(["ssh-keygen", "-y", "-P", "", "-f", str(key)])
        if is_locked:
            raise UserError(f"gcloud's key cannot be used without asking for a passphrase. Run `ssh-add {key}`.")
    if hosts > 1 and not is_empty:
        making = "" if key.exists() else f"ssh-keygen -t rsa -f {key} && "
        raise UserError(
            "Your ssh agent holds other keys but not gcloud's, so gcloud would refuse to reach the workers. Run "
            f"`{making}ssh-add {key}`."
        )


def make_key() -> None:
    """gcloud would make it when the TPU is ready, and wait there for a passphrase."""
    if not key_file().exists():
        key_file().parent.mkdir(0o700, exist_ok=True)
        show(["ssh-keygen", "-q", "-t", "rsa", "-N", "", "-f", str(key_file())])
