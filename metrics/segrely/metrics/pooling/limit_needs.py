"""The columns of `limits.csv` that say what would settle an unclear break or blind range."""

from dataclasses import replace

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array, Mask
from segrely.metrics.pooling.limits import SIGNALS, Limits
from segrely.metrics.statistics import breaking, settling
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.verdicts import FELL, NONE_SEEN, NOTICED, SILENT_FAILURE
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.sections import ALL_SITES
from segrely.schemas.study import Study


def with_needs(
    limits: Limits, study: Study, figures: rule.SiteMoments, *, is_whole: bool = True
) -> Limits:
    """The limits with `patients_to_settle` and `settled_by`, after `breaks_` and after `blind_`."""
    if limits.table.empty:
        return limits
    corruptions = [each for each in study.conditions if each != CLEAN]
    ladders = np.array([[each in own.rungs for each in corruptions] for own in limits.ladders])
    table, parts = limits.table, []
    for (is_pooled, signal), rows in table.groupby([table["site"] == ALL_SITES, "signal"]):
        question = next(name for name in NOTICED if SIGNALS[name] == signal)
        excess = breaking.beyond_break(figures, question)
        verdicts = rule.site_verdicts(excess)
        if is_pooled:
            verdicts = rule.federation_verdicts(excess, verdicts, is_whole=is_whole)[0]
        outlook_of = settling.federation_outlook if is_pooled else settling.site_outlook
        outlook, found = outlook_of(excess, verdicts), {}
        for name, asked in (("breaks", FELL), ("blind", SILENT_FAILURE)):
            answers = rows[name].to_numpy(str).reshape(-1, len(ladders))
            need = ladder_needs(outlook, verdicts, asked, ladders, answers)
            found[f"{name}_patients_to_settle"] = pd.array(need.patients_to_settle.ravel(), "Int64")
            found[f"{name}_settled_by"] = pd.array(need.settled_by.ravel())
        parts.append(pd.DataFrame(found, rows.index))
    return replace(limits, table=table.join(pd.concat(parts)))


def ladder_needs(
    outlook: settling.Outlook, verdicts: rule.Verdicts, question: str, ladders: Mask, answers: Array
) -> settling.Need:
    """For (site, ladder) `answers`, from the verdicts on a fall beyond the break.

    `ladders` marks each one's rungs among the corruptions.
    """
    own = verdicts[question]
    reasons = own.reason if question == FELL else settling.reason_of_silence(verdicts)
    # A yes is open too, where the ladder's answer still waits for the silent failure it implies.
    is_open = np.atleast_2d(own.answer != NONE_SEEN)[:, None] & ladders
    reasons = np.sort(np.where(is_open, np.atleast_2d(reasons)[:, None], ""))[..., -1]
    # Where all cases together leave nothing open, some site does.
    reasons = np.where(is_open.any(axis=-1), reasons, rule.AT_SOME_SITES)
    return settling.need_of_any(outlook, question, is_open, answers, reasons)
