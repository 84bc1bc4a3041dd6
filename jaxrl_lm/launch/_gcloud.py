"""Builds gcloud's commands for a TPU, runs them, and reads its listings. No command passes through a local shell."""

import dataclasses
import enum
import getpass
import hashlib
import json
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self

from jaxrl_lm.accelerators import Tpu
from jaxrl_lm.errors import UserError, say

Command = Sequence[str]
_Json = Mapping[str, Any]

_HEARTBEAT_SECONDS = 60
_HOW_TO_INSTALL = {
    "gcloud": "Install the Google Cloud CLI, and run `gcloud auth login`.",
    "xpk": "Install it with `pipx install xpk`.",
    "docker": "Install Docker, and run `gcloud auth configure-docker` for your registry.",
    "ssh-add": "Install OpenSSH.",
    "ssh-keygen": "Install OpenSSH.",
}
_LABEL_KEYS = {"purpose": "jaxrl-lm", "user": "jaxrl-lm-user", "job": "jaxrl-lm-job"}
_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5e": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_RESERVED_FLAGS = ("--zone", "--project", "--accelerator-type", "--spot", "--preemptible", "--async", "--node-")


class CommandError(UserError):
    """A command ended with an error, or timed out."""


def require_tools(*tools: str) -> None:
    for tool in tools:
        if not shutil.which(tool):
            raise UserError(f"{tool} is not on the PATH. {_HOW_TO_INSTALL[tool]} --dry-run works without it.")


def run_command(command: Command, *, stdin: str = "") -> None:
    """Prints a command and runs it, with its output on standard error. `stdin` is passed to it, and never printed."""
    say(f"$ {shlex.join(command)}")
    if status := subprocess.run(command, input=stdin.encode(), stdout=2).returncode:
        raise CommandError(f"`{_title(command)}` ended with status {status}. Its message is above.")


def capture(command: Command, *, timeout: float = 600, heartbeat: Callable[[], None] | None = None) -> str:
    """Returns the output of a command that must succeed."""
    output, failure = try_capture(command, timeout=timeout, heartbeat=heartbeat)
    if failure:
        raise CommandError(failure)
    return output


def capture_json(command: Command) -> Any:
    try:
        return json.loads(capture(command))
    except ValueError as error:
        raise CommandError(f"The answer of `{_title(command)}` is not JSON: {error}") from error


def try_capture(
    command: Command, *, timeout: float = 600, heartbeat: Callable[[], None] | None = None
) -> tuple[str, str | None]:
    """Returns a command's output, and why it failed if it did. `heartbeat` is called each minute while it runs."""
    # gcloud has an ssh for each worker. Unlike a pipe, a file that they append to keeps each write whole.
    with tempfile.TemporaryFile("a+b") as stdout, tempfile.TemporaryFile("a+b") as stderr:
        status = _exit_status(command, stdout, stderr, timeout, heartbeat)
        stdout.seek(0)
        stderr.seek(0)
        output, errors = stdout.read().decode(errors="replace"), stderr.read().decode(errors="replace")
    if status == 0:
        return output, None
    ending = "took too long" if status is None else f"ended with status {status}"
    return output, "\n  ".join([f"`{_title(command)}` {ending}.", *errors.splitlines()[-8:]])


def _exit_status(
    command: Command, stdout: IO[bytes], stderr: IO[bytes], timeout: float, heartbeat: Callable[[], None] | None
) -> int | None:
    """Runs a command, and returns its exit status, or None if it timed out."""
    deadline = time.monotonic() + timeout
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr) as process:
        try:
            while (left := deadline - time.monotonic()) > 0:
                try:
                    return process.wait(min(left, _HEARTBEAT_SECONDS))
                except subprocess.TimeoutExpired:
                    if heartbeat:
                        heartbeat()
            return None
        finally:
            process.kill()


def _title(command: Command) -> str:
    return " ".join(word for word in command[:5] if not word.startswith("-"))


