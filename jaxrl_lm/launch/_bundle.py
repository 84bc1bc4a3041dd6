"""Packs a job into a folder: this package as it is installed, the user's files, the settings and the scripts."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import shlex
import shutil
import sys
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import filelock

from jaxrl_lm.config import flatten
from jaxrl_lm.errors import UserError
from jaxrl_lm.files import cache_folder, is_remote
from jaxrl_lm.launch._gcloud import Place, bucket_of
from jaxrl_lm.launch._job import Job
from jaxrl_lm.launch._libtpu import LIBTPU_INIT_ARGS
from jaxrl_lm.launch._rehearsal import rehearse
from jaxrl_lm.launch._requirements import requirements
from jaxrl_lm.launch._room import memory_for_weights
from jaxrl_lm.launch._secrets import Secrets, exports, gather
from jaxrl_lm.launch._travel import Luggage, pack
from jaxrl_lm.launch._workers import SCRIPTS
from jaxrl_lm.runtime import CACHE_SECRET_VARIABLE, secret_for

PYTHON = "{}.{}".format(*sys.version_info)
_PACKAGE = Path(__file__).parent.parent
_MOST_BYTES = 2 * 2**30


@dataclasses.dataclass(frozen=True)
class Bundle:
    folder: Path  # Of the job. The archive and the secrets lie beside it.
    digest: str  # Tells whether a TPU is running this very job.
    secrets: Secrets
    summary: Sequence[str]
    buckets: Sequence[str]  # Those that the config names, as gs://NAME.

    @property
    def uploads(self) -> list[Path]:
        return [self.folder.with_name("job.tar.gz"), self.folder.with_name("secrets")]

    def archive(self) -> None:
        with tarfile.open(self.uploads[0], "w:gz", compresslevel=1) as archive:
            archive.add(self.folder, ".")
        self.uploads[1].touch(0o600)

    @contextlib.contextmanager
    def with_secrets(self) -> Iterator[list[Path]]:
        """The files to upload. Outside this block the file of secrets is empty."""
        try:
            self.uploads[1].write_text(self.secrets.script, encoding="utf-8")
            yield self.uploads
        finally:
            self.uploads[1].write_text("")


@contextlib.contextmanager
def packed(job: Job, place: Place, *, keep: bool) -> Iterator[Bundle]:
    """Packs and checks the job. Restarts use this copy, so that edits meanwhile do not reach the run."""
    folder = Path(cache_folder(), "launch", place.project or "", place.zone, place.name).absolute()
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(f"{folder}.lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise UserError(f"Another launcher on this machine is looking after {place.name}. End it first.") from error
    with held:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(0o700)
        try:
            yield _build(job, folder / "job")
        finally:
            if not keep:
                shutil.rmtree(folder, ignore_errors=True)


def _build(job: Job, folder: Path) -> Bundle:
    luggage = pack(job.recipe, job.settings, job.include, job.mounted)
    if job.slices > 1 and luggage.config.mesh.data in (None, 1) and luggage.config.mesh.fsdp in (None, -1):
        # Only gradients should cross the slow network between slices.
        luggage = dataclasses.replace(luggage, settings={**luggage.settings, "mesh.data": str(job.slices)})
    secrets = gather(job.secret, hub=job.token, wandb=bool(luggage.config.logging.wandb_project))
    if not job.on_gke:  # There it would take Secret Manager, which a job without secrets does not need.
        secrets = Secrets({CACHE_SECRET_VARIABLE: secret_for(job.workdir), **secrets.values})
    if (size := sum(x.stat().st_size for x in luggage.files.values())) > _MOST_BYTES:
        largest = max(luggage.files.values(), key=lambda x: x.stat().st_size)
        raise UserError(
            f"{size / 2**30:.1f} GiB would be copied to each worker, and the limit is {_MOST_BYTES >> 30}. The largest "
            f"file is {largest}. Put models and data of this size in a bucket, and name them gs://..."
        )
    path = ["lib", *(str("files" / x) for x in luggage.import_roots)]
    _write(folder, job, luggage, path)
    digest = _digest(folder)
    devices = job.tpu.devices * job.slices
    # Without the token, a gated model must fail here as it would on the workers.
    variables = {**job.variables} | ({} if "HF_TOKEN" in secrets.values else {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"})
    downloads = rehearse(luggage, folder, path, variables, devices=devices, mounted=job.mounted, read=job.read)
    memory = memory_for_weights(downloads or {}, job)
    with (folder / "settings.sh").open("a", encoding="utf-8") as settings:
        settings.write(f"memory={memory}\n")
    names = sorted(map(str, luggage.files))
    listed = ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)
    summary = [f"Your files ({size / 2**20:.1f} MiB): {listed}"] if names else []
    summary += [f"Secrets: {', '.join(secrets.values)}"] * bool(secrets.values)
    urls = [x for x in flatten(luggage.config).values() if isinstance(x, str) and is_remote(x)]
    return Bundle(folder, digest, secrets, summary, sorted(set(map(bucket_of, urls))))


def _write(folder: Path, job: Job, luggage: Luggage, path: Sequence[str]) -> None:
    shutil.copytree(_PACKAGE, folder / "lib/jaxrl_lm", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    (folder / "files").mkdir()
    copies = {Path("files", name): source for name, source in luggage.files.items()}
    copies |= {Path(name): SCRIPTS / name for name in ("setup.sh", "train.sh", "container.sh", "Dockerfile")}
    copies |= {Path("user-setup.sh"): Path(job.setup).expanduser()} if job.setup else {}
    for name, source in copies.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, folder / name)
    version, (wanted, pins) = importlib.metadata.version("jaxrl-lm"), requirements(luggage.libraries, job.pip)
    metadata = ["Metadata-Version: 2.1", "Name: jaxrl-lm", f"Version: {version}"]
    texts: Mapping[str, Sequence[str]] = {
        f"lib/jaxrl_lm-{version}.dist-info/METADATA": metadata,
        "python-version": [PYTHON],
        "workdir": [job.workdir.rstrip("/")],
        "requirements.txt": wanted,
        "constraints.txt": pins,
        "settings.sh": _settings(job, luggage, path),
    }
    for file, lines in texts.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text("\n".join(lines) + "\n", encoding="utf-8")


def _settings(job: Job, luggage: Luggage, path: Sequence[str]) -> list[str]:
    """What train.sh reads. `$job` is the folder that the job is unpacked in."""
    arguments = [luggage.recipe, f"--workdir={job.workdir}", *["--distributed"] * job.is_distributed]
    arguments += ["--check-first"] * job.check_first
    arguments += [f"--config.{key}={text}" for key, text in luggage.settings.items()]
    return [
        exports({"LIBTPU_INIT_ARGS": " ".join(LIBTPU_INIT_ARGS[job.tpu.generation]), **job.variables}).rstrip("\n"),
        "export PYTHONPATH=" + ":".join(f'"$job"/{shlex.quote(x)}' for x in path),
        f"mounted={shlex.quote(job.mounted or '')}",
        f"arguments=({shlex.join(arguments)})",
    ]


def _digest(folder: Path) -> str:
    total = hashlib.sha256()
    for path in sorted(x for x in folder.rglob("*") if x.is_file()):
        with path.open("rb") as file:
            total.update(bytes(path.relative_to(folder)) + hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:12]
