"""Secrets for the workers, gcloud's ssh key, and the permissions of the TPU's service account.

Secrets reach the workers as a file or on standard input, and never in a command, an archive or an image. In a
container, `python -m jaxrl_lm.launch._credentials NAME` fetches them from Secret Manager for the shell that asks.
"""

import base64
import dataclasses
import os
import re
import shlex
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxrl_lm.errors import UserError, summarize
from jaxrl_lm.launch._gcloud import CommandError, Target, TpuSpec, capture_json, require_tools, run_command, try_capture

NOT_IN_AGENT = "SSH Key is not present in the SSH agent"  # gcloud's message.
_SECRET_MANAGER = "https://secretmanager.googleapis.com/v1"
_READ = ("storage.objects.get", "storage.objects.list")
_WRITE = (*_READ, "storage.objects.create", "storage.objects.delete")
_DELETE_TPU = ("tpu.nodes.delete", "tpu.nodes.list")
# A bucket's policy may name all who hold a basic role in a project.
_BASIC_ROLES = {"projectOwner": "roles/owner", "projectEditor": "roles/editor", "projectViewer": "roles/viewer"}
_GROUPS = ("group:", "domain:", "principalSet:")


@dataclasses.dataclass(frozen=True)
class Secrets:
    """Environment variables for the workers, whose values must never be printed."""

    values: Mapping[str, str] = dataclasses.field(repr=False)

    @property
    def script(self) -> str:
        return export_script(self.values)

    @property
    def to_redact(self) -> list[str]:
        """The values to strike from logs. To strike a very short one would garble them."""
        return [x for x in self.values.values() if len(x) >= 8]


