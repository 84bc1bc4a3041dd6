"""Says whether the devices at hand compute rightly, and how fast."""

from typing import Any

from jaxrl_lm.api._arguments import on_all_hosts
from jaxrl_lm.checking import run_check


@on_all_hosts
def check_devices() -> dict[str, Any]:
    """Tests and times all devices on a model with random weights. It needs no download and no data.

    Each attention kernel, the sampler and a gradient are compared with the plain path in float32.

    Returns:
      What `jaxrl-lm check --json` prints. A failed comparison raises nothing, and makes `ok` false.
    """
    return run_check()
