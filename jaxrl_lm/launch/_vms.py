"""What `jaxrl-lm launch` does with TPU VMs and queued resources."""

import dataclasses
import time
from pathlib import Path

from jaxrl_lm.errors import UserError, say
from jaxrl_lm.launch._access import Needs, check_access, describe_project
from jaxrl_lm.launch._bundle import Bundle, packed
from jaxrl_lm.launch._gcloud import Labels, Place, Rental, bucket_of
from jaxrl_lm.launch._job import Job
from jaxrl_lm.launch._resource import Condition, Resource, look
from jaxrl_lm.launch._shell import CommandError, capture, confirm, print_commands, require, show
from jaxrl_lm.launch._ssh import check_key, key_file, make_key
from jaxrl_lm.launch._supervisor import Supervisor, Waits, wait_for
from jaxrl_lm.launch._verdict import Gone, Stopped
from jaxrl_lm.launch._watchdog import Limits, write_watchdog
from jaxrl_lm.launch._workers import SAVE_SECONDS, Workers


@dataclasses.dataclass(frozen=True)
class Choices:
    """How the user wants a run looked after."""

    max_restarts: int = 10
    keep: bool = False
    watchdog: bool = True
    iam_check: bool = True


def run(job: Job, place: Place, rental: Rental, choices: Choices, *, waits: Waits, yes: bool, dry_run: bool) -> None:
    _check_flags(place, rental, choices)
    require(*["gcloud"] * (not dry_run))
    with packed(job, place, keep=dry_run) as bundle:
        bundle.archive()
        place = place if dry_run else _in_fixed_project(place)
        labels = Labels.new("keep" if choices.keep else "run", bundle.digest)
        watchdog = None
        if choices.watchdog and not choices.keep:
            watchdog = write_watchdog(bundle.folder.with_name("watchdog.sh"), place, rental.is_queued, waits.watchdog)
        writes = [bucket_of(job.workdir)] * job.workdir.startswith("gs://")
        if dry_run:
            say("\n".join(bundle.summary))
            print_commands([("Check that the bucket is there.", [place.check_bucket(x) for x in writes])])
            _print_run(place, rental, bundle, labels, watchdog, choices)
            return
        check_key(job.hosts)
        for bucket in writes:
            capture(place.check_bucket(bucket))
        unchecked = []
        if found := look(place):
            found.check_is(place, rental)
            labels = found.labels
        elif choices.iam_check:
            unchecked = check_access(place, rental, Needs(writes, bundle.buckets, deletes_itself=bool(watchdog)))
        deletes = labels.is_temporary and not choices.keep
        supervisor = Supervisor(
            place,
            rental,
            bundle,
            labels,
            watchdog if deletes else None,
            choices.max_restarts,
            waits,
            may_be_training=found is not None and found.condition not in (Condition.QUEUED, Condition.FAILED),
        )
        lines = [f"Use {place.name} in {place.zone} ({found})." if found else _renting(place, rental)]
        lines += [*_promises(supervisor, deletes), f"Work directory: {job.workdir}", *bundle.summary]
        confirm([*lines, *unchecked], yes)
        make_key()
        _supervise(supervisor, job.workdir, exists=found is not None, deletes=deletes)


def _in_fixed_project(place: Place) -> Place:
    """The user may switch gcloud to another project while the launcher runs, and the watchdog has its own gcloud."""
    if place.project:
        return place
    return dataclasses.replace(place, project=capture(["gcloud", "config", "get", "project"]).strip() or None)


def _check_flags(place: Place, rental: Rental, choices: Choices) -> None:
    has_startup_script = any(x.startswith("--metadata") and "startup-script" in x for x in rental.flags)
    if has_startup_script and choices.watchdog and not choices.keep:
        raise UserError("The TPU's startup script is the watchdog that deletes it. Give yours as --setup.")
    if "--internal-ips" in rental.flags and not place.internal_ip:
        raise UserError("With --create-flag=--internal-ips the workers have no outside address. Add --internal-ip.")


def _promises(supervisor: Supervisor, deletes: bool) -> list[str]:
    lines = []
    if not key_file().exists():
        lines.append(f"Make the ssh key {key_file()} for gcloud, with no passphrase.")
    if supervisor.labels.is_mine:
        lines.append(f"After a preemption, delete it and rent it again, up to {supervisor.max_restarts} times.")
    if not deletes:
        return [*lines, "Keep it afterwards, at a cost."]
    if supervisor.watchdog:
        return [*lines, "Delete it when the run has finished or failed. Without the launcher, it deletes itself."]
    return [*lines, "Delete it when the run has finished or failed, but only if this launcher is still there."]


def _supervise(supervisor: Supervisor, workdir: str, *, exists: bool, deletes: bool) -> None:
    """However the launch ends, a TPU that `deletes` is left only to a run that is training, or was just stopped."""
    place = supervisor.place
    try:
        supervisor.run(exists)
    except Gone:
        if supervisor.watchdog:
            say(
                f"A TPU deletes itself once its job has ended. The results, or the logs of a failure, are in {workdir}."
            )
        raise
    except BaseException as error:
        if deletes and not supervisor.may_be_training and not isinstance(error, Stopped):
            if _delete(place, supervisor.labels, supervisor.waits):
                raise
        elif isinstance(error, KeyboardInterrupt):
            say(f"What has begun goes on. The same command takes it up again, and {place.hint('stop')} ends it.")
        say(_what_is_left(supervisor))
        raise
    say(f"The run has finished. Its results are in {workdir}.")
    if not deletes:
        say(_still_rented(place))
    elif not _delete(place, supervisor.labels, supervisor.waits):
        raise UserError(_what_is_left(supervisor))


