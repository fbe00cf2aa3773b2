#!/usr/bin/env python
"""How often the rule names a subgroup, wrongly and rightly, and how many levels a site may send.

Without files, the scores are made up. With them, real patients get shuffled columns. A file of
scores has a row for each patient, their name first, and a column for each region.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from segrely.metrics.disclosure.case_scores import CaseScores
from segrely.metrics.disclosure.sent_subgroups import sent_contrasts
from segrely.metrics.statistics import subgroups as rule
from segrely.metrics.statistics.verdicts import SLIGHTLY, YES
from segrely.metrics.summaries.factors import FURTHER, Factors
from segrely.metrics.summaries.subgroups import as_fields, contrast, subgroup_table
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.metrics import METRICS
from segrely.schemas.study import MIN_CASES, Study
from segrely.schemas.tables import read_table

# The share of each level.
FACTORS = {"sex": (0.5, 0.5), "age": (0.2, 0.45, 0.35), "scanner": (0.6, 0.25, 0.15)}
LISTED = {"age": (40, 65), "scanner": ("a", "b", "c"), "sex": ("f", "m")}


def normal(random, spread):
    """An SD of 0.05, times each patient's `spread`."""
    return random.normal(0.8, 0.05 * spread)


def skewed(random, spread):
    """Mostly near 0.9, with a long tail. An SD of 0.12."""
    size = 8 / spread**2 - 1
    return random.beta(size * 6 / 7, size / 7)


def collapsing(random, spread):
    """One mask in twenty fails whole. An SD of 0.19."""
    odds = spread**2 / 19
    usual = random.normal(0.05 + 0.8075 * (1 + odds), 0.015)
    return np.where(random.random(spread.size) < odds / (1 + odds), 0.05, usual)


DRAWS = normal, skewed, collapsing


def answers(sites):
    """By score, what the rule finds for each level, as `pool` or a single site applies it.

    A site is its scores, as (region, case) by metric, and each level's cases and its others.
    """
    least, found = MIN_CASES if sites[1:] else 0, {}
    for metric in rule.SHARES:
        cells = [
            [
                contrast(scores[metric], np.arange(own.size), own, others)
                if min(own.sum(), others.sum()) >= least
                else {}
                for own, others in levels
            ]
            for scores, levels in sites
        ]
        found[metric] = rule.judged(as_fields(cells), metric)
    return found


def named(found):
    """Whether each level is established, in Dice or in calibration."""
    return np.isin([each["answer"] for each in found.values()], (YES, SLIGHTLY)).any(axis=0)


def made_up(random, draw, patients, *, spread=1.0, loss=0.0, harder=0.0, factors=FACTORS):
    """A site. The last level has `spread` times the others' SD, and Dice lower by `loss`.

    Calibration is drawn apart from Dice, which is the worst case for the sum of their errors.
    """
    columns = [(random.choice(len(each), patients, p=each), len(each)) for each in factors.values()]
    levels = [(own == at, own != at) for own, count in columns for at in range(count)]
    is_last = levels[-1][0]
    dice, other = (draw(random, spread**is_last) for _ in range(2))
    dice *= 1 - (harder + loss * is_last) / dice.mean()
    return {"dice": dice[None], "ece": (1 - other)[None] / 3}, levels


def alike(count, patients, random, draw, **options):
    """So many sites, which differ only by chance."""
    return [made_up(random, draw, patients, **options) for _ in range(count)]


def confounded(random, draw, **options):
    """Six sites of 60. The harder a site, the more of its patients are of the last level."""
    return [
        made_up(random, draw, 60, harder=share / 3, factors={"sex": (1 - share, share)}, **options)
        for share in np.linspace(0.25, 0.75, 6)
    ]


def as_one(federation, *arguments):
    """All the sites' patients in one cohort, which is what `pool` must not do."""
    scores, levels = zip(*federation(*arguments), strict=True)
    joined = {name: np.hstack([each[name] for each in scores]) for name in rule.SHARES}
    return [(joined, list(np.concatenate(levels, axis=-1)))]


def rates(federation, draw, runs):
    """The share of runs that name any level, and of those that name the last for its Dice."""
    random = np.random.default_rng(0)
    found = [answers(federation(random, draw)) for _ in range(runs)]
    is_last = [each["dice"]["answer"][-1] == YES for each in found]
    return np.mean([named(each).any() for each in found]), np.mean(is_last)


ONE_FACTOR = {"factors": {"scanner": (0.85, 0.15)}}
WITHOUT_EFFECT = {
    **{f"one site of {n}": partial(alike, 1, n) for n in (20, 60, 200)},
    "one site of 60, one factor": partial(alike, 1, 60, **ONE_FACTOR),
    "the same, the small level half as spread": partial(alike, 1, 60, spread=0.5, **ONE_FACTOR),
    "the same, 1.5 times as spread": partial(alike, 1, 60, spread=1.5, **ONE_FACTOR),
    "one site of 60, a level 1.5 times as spread": partial(alike, 1, 60, spread=1.5),
    "one site of 200, a level 1.5 times as spread": partial(alike, 1, 200, spread=1.5),
    "5 sites of 80": partial(alike, 5, 80),
    "the same, a level 1.5 times as spread": partial(alike, 5, 80, spread=1.5),
    "6 sites of 60, the harder with more women": confounded,
    "the same, taken as one cohort": partial(as_one, confounded),
}
WITH_EFFECT = {
    f"{count} x {patients}, a loss of {loss}": partial(alike, count, patients, loss=loss)
    for loss in (0.05, 0.1)
    for count, patients in ((1, 60), (1, 200), (5, 80))
}