def bucket_of(url: str) -> str:
    return "/".join(url.split("/")[:3])


def check_name(flag: str, name: str) -> None:
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", name):
        raise UserError(
            f"{flag} must be up to 40 lower-case letters, digits and hyphens, begin with a letter and not end in a "
            f"hyphen. {name!r} is not."
        )


def describe_size(accelerator: str, slices: int) -> str:
    return f"{slices} x {accelerator}" if slices > 1 else accelerator


@dataclasses.dataclass(frozen=True)
class Labels:
    """The labels that the launcher puts on a TPU that it rents. A name alone does not say whose a TPU is."""

    purpose: str | None = None  # "run" if the TPU is deleted when its run ends, or "keep".
    user: str | None = None  # A digest of the login name, which also decides whose jobs ssh can see on the workers.
    job: str | None = None  # The digest of the job for which it was rented.

    @classmethod
    def new(cls, purpose: str, job: str | None = None) -> Self:
        return cls(purpose, _user_digest(), job)

    @property
    def pairs(self) -> list[str]:
        return [f"{key}={getattr(self, field)}" for field, key in _LABEL_KEYS.items() if getattr(self, field)]

    @property
    def is_mine(self) -> bool:
        return self.purpose is not None and self.user in (None, _user_digest())

    @property
    def is_temporary(self) -> bool:
        return self.is_mine and self.purpose == "run"


def _user_digest() -> str:
    return hashlib.sha256(getpass.getuser().encode()).hexdigest()[:12]


@dataclasses.dataclass(frozen=True)
class Target:
    """The name and location of a TPU or a GKE workload. The methods build commands that address it, and run none."""

    name: str
    zone: str
    project: str | None = None  # By default, gcloud's current project.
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

    def hint(self, action: str, *flags: str) -> str:
        """The `jaxrl-lm launch` command for this action, quoted for a message."""
        words = ["jaxrl-lm", "launch", action, f"--name={self.name}", f"--zone={self.zone}", *self.project_flags]
        if self.internal_ip and action != "delete":
            words.append("--internal-ip")
        return f"`{shlex.join([*words, *flags])}`"

    def gcloud(self, *words: str) -> Command:
        return ["gcloud", "compute", "tpus", *words, f"--zone={self.zone}", *self.project_flags, "--quiet"]

    def listings(self) -> list[Command]:
        """Lists queued resources and TPU VMs. Unlike `describe`, a list tells a missing TPU from a failed request."""
        return [self.gcloud(kind, "list", "--format=json") for kind in ("queued-resources", "tpu-vm")]

    def delete(self, queued: bool) -> Command:
        if queued:
            return self.gcloud("queued-resources", "delete", self.name, "--force")
        return self.gcloud("tpu-vm", "delete", self.name)

    def ssh(self, node: str, words: Sequence[str]) -> Command:
        keep_alive = "--ssh-flag=-oServerAliveInterval=30"
        return self.gcloud("tpu-vm", "ssh", node, *self._worker_flags, keep_alive, f"--command={shlex.join(words)}")

    def scp(self, node: str, files: Sequence[Path], destination: str) -> Command:
        keep_alive = "--scp-flag=-oServerAliveInterval=30"
        return self.gcloud("tpu-vm", "scp", *map(str, files), f"{node}:{destination}", *self._worker_flags, keep_alive)

    def list_bucket(self, url: str) -> Command:
        return ["gcloud", "storage", "ls", bucket_of(url), *self.project_flags]

    def describe_project(self) -> Command:
        return ["gcloud", "compute", "project-info", "describe", *self.project_flags, "--format=json", "--quiet"]

    @property
    def _worker_flags(self) -> list[str]:
        return ["--worker=all", "--internal-ip"] if self.internal_ip else ["--worker=all"]


