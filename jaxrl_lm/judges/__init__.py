"""What scores a text: a function of the user's, or a classifier. `jaxrl_lm` exports what is public."""

from jaxrl_lm.judges._classifier import TEMPLATE_COLUMNS, Classifier, default_output
from jaxrl_lm.judges._comparer import Comparer
from jaxrl_lm.judges._follow_ups import FollowUps
from jaxrl_lm.judges._function import STANDARD, RewardFunction
from jaxrl_lm.judges._pairwise import PAIRWISE
from jaxrl_lm.judges._panel import FIRST_WINS, Panel, Response, Term, Verdict
from jaxrl_lm.judges._reading import scoring_as
from jaxrl_lm.judges._services import Dispatch, Progress, Services
from jaxrl_lm.judges._steps import LOWEST, StepScorer
from jaxrl_lm.judges._texts import own_texts, prompt_text, until_last_reply