def _what_is_left(supervisor: Supervisor) -> str:
    place = supervisor.place
    reminder = f"If {place.name} is still there, it costs money until {place.hint('delete')}"
    if not supervisor.watchdog:
        return f"{reminder}."
    return f"{reminder}, or until it deletes itself, once nothing has run on it for some minutes."


def create(place: Place, rental: Rental, *, waits: Waits, yes: bool, dry_run: bool) -> None:
    labels = Labels.new("keep")
    if dry_run:
        print_commands([_looking(place), ("Rent it.", [rental.create(place, labels)])])
        return
    require("gcloud")
    place = _in_fixed_project(place)
    if found := look(place):
        raise UserError(f"{place.name} exists already ({found}).")
    confirm([_renting(place, rental), "It costs money until you delete it."], yes)
    try:
        show(rental.create(place, labels))
        wait_for(place, labels, waits, lambda _: say(f"{place.name} is ready."))
    except Gone:
        raise
    except BaseException:  # A request that is left in the queue would be granted when nobody expects it.
        if not _delete(place, labels, waits):
            say(_still_rented(place))
        raise
    say(_still_rented(place))


def logs(place: Place, *, follow: bool, waits: Waits, dry_run: bool) -> None:
    if dry_run:
        workers = Workers(place, [place.name])
        print_commands([_looking(place), ("On each slice.", [*workers.copy_script(), *workers.call("report")])])
        return
    found = _existing(place)
    workers = Workers(place, found.nodes)
    while True:
        reports = wait_for(place, found.labels, waits, lambda x: workers.poll(x.hosts))
        if not follow or all(x.state != "running" for x in reports):
            break
        time.sleep(waits.poll)
    states = [f"status {x.state}" if x.state.isdigit() else x.state for x in reports]
    say("Workers: " + ", ".join(f"{states.count(x)} {x}" for x in sorted(set(states))))


def stop(place: Place, *, dry_run: bool) -> None:
    found = None if dry_run else _existing(place)
    workers = Workers(place, found.nodes if found else [place.name])
    commands = [*workers.copy_script(), *workers.call("stop", SAVE_SECONDS)]
    if dry_run:
        print_commands([_looking(place), ("On each slice.", commands)])
        return
    for command in commands:
        capture(command)
    say(f"No job is running any more. {_still_rented(place)}")
    if found and found.labels.purpose == "run":
        say(f"If it has a watchdog, it deletes itself unless a job starts within {Limits.idle / 60:.0f} minutes.")


def delete(place: Place, *, yes: bool, dry_run: bool) -> None:
    if dry_run:
        kinds = [("If it is a queued resource.", [place.delete(True)]), ("If it is a TPU VM.", [place.delete(False)])]
        print_commands([_looking(place), *kinds])
        return
    found = _existing(place)
    lines = [f"Delete {place.name} in {place.zone} ({found}), with its disks and whatever runs on it."]
    confirm([*lines, *["The launcher did not rent it for you."] * (not found.labels.is_mine)], yes)
    show(place.delete(found.queued))


def _delete(place: Place, labels: Labels, waits: Waits) -> bool:
    """Whether the TPU is gone. It costs money and nobody may be watching, so a failure is tried again."""
    for tries_left in (2, 1, 0):
        try:
            if found := look(place, labels):
                show(place.delete(found.queued))
            return True
        except CommandError as error:
            say(f"{place.name} could not be deleted: {error}")
        if tries_left:
            time.sleep(waits.poll)
    return False


def _existing(place: Place) -> Resource:
    require("gcloud")
    if not (found := look(place)):
        raise UserError(f"There is no TPU {place.name} in {place.zone}. Check --name, --zone and --project.")
    return found


def _still_rented(place: Place) -> str:
    return f"{place.name} costs money until {place.hint('delete')}."


def _renting(place: Place, rental: Rental) -> str:
    project = f"the project {place.project}" if place.project else "gcloud's current project"
    return f"Rent {rental} as {place.name} in {place.zone}, billed to {project}."


def _looking(place: Place) -> tuple[str, list[list[str]]]:
    return f"Look for {place.name}. This is repeated before each step that follows.", place.listings()


def _print_run(
    place: Place, rental: Rental, bundle: Bundle, labels: Labels, watchdog: Path | None, choices: Choices
) -> None:
    workers, deleting = Workers(place, place.nodes(rental.slices)), [place.delete(rental.is_queued)]
    creating, report = [rental.create(place, labels, watchdog)], workers.call("report")
    following = "follow the logs. Each further report also says how far they were read."
    access = "Find the TPU's service account. Further commands read the IAM policies and roles that concern it."
    guarding = "Check that the TPU can delete itself." if watchdog else "Call off any watchdog."
    print_commands(
        [
            _looking(place),
            (access, [describe_project(place)] * choices.iam_check),
            ("Rent it if it is not there, and wait until it is ready.", creating),
            ("See whether a job is running.", [*workers.copy_script(), *report]),
            (guarding, workers.set_watchdog(watchdog) if labels.is_temporary else []),
            ("Copy the job. In a dry run the file of secrets is empty.", workers.upload(bundle.uploads)),
            (f"Set up, and {following}", [*workers.call("start", 1, "setup", bundle.digest), *report]),
            ("Train, and follow the logs.", [*workers.call("start", 2, "train", bundle.digest), *report]),
            ("Delete it at the end. After a preemption, also go back to renting it.", [] if choices.keep else deleting),
        ]
    )