def print_rates(title, federations, which, runs):
    """A line for each federation, and a column for each kind of scores."""
    print(f"\n{title}: {', '.join(draw.__name__ for draw in DRAWS)}")
    for name, federation in federations.items():
        found = (rates(federation, draw, runs)[which] for draw in DRAWS)
        print(f"  {name:48}", *(f"{each:6.1%}" for each in found), flush=True)


def table_of(dice, ece, columns):
    """The rows of `cases.csv` for scores and columns, which are frames with a row for each case."""
    rows = pd.concat({"dice": dice.stack(), "ece": ece.stack()}, axis=1)
    rows = rows.rename_axis(["case", "region"]).reset_index()
    rows = rows.join(columns.add_prefix(FURTHER), on="case")
    same = {"condition": CLEAN.name, "predictor": "single", "population": "", "group": ""}
    rows = rows.assign(patient=rows["case"], status="ok", reference_volume_mm3=1.0, **same)
    return rows.assign(**{name: np.nan for name in METRICS if name not in rows})


def sent_shares(patients, blank, runs):
    """The share of levels that leave a site, of all and of those with enough patients."""
    random, study = np.random.default_rng(0), Study((CLEAN,), factors=LISTED)
    names = {"sex": ("f", "m"), "age": ("30", "50", "70"), "scanner": ("a", "b", "c")}
    sent = large = 0
    for _ in range(runs):
        columns = pd.DataFrame(
            {name: random.choice(own, patients, p=FACTORS[name]) for name, own in names.items()}
        ).mask(random.random((patients, len(names))) < blank, "")
        dice = pd.DataFrame(skewed(random, np.ones((patients, 3))), columns=study.regions)
        scores = CaseScores(table_of(dice, (1 - dice) / 3, columns), study)
        sent += len(sent_contrasts(scores, study)) / len(rule.SHARES)
        sizes = [scores.factors.rows(*each).sum() for each in study.sent_levels.values()]
        large += sum(MIN_CASES <= size <= patients - MIN_CASES for size in sizes)
    return sent / runs / len(study.sent_levels), sent / large


def real_patients(dice_file, other_file, columns_file, case_column):
    """Dice, a stand-in for ECE, and the columns, of the patients who have all three."""
    dice, other = (pd.read_csv(path, index_col=0) for path in (dice_file, other_file))
    columns = pd.DataFrame(read_table(columns_file, [case_column])).set_index(case_column)
    cases = dice.dropna(how="all").index.intersection(columns.index)
    return dice.loc[cases], 1 - other.loc[cases], columns.loc[cases]


def shuffled_rate(dice, ece, columns, site_of, runs):
    """The share of runs that name a level, with the columns shuffled within each site."""
    factors = Factors(table_of(dice, ece, columns).drop_duplicates("case"), Study((CLEAN,)))
    levels = [(name, level) for name, own in factors.levels.items() for level in own.names]
    sides = np.array([(factors.rows(*each), ~factors.rows(each[0], "")) for each in levels])
    sides[:, 1] &= ~sides[:, 0]
    values = {"dice": dice.to_numpy().T, "ece": ece.to_numpy().T}
    places = [np.flatnonzero(site_of == site) for site in np.unique(site_of)]
    scores = [{name: own[:, at] for name, own in values.items()} for at in places]
    random, count = np.random.default_rng(0), 0
    for _ in range(runs):
        drawn = [sides[..., random.permutation(at)] for at in places]
        count += named(answers(list(zip(scores, drawn, strict=True)))).any()
    return count / runs


def print_real(dice, ece, columns, site, runs):
    """The levels that the real columns name, and how often shuffled ones name any."""
    table = subgroup_table(table_of(dice, ece, columns), Study((CLEAN,)))
    shown = ["factor", "level", "n", "dice", "difference", "low", "high", "p_holm"]
    print(f"{len(dice)} patients and {table['p'].count()} tested levels. Established in Dice:")
    print(table.loc[table["answer"] == YES, shown].to_string(index=False, float_format="%.3g"))
    rest, one = columns.drop(columns=site), np.zeros(len(dice))
    for name, own, site_of in (
        ("all columns, in one cohort", columns, one),
        (f"{site} alone, in one cohort", columns[[site]], one),
        (f"the others within each {site}, pooled", rest, columns[site].to_numpy()),
    ):
        print(f"Shuffled, {name}: {shuffled_rate(dice, ece, own, site_of, runs):.1%}", flush=True)


def main():
    """Print the rates."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument(
        "--real",
        nargs=3,
        type=Path,
        metavar=("DICE", "SCORE", "COLUMNS"),
        help="1 − SCORE, such as NSD, stands in for ECE",
    )
    parser.add_argument("--case", default="image_id", help="the column that names the patient")
    parser.add_argument("--site", default="institute", help="the column that names the site")
    given = parser.parse_args()
    if given.real:
        print_real(*real_patients(*given.real, given.case), given.site, given.runs)
        return
    print_rates("Runs that name any level, though none differs", WITHOUT_EFFECT, 0, given.runs)
    print_rates("Runs that name a level of 15% for its loss", WITH_EFFECT, 1, given.runs // 4)
    print("\nLevels that leave, of all and of those with enough patients: whole, and 3% blank")
    for patients in (40, 60, 100, 200):
        found = (sent_shares(patients, blank, given.runs // 20) for blank in (0, 0.03))
        print(f"  {patients:3} patients", *(f"{a:5.0%} {b:5.0%}" for a, b in found), flush=True)


if __name__ == "__main__":
    main()
