"""Compiles a run for a TPU that is not there, from shapes alone."""

from jaxrl_lm.planning._result import plan_on
from jaxrl_lm.planning._stand_ins import resolve_without_data
from jaxrl_lm.planning._text import as_text
