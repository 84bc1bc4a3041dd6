"""The commands as Python functions. `jaxrl_lm` exports them."""

from jaxrl_lm.api._arguments import on_all_hosts
from jaxrl_lm.api._check import check_devices
from jaxrl_lm.api._evaluate import Evaluation, evaluate
from jaxrl_lm.api._generate import generate
from jaxrl_lm.api._inspect import inspect, inspected_rows
from jaxrl_lm.api._loading import as_model
from jaxrl_lm.api._plan import plan
from jaxrl_lm.api._play import play
from jaxrl_lm.api._report import report
from jaxrl_lm.api._run import run
from jaxrl_lm.api._runs import Run, export, train
from jaxrl_lm.api._score import score
from jaxrl_lm.api._sweep import sweep
