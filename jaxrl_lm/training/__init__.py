"""Methods as data, and the one loop that runs them. Internal: the public entry is `jaxrl_lm.train`."""

from jaxrl_lm.training._adapters import as_recorded
from jaxrl_lm.training._advice import Kind, remedies
from jaxrl_lm.training._binding import POLICY, array_names, by_role
from jaxrl_lm.training._checkpoints import Checkpoints, complete_steps
from jaxrl_lm.training._dataset import Dataset
from jaxrl_lm.training._environments import configured_game
from jaxrl_lm.training._fitting import choose_fit, is_mesh_free, mesh_as_given, reward_models
from jaxrl_lm.training._folder import RunFolder, read_records
from jaxrl_lm.training._identity import edits
from jaxrl_lm.training._learner import STREAM_WEIGHT
from jaxrl_lm.training._loop import run
from jaxrl_lm.training._method import Streams
from jaxrl_lm.training._method_setup import build_method, build_streams
from jaxrl_lm.training._migrations import with_stored_defaults
from jaxrl_lm.training._plan import Plan, complete_plan, make_plan, settle_streams
from jaxrl_lm.training._policy import SHOWN_TOKENS, choose_lengths, describe_policy
from jaxrl_lm.training._programs import bind_program
from jaxrl_lm.training._rewards import build_graders, settle_reward, use_default_reward, use_of_model
from jaxrl_lm.training._start import stored_run
from jaxrl_lm.training._step import Trainer
from jaxrl_lm.training._tasks import with_task