def export_script(variables: Mapping[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())


def is_variable_name(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) is not None


def collect_secrets(names: Iterable[str], *, hub: bool, wandb: bool) -> Secrets:
    """Reads the named variables on this machine and, if asked, the hub's token and the key of Weights & Biases."""
    import huggingface_hub

    values = {"HF_TOKEN": token} if hub and (token := huggingface_hub.get_token()) else {}
    if wandb:
        if not os.environ.get("WANDB_API_KEY"):
            raise UserError("logging.wandb_project is set, so the workers need a key. Export WANDB_API_KEY here.")
        names = [*names, "WANDB_API_KEY"]
    for name in names:
        if not is_variable_name(name) or not os.environ.get(name):  # It may be the secret itself, so it is not shown.
            raise UserError("--secret takes the name of a variable that is exported here, such as OPENAI_API_KEY.")
        values[name] = os.environ[name]
    return Secrets(values)


def fetch_secret(name: str, session: Any, service: str = _SECRET_MANAGER) -> str:
    """Returns the script that Secret Manager stores as `name`, which is projects/PROJECT/secrets/SECRET."""
    response = session.get(f"{service}/{name}/versions/latest:access", timeout=60)
    if not response.ok:
        raise UserError(
            f"{name} cannot be read (HTTP {response.status_code}). Give the workload's service account the role "
            "roles/secretmanager.secretAccessor, or launch with --no-token."
        )
    return base64.b64decode(response.json()["payload"]["data"]).decode()


def ssh_key_file() -> Path:
    return Path.home() / ".ssh/google_compute_engine"


def check_ssh_key(hosts: int) -> None:
    """Checks that gcloud can use its key while nobody is at the terminal.

    `hosts` are those of one slice. For more than one, gcloud refuses an ssh agent that has keys but not its own.
    """
    require_tools("ssh-add", "ssh-keygen")
    key = ssh_key_file()
    agent_keys, agent_is_empty = try_capture(["ssh-add", "-l"])
    if key.exists():
        fingerprint, _ = try_capture(["ssh-keygen", "-lf", str(key)])
        if any(word.startswith("SHA256:") and word in agent_keys for word in fingerprint.split()):
            return
        _, is_locked = try_capture(["ssh-keygen", "-y", "-P", "", "-f", str(key)])
        if is_locked:
            raise UserError(f"gcloud's key cannot be used without asking for a passphrase. Run `ssh-add {key}`.")
    if hosts > 1 and not agent_is_empty:
        keygen = "" if key.exists() else f"ssh-keygen -t rsa -f {key} && "
        raise UserError(
            "Your ssh agent holds other keys but not gcloud's, so gcloud would refuse to reach the workers. Run "
            f"`{keygen}ssh-add {key}`."
        )


def make_ssh_key() -> None:
    """Makes the key if it is missing. gcloud would make it when the TPU is ready, and wait there for a passphrase."""
    if not ssh_key_file().exists():
        ssh_key_file().parent.mkdir(0o700, exist_ok=True)
        run_command(["ssh-keygen", "-q", "-t", "rsa", "-N", "", "-f", str(ssh_key_file())])


def check_permissions(
    target: Target, spec: TpuSpec, writes: Collection[str], reads: Collection[str], *, deletes_itself: bool
) -> list[str]:
    """Raises if IAM policies keep the TPU's service account from the buckets, gs://NAME, or from deleting the TPU.

    Returns a line for each permission that could not be checked.
    """
    try:
        project = capture_json(target.describe_project())
        account = _ServiceAccount(spec.flag_value("--service-account") or project["defaultServiceAccount"])
    except (CommandError, KeyError):
        return ["Not checked: what the TPU's service account may do, as the project could not be read."]
    member = f"--member=serviceAccount:{account.email}"
    checks = []
    for bucket in sorted({*writes, *reads}):
        verb, role = ("write to", "objectAdmin") if bucket in writes else ("read", "objectViewer")
        fix = f"Run `gcloud storage buckets add-iam-policy-binding {bucket} {member} --role=roles/storage.{role}`."
        checks.append((f"{verb} {bucket}", account.may_use(bucket, writes=bucket in writes), fix))
    if deletes_itself:
        fix = (
            f"Run `gcloud projects add-iam-policy-binding {project['name']} {member} --role=roles/tpu.admin`, or give "
            "--no-watchdog, with which the TPU costs money for as long as the launcher is away."
        )
        checks.append(("delete the TPU when the job has ended", account.may_delete_tpus(project["name"]), fix))
    if refusals := [f"{account.email} may not {what}. {fix}" for what, allowed, fix in checks if allowed is False]:
        otherwise = "If it has the right in a way that these policies do not show, give --no-iam-check."
        raise UserError("\n".join(["The TPU's service account lacks a permission.", *refusals, otherwise]))
    return [f"Not checked: whether {account.email} may {what}." for what, allowed, _ in checks if allowed is None]


class _ServiceAccount:
    """Answers from IAM policies what an account may do: True, False, or None if they do not tell.

    Deny policies, conditions and the members of groups are not read.
    """

    def __init__(self, email: str) -> None:
        self.email = email
        self._cache: dict[tuple[str, ...], Any] = {}

    def may_use(self, bucket: str, writes: bool) -> bool | None:
        try:
            metadata = self._gcloud("storage", "buckets", "describe", bucket, "--raw")
            wanted = set(_WRITE if writes else _READ)
            if not metadata.get("iamConfiguration", {}).get("uniformBucketLevelAccess", {}).get("enabled"):
                wanted.remove("storage.objects.get")  # Each object's own access list may grant it.
            bindings = self._gcloud("storage", "buckets", "get-iam-policy", bucket).get("bindings", [])
            if self._is_granted(wanted, bindings):
                return True
            return self._is_granted(wanted, [*bindings, *self._project_bindings(str(metadata["projectNumber"]))])
        except (CommandError, KeyError):
            return None

    def may_delete_tpus(self, project: str) -> bool | None:
        try:
            return self._is_granted(_DELETE_TPU, self._project_bindings(project))
        except CommandError:
            return None

    def _is_granted(self, wanted: Iterable[str], bindings: Iterable[Any]) -> bool | None:
        missing, roles_of_groups = set(wanted), []
        for binding in bindings:
            members = set(self._members(binding))
            if members & {f"serviceAccount:{self.email}", "allUsers", "allAuthenticatedUsers"}:
                missing -= self._permissions(binding["role"])
            elif any(x.startswith(_GROUPS) for x in members):
                roles_of_groups.append(binding["role"])
            if not missing:
                return True
        for role in roles_of_groups:
            missing -= self._permissions(role)
            if not missing:
                return None
        return False

    def _members(self, binding: Any) -> Iterator[str]:
        for member in binding.get("members", ()):
            kind, _, project = member.partition(":")
            if kind not in _BASIC_ROLES:
                yield member
                continue
            for other in self._project_bindings(project):
                if other["role"] == _BASIC_ROLES[kind]:
                    yield from other.get("members", ())

    def _project_bindings(self, project: str) -> list[Any]:
        """The project's bindings and, for the few users who may read them, those of its folders and organisation."""
        try:
            policies = [x["policy"] for x in self._gcloud("projects", "get-ancestors-iam-policy", project)]
        except CommandError:
            policies = [self._gcloud("projects", "get-iam-policy", project)]
        return [binding for policy in policies for binding in policy.get("bindings", ())]

    def _permissions(self, role: str) -> set[str]:
        words = [role]
        if not role.startswith("roles/"):  # A custom role: projects/ID/roles/NAME or organizations/ID/roles/NAME.
            kind, owner, _, name = role.split("/")
            words = [name, f"--{kind.removesuffix('s')}={owner}"]
        return set(self._gcloud("iam", "roles", "describe", *words).get("includedPermissions", ()))

    def _gcloud(self, *words: str) -> Any:
        if words not in self._cache:
            self._cache[words] = capture_json(["gcloud", *words, "--format=json", "--quiet"])
        return self._cache[words]


if __name__ == "__main__":
    import google.auth
    import google.auth.transport.requests

    try:
        credentials, _ = google.auth.default(scopes=["https://www.googleapis.com/auth/cloud-platform"])
        print(fetch_secret(sys.argv[1], google.auth.transport.requests.AuthorizedSession(credentials)))
    except (UserError, OSError, google.auth.exceptions.GoogleAuthError) as failure:
        sys.exit(f"error: {failure if isinstance(failure, UserError) else summarize(failure)}")
