# The interface of this package. `__init__.py` imports each name on first use.
from ._actions import RunOptions as RunOptions
from ._actions import create as create
from ._actions import delete as delete
from ._actions import delete_on_gke as delete_on_gke
from ._actions import logs as logs
from ._actions import run as run
from ._actions import run_on_gke as run_on_gke
from ._actions import stop as stop
from ._bundle import LIBTPU_INIT_ARGS as LIBTPU_INIT_ARGS
from ._gcloud import Target as Target
from ._gcloud import TpuSpec as TpuSpec
from ._job import Job as Job
