"""`jaxrl-lm launch` and its actions. They import what they need when they run, so that --help does not wait for JAX."""

import argparse
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from jaxrl_lm.accelerators import parse_tpu
from jaxrl_lm.errors import UserError
from jaxrl_lm.launch._gcloud import Place, Rental
from jaxrl_lm.launch._job import Job

_KEYS = "Set any config key with --config.KEY=VALUE. docs/launch.md says which files travel."


def run(poll: float, yes: bool, dry_run: bool, **options: Any) -> None:
    """Rent a TPU, set it up, train, follow the logs, start again after a preemption, and delete it."""
    job, place, rental = _job(options), _build(Place, options), _build(Rental, options)
    from jaxrl_lm.launch import _vms

    _vms.run(job, place, rental, _build(_vms.Choices, options), waits=_vms.Waits(poll), yes=yes, dry_run=dry_run)


def create(poll: float, yes: bool, dry_run: bool, **options: Any) -> None:
    """Rent a TPU to keep for several runs."""
    from jaxrl_lm.launch import _vms

    _vms.create(_build(Place, options), _build(Rental, options), waits=_vms.Waits(poll), yes=yes, dry_run=dry_run)


def logs(follow: bool, poll: float, dry_run: bool, **options: Any) -> None:
    """Print the logs of all workers, and whether they are running."""
    from jaxrl_lm.launch import _vms

    _vms.logs(_build(Place, options), follow=follow, waits=_vms.Waits(poll), dry_run=dry_run)


def stop(dry_run: bool, **options: Any) -> None:
    """Have the run save and end. A TPU that `run` rented deletes itself 15 minutes later, unless it is used again."""
    from jaxrl_lm.launch import _vms

    _vms.stop(_build(Place, options), dry_run=dry_run)


def delete(yes: bool, dry_run: bool, cluster: str | None = None, **options: Any) -> None:
    """Delete a TPU or, with --cluster, a workload."""
    from jaxrl_lm.launch import _gke, _vms

    if cluster is None:
        _vms.delete(_build(Place, options), yes=yes, dry_run=dry_run)
    else:
        _gke.delete(_gke.Workload(_build(Place, options), cluster), yes=yes, dry_run=dry_run)


def gke(cluster: str, image: str, max_restarts: int, yes: bool, dry_run: bool, **options: Any) -> None:
    """Build an image of the run, and queue it on a GKE cluster through xpk."""
    from jaxrl_lm.launch import _gke

    workload = _gke.Workload(_build(Place, options), cluster)
    _gke.run(_job(options), workload, image, max_restarts=max_restarts, yes=yes, dry_run=dry_run)


def _build(kind: Any, options: Mapping[str, Any]) -> Any:
    given = {x.name: options[x.name] for x in dataclasses.fields(kind) if x.name in options}
    return kind(**given | ({"tpu": parse_tpu(given["tpu"])} if "tpu" in given else {}))


def _job(options: Mapping[str, Any]) -> Any:
    settings = {key.removeprefix("config."): text for key, text in options.get("settings", {}).items()}
    return _build(Job, {**options, "settings": settings})


def _at_least(least: float, kind: Callable[[str], Any], most: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= kind(text):
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        if kind(text) > most:
            raise argparse.ArgumentTypeError(f"must be at most {most}")
        return kind(text)

    return number


def _without_config(fn: Callable[..., None]) -> Callable[..., None]:
    def checked(settings: Mapping[str, str] | None = None, **options: Any) -> None:
        if settings:
            raise UserError(f"--{next(iter(settings))} goes with `launch run` or `launch gke`.")
        fn(**options)

    return checked


def add_launch(commands: Any) -> None:
    about = "Run on Cloud TPUs. None of this has run on a real pod yet."
    actions = commands.add_parser("launch", help=about, description=about).add_subparsers(
        required=True, metavar="ACTION"
    )
    for fn in (run, create, logs, stop, delete, gke):
        trains = fn in (run, gke)
        options = {"help": fn.__doc__, "description": fn.__doc__, "epilog": _KEYS if trains else None}
        parser = actions.add_parser(fn.__name__, allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)
        parser.set_defaults(command=fn if trains else _without_config(fn))
        _add_options(fn, parser.add_argument)


def _add_options(fn: Callable[..., None], add: Callable[..., Any]) -> None:
    def switch(flag: str, about: str) -> None:
        add(flag, action="store_true", default=False, help=about)

    def repeated(flag: str, metavar: str, about: str, **options: Any) -> None:
        add(flag, action="append", metavar=metavar, help=f"{about}; may be repeated", **options)

    add("--name", required=True, help="of the TPU or the workload")
    add("--zone", required=True)
    add("--project", required=fn is gke, help=None if fn is gke else "default: gcloud's current project")
    switch("--dry-run", "print the commands, and run none of them")
    if fn not in (logs, stop):
        switch("--yes", "do not ask before renting or deleting")
    if fn in (run, create, gke):
        add("--tpu", required=True, help="such as v5e-256")
        add("--slices", type=_at_least(1, int), help="how many of them, as one job (default: 1)")
    if fn in (run, create):
        switch("--spot", "rent at the spot price")
        switch("--reserved", "rent from your reservation")
        switch("--queued", "wait for capacity as a queued resource")
        add("--runtime", help="the TPU software version (default: by generation)")
        repeated("--create-flag", "=FLAG", "for gcloud, as in --create-flag=--network=NAME", dest="flags")
    if fn in (run, gke):
        add("recipe", metavar="RECIPE", help="a name from `jaxrl-lm methods`, or a .py file with get_config()")
        add("--workdir", required=True, metavar="gs://BUCKET/DIR", help="where the run is kept")
        repeated("--include", "PATH", "a further file, folder or glob for the workers")
        repeated("--pip", "REQUIREMENT", "a further package for the workers")
        repeated("--env", "NAME=VALUE", "a variable for the workers")
        repeated("--secret", "NAME", "a variable that is exported here, and never shown")
        add("--no-token", dest="token", action="store_false", help="keep the Hugging Face token here")
        add("--no-read", dest="read", action="store_false", help="check the config without the model and the data")
        switch("--check-first", "run `jaxrl-lm check` on the TPU at every start, and train only if it passes")
        add("--setup", metavar="SCRIPT", help="runs on each worker, or in the image, before training")
        add("--max-restarts", type=_at_least(0, int), default=10, help="default: 10")
    if fn is run:
        add("--mounted", metavar="DIR", help="a folder that all workers share; paths under it are left as they are")
        switch("--keep", "do not delete the TPU at the end")
        add("--no-watchdog", dest="watchdog", action="store_false", help="leave deleting the TPU to the launcher alone")
        add("--no-iam-check", dest="iam_check", action="store_false", help="trust the TPU's account to have its roles")
    if fn is logs:
        switch("--follow", "go on until the job ends")
    if fn in (run, logs, stop):
        switch("--internal-ip", "reach the workers from inside their network")
    if fn in (run, create, logs):
        seconds = _at_least(0.01, float, most=120)  # The watchdog takes a longer silence for the launcher's end.
        add("--poll", type=seconds, default=20, metavar="SECONDS", help="between looks (default: 20)")
    if fn in (gke, delete):
        add("--cluster", required=fn is gke, help="a GKE cluster that xpk has set up")
    if fn is gke:
        add("--image", required=True, metavar="REGISTRY/PATH", help="where the image is pushed")