@dataclasses.dataclass(frozen=True)
class TpuSpec:
    """The TPU to rent, and on what terms."""

    tpu: Tpu
    slices: int = 1
    spot: bool = False
    reserved: bool = False
    queued: bool = False
    runtime: str | None = None
    flags: Sequence[str] = ()  # The user's own, for gcloud's `create`.

    def __post_init__(self) -> None:
        if self.tpu.generation not in _RUNTIMES:
            raise UserError(f"gcloud's TPU VMs do not include {self.tpu.generation}. Use `jaxrl-lm launch gke`.")
        if self.spot and self.reserved:
            raise UserError("A TPU is either --spot or --reserved. Give one of them.")
        for flag in self.flags:
            if not flag.startswith("--"):
                raise UserError(f"--create-flag takes a whole flag, as in --create-flag=--network=NAME, not {flag!r}.")
            if flag.startswith(_RESERVED_FLAGS):
                raise UserError(f"{flag} cannot be a --create-flag: the launcher's own options decide that.")
        if any(f"{key}=" in self.flag_value("--labels") for key in _LABEL_KEYS.values()):
            raise UserError("Labels that begin with jaxrl-lm are the launcher's own. Take them out of --create-flag.")

    def flag_value(self, name: str) -> str:
        """The value of one of `flags`, or "". The values of a repeated flag are joined, as in gcloud's lists."""
        return ",".join(x.removeprefix(f"{name}=") for x in self.flags if x.startswith(f"{name}="))

    @property
    def is_queued(self) -> bool:
        return self.queued or self.slices > 1  # Several slices come only as a queued resource.

    def __str__(self) -> str:
        price = "spot" if self.spot else "reserved" if self.reserved else "on demand"
        terms = f"{price}, queued" if self.is_queued else price
        return f"{describe_size(self.tpu.name, self.slices)} ({self.slices * self.tpu.chips} chips, {terms})"

    def create(self, target: Target, labels: Labels, startup_script: Path | None = None) -> Command:
        """The command that rents this TPU."""
        runtime = self.runtime or _RUNTIMES[self.tpu.generation]
        metadata = [f"startup-script={startup_script}"] if startup_script else []
        # gcloud takes each of these only once, so the user's entries join ours.
        lists = {"--labels": labels.pairs, "--metadata-from-file": metadata}
        flags = [f"--accelerator-type={self.tpu.cloud_name}"]
        for name, ours in lists.items():
            if entries := ",".join(filter(None, [*ours, self.flag_value(name)])):
                flags.append(f"{name}={entries}")
        if self.spot or self.reserved:
            flags.append("--spot" if self.spot else "--reserved")
        flags += [x for x in self.flags if x.partition("=")[0] not in lists]
        if not self.is_queued:
            return target.gcloud("tpu-vm", "create", target.name, f"--version={runtime}", *flags)
        multislice = [f"--node-count={self.slices}", f"--node-prefix={target.name}"]
        flags += multislice if self.slices > 1 else [f"--node-id={target.name}"]
        return target.gcloud("queued-resources", "create", target.name, f"--runtime-version={runtime}", *flags)


class Condition(enum.Enum):
    """The cloud's many states of a TPU, grouped by what the launcher does about them."""

    QUEUED = enum.auto()  # Waiting for capacity, for any length of time.
    BUSY = enum.auto()  # Being created, repaired or restarted.
    READY = enum.auto()
    PREEMPTED = enum.auto()
    FAILED = enum.auto()
    WITHDRAWN = enum.auto()  # Somebody is deleting it, or has stopped it.


_NODE_CONDITIONS = {
    "READY": Condition.READY,
    "PREEMPTED": Condition.PREEMPTED,
    "TERMINATED": Condition.PREEMPTED,
    "DELETING": Condition.WITHDRAWN,
    "STOPPED": Condition.WITHDRAWN,
}


