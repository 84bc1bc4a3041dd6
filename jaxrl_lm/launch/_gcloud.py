"""Where a TPU is, what it should be, and every gcloud command that concerns it."""

import dataclasses
import getpass
import hashlib
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from jaxrl_lm.accelerators import Tpu
from jaxrl_lm.errors import UserError

_LABEL_KEYS = {"purpose": "jaxrl-lm", "user": "jaxrl-lm-user", "job": "jaxrl-lm-job"}
_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5e": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_OWN_FLAGS = ("--zone", "--project", "--accelerator-type", "--spot", "--preemptible", "--async", "--node-")


def bucket_of(url: str) -> str:
    return "/".join(url.split("/")[:3])


def check_name(flag: str, name: str) -> None:
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", name):
        raise UserError(
            f"{flag} must be up to 40 lower-case letters, digits and hyphens, begin with a letter and not end in a "
            f"hyphen. {name!r} is not."
        )


@dataclasses.dataclass(frozen=True)
class Labels:
    """What the launcher writes on a TPU that it rents. A name alone does not say whose a TPU is."""

    purpose: str | None = None  # "run" if the TPU goes when its run ends, or "keep".
    user: str | None = None  # A digest of the login name, which also decides whose jobs ssh can see on the workers.
    job: str | None = None  # The digest of the job for which it was rented.

    @classmethod
    def new(cls, purpose: str, job: str | None = None) -> Self:
        return cls(purpose, _user(), job)

    @classmethod
    def read(cls, labels: Mapping[str, str]) -> Self:
        return cls(**{field: labels.get(key) for field, key in _LABEL_KEYS.items()})

    @property
    def pairs(self) -> list[str]:
        return [f"{key}={getattr(self, field)}" for field, key in _LABEL_KEYS.items() if getattr(self, field)]

    @property
    def is_mine(self) -> bool:
        return self.purpose is not None and self.user in (None, _user())

    @property
    def is_temporary(self) -> bool:
        return self.is_mine and self.purpose == "run"


def _user() -> str:
    return hashlib.sha256(getpass.getuser().encode()).hexdigest()[:12]


@dataclasses.dataclass(frozen=True)
class Place:
    name: str
    zone: str
    project: str | None = None  # By default, gcloud's own.
    internal_ip: bool = False

    def __post_init__(self) -> None:
        check_name("--name", self.name)
        if not re.fullmatch(r"[a-z]+(-[a-z0-9]+){2}", self.zone):
            raise UserError(f"--zone must be a zone such as us-east5-b, not {self.zone!r}.")
        if self.project is not None and not re.fullmatch(r"[a-z0-9][-a-z0-9.:]*", self.project):
            raise UserError(f"--project must be a project's ID, such as my-project-123, not {self.project!r}.")

    @property
    def project_flags(self) -> list[str]:
        return [f"--project={self.project}"] if self.project else []

    def hint(self, action: str) -> str:
        """The command of ours that does this to the TPU."""
        flags = [f"--name={self.name}", f"--zone={self.zone}", *self.project_flags]
        flags += ["--internal-ip"] * (self.internal_ip and action != "delete")
        return f"`{shlex.join(['jaxrl-lm', 'launch', action, *flags])}`"

    def gcloud(self, *words: str) -> list[str]:
        return ["gcloud", "compute", "tpus", *words, f"--zone={self.zone}", *self.project_flags, "--quiet"]

    def listings(self) -> list[list[str]]:
        """Unlike `describe`, these tell a TPU that is not there from a request that failed."""
        return [self.gcloud(kind, "list", "--format=json") for kind in ("queued-resources", "tpu-vm")]

    def delete(self, queued: bool) -> list[str]:
        if queued:
            return self.gcloud("queued-resources", "delete", self.name, "--force")
        return self.gcloud("tpu-vm", "delete", self.name)

    def ssh(self, node: str, words: Sequence[str]) -> list[str]:
        alive = "--ssh-flag=-oServerAliveInterval=30"
        return self.gcloud("tpu-vm", "ssh", node, *self._workers, alive, f"--command={shlex.join(words)}")

    def scp(self, node: str, files: Sequence[Path], target: str) -> list[str]:
        alive = "--scp-flag=-oServerAliveInterval=30"
        return self.gcloud("tpu-vm", "scp", *map(str, files), f"{node}:{target}", *self._workers, alive)

    def check_bucket(self, url: str) -> list[str]:
        return ["gcloud", "storage", "ls", bucket_of(url), *self.project_flags]

    def nodes(self, slices: int) -> list[str]:
        return [self.name] if slices == 1 else [f"{self.name}-{i}" for i in range(slices)]

    @property
    def _workers(self) -> list[str]:
        return ["--worker=all", *["--internal-ip"] * self.internal_ip]


