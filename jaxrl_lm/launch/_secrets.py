"""Tokens for the workers. They travel as a file or on standard input, and never in a command, an archive or an image.

In a container, `python -m jaxrl_lm.launch._secrets NAME` fetches them from Secret Manager for the shell that asks.
"""

import base64
import dataclasses
import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from jaxrl_lm.errors import UserError, summarize

_SECRET_MANAGER = "https://secretmanager.googleapis.com/v1"


@dataclasses.dataclass(frozen=True)
class Secrets:
    values: Mapping[str, str] = dataclasses.field(repr=False)

    @property
    def script(self) -> str:
        return exports(self.values)

    @property
    def hidden(self) -> list[str]:
        """What to strike from logs. To strike a very short value would garble them."""
        return [x for x in self.values.values() if len(x) >= 8]


def exports(variables: Mapping[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())


def is_variable(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) is not None


def gather(names: Iterable[str], *, hub: bool, wandb: bool) -> Secrets:
    import huggingface_hub

    values = {"HF_TOKEN": token} if hub and (token := huggingface_hub.get_token()) else {}
    if wandb and not os.environ.get("WANDB_API_KEY"):
        raise UserError("logging.wandb_project is set, so the workers need a key. Export WANDB_API_KEY here.")
    for name in [*names, *["WANDB_API_KEY"] * wandb]:
        if not is_variable(name) or not os.environ.get(name):  # It may be the secret itself, so it is not repeated.
            raise UserError("--secret takes the name of a variable that is exported here, such as OPENAI_API_KEY.")
        values[name] = os.environ[name]
    return Secrets(values)


def fetch(name: str, session: Any, service: str = _SECRET_MANAGER) -> str:
    """The script that is stored as `name`, which is projects/PROJECT/secrets/SECRET."""
    response = session.get(f"{service}/{name}/versions/latest:access", timeout=60)
    if not response.ok:
        raise UserError(
            f"{name} cannot be read (HTTP {response.status_code}). Give the workload's service account the role "
            "roles/secretmanager.secretAccessor, or launch with --no-token."
        )
    return base64.b64decode(response.json()["payload"]["data"]).decode()


if __name__ == "__main__":
    import google.auth
    import google.auth.transport.requests

    try:
        credentials, _ = google.auth.default(scopes=["https://www.googleapis.com/auth/cloud-platform"])
        print(fetch(sys.argv[1], google.auth.transport.requests.AuthorizedSession(credentials)))
    except (UserError, OSError, google.auth.exceptions.GoogleAuthError) as failure:
        sys.exit(f"error: {failure if isinstance(failure, UserError) else summarize(failure)}")
