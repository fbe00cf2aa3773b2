"""The names of the raters' scores, in `cases.csv`, `raters.csv` and the submission."""

import itertools

from segrely.core.cases.case_files import RATERS

RATERS_FILE = "raters.csv"
COUNT, COPIES = "rater_count", "rater_copies"
# Those of a case with one mask.
ALONE = {COUNT: 1, COPIES: 0}
# FDA's measure: the raters' mean Dice with each other, less the model's with them.
DELTA = "rater_delta"
BETWEEN, WITH_ALL = "dice_between_raters", "dice_with_raters"
WITH_FURTHER = "dice_with_further_raters"
# The model's Dice with each rater, and that of each two, by their numbers.
WITH_RATER = {number: f"dice_with_rater{number}" for number in RATERS.values()}
OF_PAIR = {(a, b): f"dice_rater{a}_rater{b}" for a, b in itertools.combinations(WITH_RATER, 2)}
WITH_FIRST = WITH_RATER[1]
# Those that may leave. A further rater's number means nothing at another site.
SENT_RATER_METRICS = (DELTA, BETWEEN, WITH_ALL, WITH_FIRST, WITH_FURTHER)
RATER_METRICS = (*dict.fromkeys([*SENT_RATER_METRICS, *WITH_RATER.values()]), *OF_PAIR.values())
# A table has those that some case fills.
RATER_COLUMNS = (COUNT, COPIES, *RATER_METRICS)
