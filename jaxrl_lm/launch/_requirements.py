"""What the workers install: the packages that are installed here, in the same versions."""

import importlib.metadata
from collections.abc import Collection, Iterable, Sequence

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from jaxrl_lm.errors import UserError

_NOT_FOR_WORKERS = ("dev", "peers", "tpu", "gpu", "cuda")


def requirements(imported: Collection[str], given: Sequence[str]) -> tuple[list[str], list[str]]:
    """The lines of a requirements file, and of a constraints file.

    Args:
      imported: installed top-level modules that the user's files import.
      given: further requirements. Each takes the place of the version that is installed here.
    """
    own = [_parse(text) for text in given]
    extras = importlib.metadata.metadata("jaxrl-lm").get_all("Provides-Extra") or []
    extras = [x for x in extras if not x.startswith(_NOT_FOR_WORKERS)]
    extras = [x for x in extras if all(_version(needed.name) for needed in _needs("jaxrl-lm", [x]))]
    wanted = [*_needs("jaxrl-lm", extras), Requirement("jax[tpu]")]
    if unknown := [name for name in imported if canonicalize_name(name) not in _pins(wanted)]:
        owners = importlib.metadata.packages_distributions()
        wanted += [Requirement(owner) for name in unknown for owner in owners.get(name, ())]
    replaced = {canonicalize_name(x.name) for x in own}
    pins = {name: version for name, version in _pins(wanted).items() if name not in replaced}
    lines = {x.name + f"[{','.join(sorted(x.extras))}]" * bool(x.extras) for x in wanted}
    return [*sorted(lines), *map(str, own)], [f"{name}=={pins[name]}" for name in sorted(pins)]


def _parse(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement as error:
        raise UserError(f"--pip takes a requirement such as nltk==3.9 or 'NAME @ git+URL', not {text!r}.") from error


def _version(name: str) -> str | None:
    """Without a local part such as +cpu, which a package index does not have."""
    try:
        return Version(importlib.metadata.version(name)).public
    except importlib.metadata.PackageNotFoundError:
        return None


def _needs(name: str, extras: Iterable[str]) -> list[Requirement]:
    needed, settings = map(Requirement, importlib.metadata.requires(name) or ()), [{"extra": x} for x in ("", *extras)]
    return [x for x in needed if x.marker is None or any(map(x.marker.evaluate, settings))]


def _pins(wanted: Iterable[Requirement]) -> dict[str, str]:
    """The installed version of each, and of all that they need."""
    pins: dict[str, str] = {}
    queue, seen = list(wanted), set()
    for requirement in queue:  # It grows.
        key = (canonicalize_name(requirement.name), frozenset(requirement.extras))
        if key not in seen and key[0] != "jaxrl-lm":
            seen.add(key)
            if version := _version(requirement.name):
                pins[key[0]] = version
                queue += _needs(requirement.name, requirement.extras)
    return pins
