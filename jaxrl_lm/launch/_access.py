"""Works out from IAM policies whether the service account of a TPU will be allowed what the job needs.

Deny policies, conditions and the members of groups are not read, so the answer is yes, no or unknown.
"""

import dataclasses
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from jaxrl_lm.errors import UserError
from jaxrl_lm.launch._gcloud import Place, Rental
from jaxrl_lm.launch._shell import Command, CommandError, capture

_READ = ("storage.objects.get", "storage.objects.list")
_WRITE = (*_READ, "storage.objects.create", "storage.objects.delete")
_DELETE_TPU = ("tpu.nodes.delete", "tpu.nodes.list")
# A bucket's policy may name all who hold a basic role in a project.
_BASIC_ROLES = {"projectOwner": "roles/owner", "projectEditor": "roles/editor", "projectViewer": "roles/viewer"}
_GROUPS = ("group:", "domain:", "principalSet:")


@dataclasses.dataclass(frozen=True)
class Needs:
    writes: Collection[str]  # Buckets, as gs://NAME.
    reads: Collection[str]
    deletes_itself: bool


def describe_project(place: Place) -> Command:
    return ["gcloud", "compute", "project-info", "describe", *place.project_flags, "--format=json", "--quiet"]


def check_access(place: Place, rental: Rental, needs: Needs) -> list[str]:
    """Raises if a permission is missing. Returns a line for each that could not be checked."""
    try:
        project = _read(describe_project(place))
        account = _Account(rental.flag("--service-account") or project["defaultServiceAccount"])
    except (CommandError, KeyError):
        return ["Not checked: what the TPU's service account may do, as the project could not be read."]
    member = f"--member=serviceAccount:{account.email}"
    checks = []
    for bucket in sorted({*needs.writes, *needs.reads}):
        writes = bucket in needs.writes
        role = "roles/storage.objectAdmin" if writes else "roles/storage.objectViewer"
        fix = f"Run `gcloud storage buckets add-iam-policy-binding {bucket} {member} --role={role}`."
        checks.append((f"{'write to' if writes else 'read'} {bucket}", account.may_use(bucket, writes), fix))
    if needs.deletes_itself:
        fix = (
            f"Run `gcloud projects add-iam-policy-binding {project['name']} {member} --role=roles/tpu.admin`, or give "
            "--no-watchdog, with which the TPU costs money for as long as the launcher is away."
        )
        checks.append(("delete the TPU when the job has ended", account.may_delete_tpus(project["name"]), fix))
    refusals = [f"{account.email} may not {what}. {fix}" for what, allowed, fix in checks if allowed is False]
    if refusals:
        otherwise = "If it has the right in a way that these policies do not show, give --no-iam-check."
        raise UserError("\n".join(["The TPU's service account lacks a permission.", *refusals, otherwise]))
    return [f"Not checked: whether {account.email} may {what}." for what, allowed, _ in checks if allowed is None]


def _read(command: Command) -> Any:
    try:
        return json.loads(capture(command))
    except ValueError as error:
        raise CommandError(f"gcloud's answer is not JSON: {error}") from error


class _Account:
    """The methods that answer a question give None if they cannot tell."""

    def __init__(self, email: str) -> None:
        self.email = email
        self._answers: dict[tuple[str, ...], Any] = {}

    def may_use(self, bucket: str, writes: bool) -> bool | None:
        try:
            described = self._gcloud("storage", "buckets", "describe", bucket, "--raw")
            wanted = set(_WRITE if writes else _READ)
            if not described.get("iamConfiguration", {}).get("uniformBucketLevelAccess", {}).get("enabled"):
                wanted.remove("storage.objects.get")  # Each object's own access list may grant it.
            own = self._gcloud("storage", "buckets", "get-iam-policy", bucket).get("bindings", [])
            return self._is_granted(wanted, own) or self._is_granted(
                wanted, [*own, *self._project_bindings(str(described["projectNumber"]))]
            )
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
            members = list(self._members(binding))
            if {f"serviceAccount:{self.email}", "allUsers", "allAuthenticatedUsers"} & set(members):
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
        """With those of its folders and organisation, which few users may read."""
        try:
            policies = [x["policy"] for x in self._gcloud("projects", "get-ancestors-iam-policy", project)]
        except CommandError:
            policies = [self._gcloud("projects", "get-iam-policy", project)]
        return [binding for policy in policies for binding in policy.get("bindings", ())]

    def _permissions(self, role: str) -> set[str]:
        words = [role]
        if not role.startswith("roles/"):  # A custom one: projects/ID/roles/NAME or organizations/ID/roles/NAME.
            kind, owner, _, name = role.split("/")
            words = [name, f"--{kind.removesuffix('s')}={owner}"]
        return set(self._gcloud("iam", "roles", "describe", *words).get("includedPermissions", ()))

    def _gcloud(self, *words: str) -> Any:
        if words not in self._answers:
            self._answers[words] = _read(["gcloud", *words, "--format=json", "--quiet"])
        return self._answers[words]
