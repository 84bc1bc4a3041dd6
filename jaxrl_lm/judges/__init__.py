"""What scores a text: a function of the user's, or a classifier. `jaxrl_lm` exports what is public."""

from jaxrl_lm.judges._classifier import TEMPLATE_COLUMNS, Classifier, default_output
from jaxrl_lm.judges._comparer import PairwiseJudge
from jaxrl_lm.judges._follow_ups import FollowUpReward
from jaxrl_lm.judges._function import REWARD_KEYWORDS, RewardFunction
from jaxrl_lm.judges._pairwise import PAIRWISE_KEYWORDS
from jaxrl_lm.judges._panel import FIRST_WINS, Grade, Grader, Response, RewardTerm
from jaxrl_lm.judges._reading import with_scoring
from jaxrl_lm.judges._services import Dispatch, RewardContext, TrainerProgress
from jaxrl_lm.judges._steps import LOWEST_PROBABILITY, ProcessRewardModel
from jaxrl_lm.judges._texts import assistant_texts, prompt_text, until_last_reply
from jaxrl_lm.models import encode_comparison