@dataclasses.dataclass(frozen=True)
class Rental:
    tpu: Tpu
    slices: int = 1
    spot: bool = False
    reserved: bool = False
    queued: bool = False
    runtime: str | None = None
    flags: Sequence[str] = ()  # Further ones for gcloud's `create`.

    def __post_init__(self) -> None:
        if self.tpu.generation not in _RUNTIMES:
            raise UserError(f"gcloud's TPU VMs do not include {self.tpu.generation}. Use `jaxrl-lm launch gke`.")
        if self.spot and self.reserved:
            raise UserError("A TPU is either --spot or --reserved. Give one of them.")
        for flag in self.flags:
            if not flag.startswith("--"):
                raise UserError(f"--create-flag takes a whole flag, as in --create-flag=--network=NAME, not {flag!r}.")
            if flag.startswith(_OWN_FLAGS):
                raise UserError(f"{flag} cannot be a --create-flag: the launcher's own options decide that.")
        if any(f"{key}=" in (self.flag("--labels") or "") for key in _LABEL_KEYS.values()):
            raise UserError("Labels that begin with jaxrl-lm are the launcher's own. Take them out of --create-flag.")

    def flag(self, name: str) -> str | None:
        """The value of one of `flags`. Those of a repeated one are joined, as gcloud's lists are."""
        return ",".join(x.removeprefix(f"{name}=") for x in self.flags if x.startswith(f"{name}=")) or None

    @property
    def is_queued(self) -> bool:
        """Several slices come only as a queued resource."""
        return self.queued or self.slices > 1

    def __str__(self) -> str:
        price = "spot" if self.spot else "reserved" if self.reserved else "on demand"
        size = f"{self.slices} x " * (self.slices > 1) + self.tpu.name
        return f"{size} ({self.slices * self.tpu.chips} chips, {price}{', queued' * self.is_queued})"

    def create(self, place: Place, labels: Labels, startup_script: Path | None = None) -> list[str]:
        runtime = self.runtime or _RUNTIMES[self.tpu.generation]
        # gcloud takes each of these only once, so the user's entries join ours.
        lists = {"--labels": labels.pairs, "--metadata-from-file": []}
        if startup_script:
            lists["--metadata-from-file"].append(f"startup-script={startup_script}")
        flags = [f"--accelerator-type={self.tpu.cloud_name}"]
        for name, ours in lists.items():
            if entries := ",".join(filter(None, [*ours, self.flag(name)])):
                flags.append(f"{name}={entries}")
        flags += ["--spot"] * self.spot + ["--reserved"] * self.reserved
        flags += [x for x in self.flags if x.partition("=")[0] not in lists]
        if not self.is_queued:
            return place.gcloud("tpu-vm", "create", place.name, f"--version={runtime}", *flags)
        many = [f"--node-count={self.slices}", f"--node-prefix={place.name}"]
        flags += many if self.slices > 1 else [f"--node-id={place.name}"]
        return place.gcloud("queued-resources", "create", place.name, f"--runtime-version={runtime}", *flags)
