"""What `jaxrl-lm launch` does with a GKE cluster: it builds an image of the job, and hands that to xpk."""

import dataclasses
import functools
import re
from collections.abc import Sequence

from jaxrl_lm.errors import UserError, say
from jaxrl_lm.launch._bundle import PYTHON, Bundle, packed
from jaxrl_lm.launch._gcloud import Place, check_name
from jaxrl_lm.launch._job import Job
from jaxrl_lm.launch._shell import Command, attempt, capture, confirm, print_commands, require, show
from jaxrl_lm.launch._workers import SAVE_SECONDS


@dataclasses.dataclass(frozen=True)
class Workload:
    """xpk puts these names into shell commands and YAML as they are, so only plain ones are accepted."""

    place: Place
    cluster: str

    def __post_init__(self) -> None:
        check_name("--cluster", self.cluster)
        if self.place.project is None:
            raise UserError("With --cluster, give --project too.")

    @property
    def secret(self) -> str:
        return f"jaxrl-lm-{self.cluster}-{self.place.name}"

    def xpk(self, action: str, *flags: str) -> list[str]:
        where = [f"--cluster={self.cluster}", f"--zone={self.place.zone}", *self.place.project_flags]
        which = "--filter-by-job" if action == "list" else "--workload"
        return ["xpk", "workload", action, f"{which}={self.place.name}", *where, *flags]

    def hint(self) -> str:
        """The command of ours that deletes it."""
        return f"{self.place.hint('delete')[:-1]} --cluster={self.cluster}`"

    def has_ended(self) -> bool:
        """Whether an earlier workload of this name is still listed, as it is for 12 hours. Raises if it is at work."""
        table = capture(self.xpk("list")).partition("Workload List Output:")[2]
        rows = [x.split() for x in table.splitlines() if x.split()[:1] == [self.place.name]]
        # The status follows the name, the time, the priority and three counts of machines.
        if any(row[6:7] != ["Finished"] for row in rows):
            raise UserError(
                f"The workload {self.place.name} is queued or running on {self.cluster}. Give another --name, or end "
                f"it with {self.hint()}."
            )
        return bool(rows)

    def secrets(self, *words: str) -> list[str]:
        return ["gcloud", "secrets", *words, *self.place.project_flags, "--quiet"]

    def find_secret(self) -> list[str]:
        return self.secrets("list", f"--filter=name~/{self.secret}$", "--format=value(name)")

    def create(self, job: Job, image: str, max_restarts: int, has_secrets: bool, replace: bool) -> list[str]:
        flags = [f"--tpu-type={job.tpu.cloud_name}", f"--num-slices={job.slices}", f"--docker-image={image}"]
        flags += [f"--max-restarts={max_restarts}", f"--termination-grace-period-seconds={SAVE_SECONDS}"]
        flags += [f"--env=JAXRL_LM_SECRET=projects/{self.place.project}/secrets/{self.secret}"] * has_secrets
        flags += ["--quiet"] * replace  # Otherwise xpk asks before it replaces a workload of this name.
        return self.xpk("create", *flags, "--command=exec bash /opt/jaxrl-lm/job/container.sh")


def run(job: Job, workload: Workload, image: str, *, max_restarts: int, yes: bool, dry_run: bool) -> None:
    if not re.fullmatch(r"[a-z0-9][-a-z0-9.]*(:[0-9]+)?(/[a-z0-9][-_.a-z0-9]*)+", image):
        raise UserError(f"--image must be REGISTRY/PATH with no tag, as the job's digest is the tag, not {image!r}.")
    if job.tpu.generation == "v5e" and job.tpu.chips < 8:
        raise UserError(f"xpk has no {job.tpu.name}. Take a v5e-8 or larger, or rent a TPU VM with `launch run`.")
    job = dataclasses.replace(job, on_gke=True)
    require(*() if dry_run else ("gcloud", "docker", "xpk"))
    with packed(job, workload.place, keep=dry_run) as bundle:
        image, has_secrets = f"{image}:{bundle.digest}", bool(bundle.secrets.values)
        building = _building(bundle, image)
        creating = functools.partial(workload.create, job, image, max_restarts, has_secrets)
        bucket, finding = workload.place.check_bucket(job.workdir), workload.find_secret()
        making = workload.secrets("create", workload.secret)
        storing = workload.secrets("versions", "add", workload.secret, "--data-file=-")
        if dry_run:
            say("\n".join(bundle.summary))
            secrets = "Create the secret if it is not there. Its content comes on standard input."
            steps: list[tuple[str, Sequence[Command]]] = [
                ("Check that the bucket is there.", [bucket]),
                ("Look for a workload of this name. Only one that has ended is replaced.", [workload.xpk("list")]),
                ("Build the image and push it.", building),
                (secrets, [finding, making, storing] * has_secrets),
                ("Queue the workload.", [creating(replace=False)]),
            ]
            print_commands(steps)
            return
        capture(bucket)
        has_ended = workload.has_ended()
        is_new = has_secrets and not capture(finding).strip()
        size = f"{job.slices} x " * (job.slices > 1) + job.tpu.name
        lines = [f"Push {image}, and run it as {workload.place.name} on {size} of the cluster {workload.cluster}."]
        lines += ["It replaces the workload of that name, which has ended."] * has_ended
        lines += [f"Work directory: {job.workdir}", *bundle.summary]
        confirm([*lines, *[f"They are stored in Secret Manager as {workload.secret}."] * has_secrets], yes)
        for command in [*building, *[making] * is_new]:
            show(command)
        replace = has_ended and workload.has_ended()  # Building takes long enough for somebody to have used the name.
        if has_secrets:
            show(storing, stdin=bundle.secrets.script)
        show(creating(replace=replace), stdin="no\n")
    say(f"The cluster now looks after the run. xpk has printed a link to its logs, and {workload.hint()} removes it.")


def delete(workload: Workload, *, yes: bool, dry_run: bool) -> None:
    deleting, forgetting = workload.xpk("delete"), workload.secrets("delete", workload.secret)
    if dry_run:
        secret = ("Delete its secret if there is one.", [workload.find_secret(), forgetting])
        print_commands([("Delete the workload.", [deleting]), secret])
        return
    require("gcloud", "xpk")
    confirm([f"Delete the workload {workload.place.name} from {workload.cluster}, and its secret if it has one."], yes)
    show(deleting)
    found, failure = attempt(workload.find_secret())
    if failure:  # As in a project that has never used Secret Manager.
        say(f"If there is a secret {workload.secret}, it is still there: {failure}")
    elif found.strip():
        show(forgetting)


def _building(bundle: Bundle, image: str) -> list[Command]:
    flags = ["--platform=linux/amd64", f"--build-arg=PYTHON={PYTHON}", f"--tag={image}"]
    return [["docker", "build", *flags, str(bundle.folder)], ["docker", "push", image]]
