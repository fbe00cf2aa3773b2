"""A federation's `subgroups.csv`, from the differences that each site found within itself."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from segrely.metrics.pooling.combining import Stack
from segrely.metrics.pooling.reading import SiteFile
from segrely.metrics.statistics import subgroups as rule
from segrely.metrics.statistics.verdicts import MISSING_MASKS, MISSING_SITES
from segrely.metrics.summaries.subgroups import as_fields, judged_table
from segrely.schemas.results.sections import RARE_REGIONS
from segrely.schemas.results.submission import TABLES
from segrely.schemas.study import Study


def pooled_subgroups(
    stack: Stack, results: Sequence[SiteFile], study: Study, *, is_whole: bool
) -> pd.DataFrame:
    """A row for each level that the study lists, from one model's section `subgroups`.

    Figures are rounded as in a submission, whichever file they came in.
    """
    levels = list(study.sent_levels.values())
    if not levels:
        return pd.DataFrame()
    by_metric = {}
    for metric in rule.SHARES:
        cells = [pd.DataFrame(stack.at((name, metric))) for name in study.sent_levels]
        sent = [
            [TABLES["subgroups"].as_sent(c, metric) for c in own.to_dict("records")]
            for own in cells
        ]
        by_metric[metric] = {name: each.T for name, each in as_fields(sent).items()}
    lacks = MISSING_MASKS if any(each.lacks_masks for each in results) else ""
    table = judged_table(levels, by_metric, lacks or MISSING_SITES * (not is_whole))
    table.loc[table["n"] == 0, ["reason", "ece_reason"]] = rule.NOT_SENT
    rare = np.nan_to_num(by_metric["dice"][RARE_REGIONS]).max(axis=0)
    return table.assign(**{RARE_REGIONS: rare.astype(int)})
