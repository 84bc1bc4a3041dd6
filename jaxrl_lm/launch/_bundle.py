"""Packs a job into a folder: this package as it is installed, the user's files, requirements, settings and scripts."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import shlex
import shutil
import sys
import tarfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import filelock
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from jaxrl_lm.config import flatten
from jaxrl_lm.errors import UserError
from jaxrl_lm.files import cache_folder, is_remote
from jaxrl_lm.launch._credentials import Secrets, collect_secrets, export_script
from jaxrl_lm.launch._gcloud import Target, bucket_of
from jaxrl_lm.launch._job import Job, Manifest, build_manifest
from jaxrl_lm.launch._preflight import memory_for_weights, run_preflight
from jaxrl_lm.runtime import CACHE_SECRET_VARIABLE, secret_for

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
SCRIPTS = Path(__file__).parent / "scripts"
_PACKAGE = Path(__file__).parent.parent
_MAX_BYTES = 2 * 2**30
_EXTRAS_NOT_FOR_WORKERS = ("dev", "peers", "tpu", "gpu", "cuda")
# These let the all-gathers of weights and the all-reduces of gradients overlap with the matrix products.
_OVERLAP_FLAGS = (
    "--xla_tpu_enable_data_parallel_all_reduce_opt=true",
    "--xla_tpu_data_parallel_opt_different_sized_ops=true",
    "--xla_tpu_enable_async_collective_fusion=true",
    "--xla_tpu_enable_async_collective_fusion_fuse_all_gather=true",
    "--xla_tpu_enable_async_collective_fusion_multiple_steps=true",
    "--xla_tpu_overlap_compute_collective_tc=true",
    "--xla_enable_async_all_gather=true",
)
# The compiler's flags by TPU generation. An unknown flag stops libtpu, so compile with any new one first.
LIBTPU_INIT_ARGS: dict[str, tuple[str, ...]] = {
    "v4": (),
    "v5e": _OVERLAP_FLAGS,
    "v5p": (),
    "v6e": (*_OVERLAP_FLAGS, "--xla_tpu_scoped_vmem_limit_kib=98304"),
    "tpu7x": (),
}


@dataclasses.dataclass(frozen=True)
class Bundle:
    """A job that is packed and checked."""

    folder: Path  # The archive and the file of secrets lie beside it.
    digest: str  # Tells whether a TPU is running this very job.
    secrets: Secrets
    summary: Sequence[str]  # Lines for the user to confirm.
    buckets: Sequence[str]  # Those that the config names, as gs://NAME.

    @property
    def uploads(self) -> tuple[Path, Path]:
        """The archive and the file of secrets."""
        return self.folder.with_name("job.tar.gz"), self.folder.with_name("secrets")

    def write_archive(self) -> None:
        archive_file, secrets_file = self.uploads
        with tarfile.open(archive_file, "w:gz", compresslevel=1) as archive:
            archive.add(self.folder, ".")
        secrets_file.touch(0o600)

    @contextlib.contextmanager
    def with_secrets(self) -> Iterator[Sequence[Path]]:
        """Yields the files to upload. Outside this block the file of secrets is empty."""
        _, secrets_file = self.uploads
        try:
            secrets_file.write_text(self.secrets.script, encoding="utf-8")
            yield self.uploads
        finally:
            secrets_file.write_text("")


@contextlib.contextmanager
def packed(job: Job, target: Target, *, keep: bool) -> Iterator[Bundle]:
    """Packs and checks the job. Restarts use this copy, so that edits meanwhile do not reach the run."""
    folder = Path(cache_folder(), "launch", target.project or "", target.zone, target.name).absolute()
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(f"{folder}.lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise UserError(f"Another launcher on this machine is looking after {target.name}. End it first.") from error
    with lock:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(0o700)
        try:
            yield _build_bundle(job, folder / "job")
        finally:
            if not keep:
                shutil.rmtree(folder, ignore_errors=True)


def _build_bundle(job: Job, folder: Path) -> Bundle:
    manifest = build_manifest(job.recipe, job.settings, job.include, job.mounted)
    config = manifest.config
    if job.slices > 1 and config.mesh.data in (None, 1) and config.mesh.fsdp in (None, -1):
        # Only gradients should cross the slow network between slices.
        manifest = dataclasses.replace(manifest, settings={**manifest.settings, "mesh.data": str(job.slices)})
    secrets = collect_secrets(job.secret, hub=job.token, wandb=bool(config.logging.wandb_project))
    if not job.on_gke:  # There the key that signs compiled programs would make every job need Secret Manager.
        secrets = Secrets({CACHE_SECRET_VARIABLE: secret_for(job.workdir), **secrets.values})
    if (size := sum(x.stat().st_size for x in manifest.files.values())) > _MAX_BYTES:
        largest = max(manifest.files.values(), key=lambda x: x.stat().st_size)
        raise UserError(
            f"{size / 2**30:.1f} GiB would be copied to each worker, and the limit is {_MAX_BYTES >> 30}. The largest "
            f"file is {largest}. Put models and data of this size in a bucket, and name them gs://..."
        )
    python_path = ["lib", *(str("files" / x) for x in manifest.import_roots)]
    _write_folder(folder, job, manifest, python_path)
    digest = _digest(folder)
    downloads = run_preflight(job, manifest, folder, python_path, token="HF_TOKEN" in secrets.values)
    with (folder / "settings.sh").open("a", encoding="utf-8") as settings:
        settings.write(f"memory={memory_for_weights(downloads, job)}\n")
    summary = []
    if names := sorted(map(str, manifest.files)):
        rest = f" and {len(names) - 8} more" if len(names) > 8 else ""
        summary.append(f"Your files ({size / 2**20:.1f} MiB): {', '.join(names[:8])}{rest}")
    if secrets.values:
        summary.append(f"Secrets: {', '.join(secrets.values)}")
    buckets = {bucket_of(x) for x in flatten(config).values() if isinstance(x, str) and is_remote(x)}
    return Bundle(folder, digest, secrets, summary, sorted(buckets))


def _write_folder(folder: Path, job: Job, manifest: Manifest, python_path: Sequence[str]) -> None:
    shutil.copytree(_PACKAGE, folder / "lib/jaxrl_lm", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    (folder / "files").mkdir()
    copies = {Path("files", name): source for name, source in manifest.files.items()}
    copies |= {Path(name): SCRIPTS / name for name in ("setup.sh", "train.sh", "container.sh", "Dockerfile")}
    if job.setup:
        copies[Path("user-setup.sh")] = Path(job.setup).expanduser()
    for name, source in copies.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, folder / name)
    version = importlib.metadata.version("jaxrl-lm")
    wanted, pins = requirements(manifest.libraries, job.pip)
    metadata = ["Metadata-Version: 2.1", "Name: jaxrl-lm", f"Version: {version}"]
    texts: Mapping[str, Sequence[str]] = {
        f"lib/jaxrl_lm-{version}.dist-info/METADATA": metadata,
        "python-version": [PYTHON_VERSION],
        "workdir": [job.workdir.rstrip("/")],
        "requirements.txt": wanted,
        "constraints.txt": pins,
        "settings.sh": _settings_script(job, manifest, python_path),
    }
    for file, lines in texts.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text("\n".join(lines) + "\n", encoding="utf-8")


def _settings_script(job: Job, manifest: Manifest, python_path: Sequence[str]) -> list[str]:
    """The lines that train.sh sources. `$job` is the folder that the job is unpacked in."""
    arguments = [manifest.recipe, f"--workdir={job.workdir}"]
    if job.is_distributed:
        arguments.append("--distributed")
    if job.check_first:
        arguments.append("--check-first")
    arguments += [f"--config.{key}={text}" for key, text in manifest.settings.items()]
    variables = {"LIBTPU_INIT_ARGS": " ".join(LIBTPU_INIT_ARGS[job.tpu.generation]), **job.variables}
    return [
        export_script(variables).rstrip("\n"),
        "export PYTHONPATH=" + ":".join(f'"$job"/{shlex.quote(x)}' for x in python_path),
        f"mounted={shlex.quote(job.mounted or '')}",
        f"arguments=({shlex.join(arguments)})",
    ]


def _digest(folder: Path) -> str:
    total = hashlib.sha256()
    for path in sorted(x for x in folder.rglob("*") if x.is_file()):
        with path.open("rb") as file:
            total.update(bytes(path.relative_to(folder)) + hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:12]


def requirements(imported: Collection[str], given: Sequence[str]) -> tuple[list[str], list[str]]:
    """The lines of a requirements file and of a constraints file, which give the workers this machine's versions.

    Args:
      imported: installed top-level modules that the user's files import.
      given: further requirements. Each takes the place of the version that is installed here.
    """
    own = [_parse_requirement(text) for text in given]
    extras = importlib.metadata.metadata("jaxrl-lm").get_all("Provides-Extra") or []
    extras = [x for x in extras if not x.startswith(_EXTRAS_NOT_FOR_WORKERS)]
    extras = [x for x in extras if all(_installed_version(needed.name) for needed in _dependencies("jaxrl-lm", [x]))]
    wanted = [*_dependencies("jaxrl-lm", extras), Requirement("jax[tpu]")]
    if unknown := [name for name in imported if canonicalize_name(name) not in _pins(wanted)]:
        owners = importlib.metadata.packages_distributions()
        wanted += [Requirement(owner) for name in unknown for owner in owners.get(name, ())]
    replaced = {canonicalize_name(x.name) for x in own}
    pins = [f"{name}=={version}" for name, version in sorted(_pins(wanted).items()) if name not in replaced]
    lines = {f"{x.name}[{','.join(sorted(x.extras))}]" if x.extras else x.name for x in wanted}
    return [*sorted(lines), *map(str, own)], pins


def _parse_requirement(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement as error:
        raise UserError(f"--pip takes a requirement such as nltk==3.9 or 'NAME @ git+URL', not {text!r}.") from error


def _installed_version(name: str) -> str | None:
    """A package's version, without a local part such as +cpu, which a package index does not have."""
    try:
        return Version(importlib.metadata.version(name)).public
    except importlib.metadata.PackageNotFoundError:
        return None


def _dependencies(name: str, extras: Iterable[str]) -> list[Requirement]:
    declared = map(Requirement, importlib.metadata.requires(name) or ())
    environments = [{"extra": x} for x in ("", *extras)]
    return [x for x in declared if x.marker is None or any(map(x.marker.evaluate, environments))]


def _pins(wanted: Iterable[Requirement]) -> dict[str, str]:
    """The installed version of each requirement, and of all that they depend on."""
    pins: dict[str, str] = {}
    pending, seen = list(wanted), set()
    while pending:
        requirement = pending.pop()
        name, extras = canonicalize_name(requirement.name), frozenset(requirement.extras)
        if (name, extras) not in seen and name != "jaxrl-lm":
            seen.add((name, extras))
            if version := _installed_version(requirement.name):
                pins[name] = version
                pending += _dependencies(requirement.name, extras)
    return pins