@dataclasses.dataclass(frozen=True)
class Resource:
    """A TPU VM or a queued resource, as the cloud lists it."""

    condition: Condition
    state: str  # In the cloud's words.
    queued: bool
    nodes: Sequence[str]
    accelerator: str
    spot: bool
    labels: Labels
    hosts: int  # Of all nodes together.

    def __str__(self) -> str:
        terms = [name for name, applies in (("spot", self.spot), ("queued", self.queued)) if applies]
        return ", ".join([describe_size(self.accelerator, len(self.nodes)), *terms, self.state])

    def matches(self, spec: TpuSpec) -> bool:
        wanted = (spec.tpu.cloud_name, spec.slices, spec.spot, spec.is_queued)
        return (self.accelerator, len(self.nodes), self.spot, self.queued) == wanted


def find_resource(target: Target, labels: Labels | None = None) -> Resource | None:
    """Asks the cloud for the target. With `labels`, a TPU that has the name but other labels counts as none."""
    requests, nodes = ({_basename(x["name"]): x for x in capture_json(command)} for command in target.listings())
    if request := requests.get(target.name):
        found = _queued_resource(request, nodes)
    elif node := nodes.get(target.name):
        state = node.get("state", "UNKNOWN")
        found = _resource(_NODE_CONDITIONS.get(state, Condition.BUSY), state, None, [target.name], node, [node])
    else:
        return None
    return found if labels in (None, found.labels) else None


def _queued_resource(request: _Json, nodes: Mapping[str, _Json]) -> Resource:
    spec, status = request["tpu"]["nodeSpec"][0], request.get("state", {})
    names = [x["nodeId"] for x in request["tpu"]["nodeSpec"] if x.get("nodeId")]
    if multislice := spec.get("multisliceParams"):
        prefix = multislice.get("nodeIdPrefix") or _basename(request["name"])
        names = [f"{prefix}-{i}" for i in range(multislice["nodeCount"])]
    state = status.get("state", "UNKNOWN")
    if state == "ACTIVE":
        # Nodes vanish before the request says why, so only the request can say that they were withdrawn.
        states = [nodes.get(name, {}).get("state", "UNKNOWN") for name in names]
        conditions = {_NODE_CONDITIONS.get(x) for x in states}
        condition = Condition.READY if conditions == {Condition.READY} else Condition.BUSY
        if Condition.PREEMPTED in conditions:
            condition = Condition.PREEMPTED
        state = next((x for x in states if x != "READY"), state)
    elif state in ("SUSPENDING", "SUSPENDED"):
        # A request cannot be deleted while it is being suspended.
        condition = Condition.PREEMPTED if state == "SUSPENDED" else Condition.BUSY
        if status.get("stateInitiator") == "USER":
            condition = Condition.WITHDRAWN
    else:
        condition = {"FAILED": Condition.FAILED, "DELETING": Condition.WITHDRAWN}.get(state, Condition.QUEUED)
        if reason := status.get("failedData", {}).get("error", {}).get("message"):
            state = f"{state}: {reason}"
    return _resource(condition, state, request, names, spec["node"], [nodes[x] for x in names if x in nodes])


def _resource(
    condition: Condition, state: str, request: _Json | None, names: Sequence[str], spec: _Json, nodes: Sequence[_Json]
) -> Resource:
    """Builds a resource from the node that was asked for, `spec`, and the `nodes` that exist now."""
    scheduling = spec.get("schedulingConfig", {})
    spot = "spot" in (request or {}) or bool(scheduling.get("spot") or scheduling.get("preemptible"))
    # A worker has an endpoint in each of its networks.
    hosts = sum(len(x.get("networkEndpoints", ())) // max(len(x.get("networkConfigs", ())), 1) for x in nodes)
    accelerator = _basename(spec.get("acceleratorType", "TPU"))
    labels = Labels(**{field: spec.get("labels", {}).get(key) for field, key in _LABEL_KEYS.items()})
    return Resource(condition, state, request is not None, names, accelerator, spot, labels, hosts)


def _basename(path: str) -> str:
    return path.rpartition("/")[2]
