"""Self-contained HTML pages. Internal: the public entries are `jaxrl_lm.report` and `jaxrl_lm.score`."""

from jaxrl_lm.reports._comparison import write_comparison
from jaxrl_lm.reports._groups import is_incidental
from jaxrl_lm.reports._notebook import show
from jaxrl_lm.reports._pages import run_page, score_page
