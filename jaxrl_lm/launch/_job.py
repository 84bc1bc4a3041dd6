"""What the user asks to have run."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from jaxrl_lm.accelerators import Tpu
from jaxrl_lm.errors import UserError
from jaxrl_lm.launch._secrets import is_variable


@dataclasses.dataclass(frozen=True)
class Job:
    recipe: str
    workdir: str
    tpu: Tpu
    slices: int = 1
    settings: Mapping[str, str] = dataclasses.field(default_factory=dict)  # By config key, as on the command line.
    include: Sequence[str] = ()
    pip: Sequence[str] = ()
    env: Sequence[str] = ()  # NAME=VALUE.
    secret: Sequence[str] = ()  # Names of variables.
    token: bool = True  # Whether the hub's travels.
    setup: str | None = None  # A script.
    mounted: str | None = None  # A folder that all workers share.
    read: bool = True  # Whether the check reads the model's description and the data.
    on_gke: bool = False
    check_first: bool = False  # Whether `jaxrl-lm check` runs before training.

    def __post_init__(self) -> None:
        if self.mounted is not None and (not self.mounted.startswith("/") or not self.mounted.strip("/")):
            raise UserError(f"--mounted takes the absolute path of a shared folder, not {self.mounted!r}.")
        is_shared = self.mounted and PurePosixPath(os.path.normpath(self.workdir)).is_relative_to(self.mounted)
        if not is_shared and not re.fullmatch(r"gs://[a-z0-9][-_.a-z0-9]+/[^/].*", self.workdir):
            raise UserError(
                f"--workdir must outlive the TPU and be the same for all workers, and {self.workdir!r} does not. Give "
                "gs://BUCKET/FOLDER, or a folder under --mounted."
            )
        if set(self.workdir) & set("*?[#") and not is_shared:
            raise UserError(f"A folder in a bucket cannot have any of * ? [ # in its name, as {self.workdir} does.")
        if self.setup is not None and not os.path.isfile(os.path.expanduser(self.setup)):
            raise UserError(f"--setup: the file {self.setup} does not exist.")
        if not all("=" in x and is_variable(x.partition("=")[0]) for x in self.env):
            raise UserError("--env takes NAME=VALUE.")
        for name in self.variables:
            if re.search(r"(^|_)(TOKEN|API_KEY|SECRET|PASSWORD)$", name):
                raise UserError(f"--env would store {name} in the job. Export it here, and give --secret {name}.")
            if name == "PYTHONPATH":
                raise UserError("--env cannot set PYTHONPATH. Set it here: the modules that you import travel.")

    @property
    def hosts(self) -> int:
        """Of one slice. xpk takes machines of four chips even where a TPU VM has eight."""
        return max(self.tpu.chips // 4, 1) if self.on_gke else self.tpu.hosts

    @property
    def is_distributed(self) -> bool:
        """On tpu7x, xpk can give each machine two containers."""
        return self.hosts * self.slices > 1 or self.tpu.generation == "tpu7x"

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for name, _, value in (x.partition("=") for x in self.env)}
