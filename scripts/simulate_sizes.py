#!/usr/bin/env python
"""How well the advised sample sizes hold.

Without files, it grows made-up cohorts to the advised size, and asks the reports' rule again.
Each file holds one model's Dice, with a row for each patient, their name first, and a column for
each region. With files, it resamples those patients, and also sets predicted widths against theirs.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from simulate_verdicts import CORRUPTIONS, claims, made_up, moments

from segrely.metrics.pooling.limit_needs import ladder_needs
from segrely.metrics.statistics import breaking, intervals, settling, sizes, subgroups
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.significance import sign_test_p, wilcoxon_p
from segrely.metrics.statistics.verdicts import FELL, NOTICED, SILENT_FAILURE, UNCLEAR
from segrely.metrics.summaries.halving import Shown, halving_table
from segrely.metrics.summaries.subgroups import as_fields, contrast

ASKED, BETWEEN = (FELL, NOTICED[0], SILENT_FAILURE), "between sites"
SIZES, SITES = (20, 50, 100), (6, 12, 24)
SHAPES = (sizes.USUAL, sizes.BOUNDED, sizes.DIFFERENCE, sizes.RISE)
FEWEST_AT_A_SITE, PAIRED_TESTS = 10, 9
# The shares of three factors' levels, and the doses on each of five ladders.
SHARES = (0.5, 0.5), (0.2, 0.45, 0.35), (0.6, 0.25, 0.15)
DOSES, LADDERS = 2.0 ** np.arange(-5, 1), 5


def fixed(fall, rise):
    """A truth: given a random stream and the sites, it gives what draws patients."""
    return lambda random, sites: partial(made_up, random, sites, fall=fall, rise=rise, sd=0.05)


def mixed(random, sites):
    """Any fall from −0.02 to 0.08, any rise from −10% to 30%, and sites that differ a little."""
    fall, rise = random.uniform((-0.02, -0.1), (0.08, 0.3), (CORRUPTIONS, 2)).T
    dice, signal = (random.normal(0, sd, (sites, 1, 1)) for sd in (0.04, 0.1))

    def draw(patients):
        clean, change, after, before = fixed(fall, rise)(random, sites)(patients)
        return clean + dice, change, after * np.exp(signal), before * np.exp(signal)

    return draw


def of_models(dice, random, sites):
    """One model's Dice stands for clean scans, others' for corrupted ones; the signal is 1 − it."""
    own = dice[random.permutation(len(dice))[: CORRUPTIONS + 1]]

    def draw(patients):
        found = own[:, random.integers(own.shape[1], size=(sites, patients))].transpose(1, 0, 2)
        clean, rest = found[:, :1], found[:, 1:]
        return clean, rest - clean, 1 - rest, np.broadcast_to(1 - clean, rest.shape)

    return draw


def judged(dice, change, after, before):
    """By question, the answer under the first corruption, and a function that gives its need."""
    effects = {FELL: moments(change)} | dict.fromkeys(NOTICED, moments(after, before))
    baselines = {FELL: moments(dice[:, 0])} | dict.fromkeys(NOTICED, moments(before[:, 0]))
    figures = rule.SiteMoments(effects, baselines, np.zeros(len(dice), bool))
    found, needs = rule.site_verdicts(figures), settling.site_needs
    if len(dice) == 1:
        return {q: found[q].answer[0, 0] for q in ASKED}, partial(needs, figures, found)
    overall, by_site = rule.federation_verdicts(figures, found)
    silent = by_site[SILENT_FAILURE]
    between = rule.at_any_site(silent.answer[:, 0], silent.reason[:, 0], "")

    def needs():
        need = settling.need_between_sites(figures, by_site, *between)
        return settling.federation_needs(figures, overall) | {BETWEEN: need}

    return {q: overall[q].answer[0] for q in ASKED} | {BETWEEN: between[0]}, needs


def settled(truth, sites, patients, runs, column="patients_to_settle"):
    """By question, whether each unclear answer was clear once its cohort had the advised size."""
    random, found = np.random.default_rng([sites, patients]), {}
    for _ in range(runs):
        pilot = (draw := truth(random, sites))(patients)
        answers, needs_of = judged(*pilot)
        needs = needs_of() if UNCLEAR in answers.values() else {}
        advised = {q: getattr(needs[q], column).flat[0] for q in answers if needs}
        if not (each := {q: int(np.ceil(n / sites)) for q, n in advised.items() if n > 0}):
            continue
        more = draw(max(each.values()) - patients)
        whole = [np.concatenate(parts, axis=-1) for parts in zip(pilot, more, strict=True)]
        for question, size in each.items():
            answer = judged(*(part[..., :size] for part in whole))[0][question]
            found.setdefault(question, []).append(answer != UNCLEAR)
    return found


def _share(outcomes):
    return f"{100 * np.mean(outcomes):.0f} ({len(outcomes)}) |" if outcomes else "– |"


def print_settled(truths, runs):
    """A row for each truth and cohort."""
    print("\n| Settled, % (of so many) | Cohort | Size |", *(f"{q} |" for q in (*ASKED, BETWEEN)))
    print("|---" * 7 + "|")
    for name, truth, sites, patients, column in truths:
        found = settled(truth, sites, patients, runs, f"patients_{column}")
        cells = (_share(found.get(question)) for question in (*ASKED, BETWEEN))
        print(f"| {name} | {sites} × {patients} | {column} |", *cells, flush=True)


def ends_of(shape, values):
    """The estimate, Student's interval and the width shown, from (model, draw, patient)."""
    if shape == sizes.RISE:
        fields = moments(*(1 - values))
        low, high = intervals.rise_ends(fields)
        return 100 * (fields["mean"] / fields["clean_mean"] - 1), low, high, high - low
    is_free = shape == sizes.DIFFERENCE
    fields = moments(values[0] - values[1] * is_free)
    low, high = intervals.usual_ends(fields, np.array(np.nan if is_free else 1))
    shown = intervals.gaffke_ends(values[0]) if shape == sizes.BOUNDED else (low, high)
    return fields["mean"], low, high, shown[1] - shown[0]


def resampled(shape, pair, size, runs, random):
    """`ends_of` so many cohorts of that size."""
    return ends_of(shape, pair[:, random.integers(pair.shape[1], size=(runs, size))])


def from_the_whole(shape, pair, runs):
    """At each of `SIZES`, the width that all patients predict, over the mean resampled one."""
    random, (estimate, low, high, _) = np.random.default_rng(0), ends_of(shape, pair[:, None])
    sd = sizes.spread_behind(shape, estimate, low, high, np.array(pair.shape[1]))
    found = [resampled(shape, pair, size, runs, random)[3].mean() for size in SIZES]
    return sizes.width_at(shape, estimate, sd, np.array(SIZES)) / found


def from_pilots(shape, pair, runs):
    """For pilots of each of `SIZES`: predicted over resampled widths, and whether the range held.

    The widths are those at the size that the pilot's report advises, to halve its interval.
    """
    random, grid = np.random.default_rng(0), np.array([20, 40, 80, 160, 320, 640])
    widths = np.log([resampled(shape, pair, n, runs * 20 // n, random)[3].mean() for n in grid])
    # Beyond the grid, a width falls with the square root.
    grid, widths = np.log([*grid, 640e4]), np.append(widths, widths[-1] - np.log(100))
    for size in SIZES:
        pilots = zip(*resampled(shape, pair, size, runs // 5, random), strict=True)
        table = halving_table(Shown("", "", "", shape, *own[:3], size, own[3]) for own in pilots)
        advised, least, most = table.filter(like="to_halve").to_numpy(float, na_value=np.inf).T
        true = np.exp(np.interp(np.log(advised), grid, widths))
        needed = np.exp(np.interp(-np.log(table["width"] / 2), -widths, grid))
        needed = sizes.ROUND_SIZES[np.searchsorted(sizes.ROUND_SIZES, needed)]
        yield table["width_then"] / true, (least <= needed) & (needed <= most)


def of_sites(by_site, runs):
    """At each of `SITES`, the predicted width for a typical site, over the mean resampled one."""
    random = np.random.default_rng(0)

    def fit(means, errors):
        found = intervals.random_effects(np.array(means), np.array(errors) ** 2)
        return found["mean"], found["low"], found["high"]

    own = [moments(each[None]) for each in by_site]
    means, errors = (np.array([each[name] for each in own]) for name in ("mean", "se"))
    mean, low, high = fit(means, errors)
    sd = sizes.spread_behind(sizes.USUAL, mean, low, high, np.array(len(by_site)))
    # A site's mean already holds its patients' noise, which drawing them adds again. So the means
    # are first moved, until the drawn sites vary as much as the real ones.
    scale = np.sqrt(max(means.var(ddof=1) - (errors**2).mean(), 0) / means.var())
    moved = (each + (scale - 1) * (each.mean() - means.mean()) for each in by_site)
    drawn = [moments(random.choice(each, (runs, each.size))) for each in moved]
    means, errors = (np.concatenate([each[name] for each in drawn]) for name in ("mean", "se"))
    found = []
    for count in SITES:
        chosen = random.integers(means.size, size=(count, runs))
        _, low, high = fit(means[chosen], errors[chosen])
        found.append((high.clip(max=1) - low.clip(min=0)).mean())
    return sizes.width_at(sizes.USUAL, mean, sd, np.array(SITES)) / found


def _errors(ratios):
    """For each size: the median error of the models, and the largest."""
    off = 100 * (np.array(ratios).T - 1)
    return (f"{np.median(own):+.0f} ({max(own, key=abs):+.0f}) |" for own in off)


def print_widths(pairs, by_site, runs):
    """`pairs` are of two models' Dice, and `by_site` holds each model's Dice at each site."""
    print("\n| Width from all patients: error, % |", *(f"{size} |" for size in SIZES))
    print("|---" * 4 + "|")
    for shape in SHAPES:
        print(f"| {shape} |", *_errors([from_the_whole(shape, pair, runs) for pair in pairs]))
    if by_site:
        print(f"| typical site, of {SITES} |", *_errors([of_sites(own, runs) for own in by_site]))
    print("\n| From a pilot | Size | Mean error | 10 to 90% | Within 15% | The range held |")
    print("|---" * 6 + "|")
    for shape in SHAPES:
        found = np.array([list(from_pilots(shape, pair, runs)) for pair in pairs])
        for size, (ratio, held) in zip(SIZES, found.transpose(1, 2, 0, 3), strict=True):
            low, high = np.percentile(100 * ratio - 100, (10, 90))
            shares = (f"{100 * each.mean():.0f} |" for each in (abs(ratio - 1) <= 0.15, held))
            mean = _errors(ratio.mean(axis=1, keepdims=True))
            print(f"| {shape} | {size} |", *mean, f"{low:+.0f} to {high:+.0f} |", *shares)


def told_apart(dice, test, patients, runs):
    """Whether each pair of models that a pilot left open differed clearly at the advised size."""
    random, found, level = np.random.default_rng(0), [], sizes.PAIRED_LEVEL / PAIRED_TESTS
    for _ in range(runs):
        gains = np.subtract(*random.choice(dice, 2, replace=False))
        if (p := test(pilot := random.choice(gains, patients))) > level:
            (size,) = sizes.to_tell_apart(np.array([p]), np.array([patients]), PAIRED_TESTS)
            if np.isfinite(size):
                more = random.choice(gains, int(size) - patients)
                found.append(test(np.append(pilot, more)) <= level)
    return found


def sign_p(gains):
    """The test between models that a pooled report makes."""
    return sign_test_p((gains > 0).sum(), (gains < 0).sum())


def planted(random):
    """What draws Dice and each level's patients. The last level is up to 0.08 better or worse."""
    loss = random.uniform(-0.08, 0.08)

    def draw(size):
        columns = [random.choice(len(own), size, p=own) for own in SHARES]
        levels = [c == at for c, own in zip(columns, SHARES, strict=True) for at in range(len(own))]
        return (random.beta(6, 1, size) - loss * levels[-1]).clip(0, 1), np.array(levels)

    return draw


def real_levels(dice, levels, random):
    """The same for one of the models in `dice`, with the patients' real (level, patient)."""
    own = random.choice(dice)
    return lambda size: (own[at := random.integers(own.size, size=size)], levels[:, at])


def subgroups_settled(truth, patients, runs):
    """Whether one level with an advised size, in each run, had a clear answer at that size."""
    random, found = np.random.default_rng(patients), []

    def judge(dice, levels):
        site = as_fields([[contrast(dice[None], np.arange(dice.size), e, ~e) for e in levels]])
        return subgroups.within_sites(site), subgroups.judged(site, "dice")

    for _ in range(runs):
        pilot = (draw := truth(random))(patients)
        advised = settling.subgroup_needs(*judge(*pilot)).patients_to_settle
        if (known := np.flatnonzero(advised > 0)).size:
            more = draw(int(advised[level := random.choice(known)]) - patients)
            found.append(judge(*map(np.hstack, zip(pilot, more, strict=True)))[1]["answer"][level])
    return [answer != UNCLEAR for answer in found]


def ladders_settled(sites, patients, runs):
    """For a break and a blind range: whether an unclear first ladder was clear at the advised size.

    At its last level, the true fall is anything up to 0.25, and the rise up to 30%.
    """
    random, found = np.random.default_rng([sites, patients]), {FELL: [], SILENT_FAILURE: []}
    first = np.arange(LADDERS * DOSES.size)[None] < DOSES.size

    def figures_of(change, after, before):
        effects = {FELL: moments(change)} | dict.fromkeys(NOTICED, moments(after, before))
        baselines = dict.fromkeys(effects, moments(before[:, 0]))
        return rule.SiteMoments(effects, baselines, np.zeros(sites, bool))

    def answers(figures):
        rungs = breaking.site_rungs(figures, own := rule.site_verdicts(figures))
        if sites > 1:
            overall = rule.federation_verdicts(figures, own)[0]
            rungs = breaking.federation_rungs(figures, overall, rungs)[0]
        blind = breaking.blind_range(rungs.signals[NOTICED[0]][:, first[0]])
        return {FELL: rule.overall(rungs.broken[first].tolist()), SILENT_FAILURE: blind[0]}

    def draw(falls, rises, size):
        shape = sites, falls.size, size
        before = np.broadcast_to(random.lognormal(-2.2, 0.2, (sites, 1, size)), shape)
        change = random.normal(0, 0.02, shape) - falls * random.gamma(2, 0.5, (sites, 1, size))
        return change, before * (1 + rises) * random.lognormal(-0.01125, 0.15, shape), before

    for _ in range(runs):
        tops = random.uniform((0, 0), (0.25, 0.3), (LADDERS, 2)).T
        truth = (tops[..., None] * DOSES).reshape(2, -1, 1)
        figures = figures_of(*(pilot := draw(*truth, patients)))
        verdicts = rule.site_verdicts(excess := breaking.beyond_break(figures, NOTICED[0]))
        if sites > 1:
            verdicts = rule.federation_verdicts(excess, verdicts)[0]
        outlook_of = settling.federation_outlook if sites > 1 else settling.site_outlook
        for question, answer in answers(figures).items():
            asked = verdicts, question, first, np.array([[answer]])
            if (size := ladder_needs(outlook_of(excess, verdicts), *asked)[0].item()) > 0:
                more = draw(*truth, int(np.ceil(size / sites)) - patients)
                whole = (np.concatenate(own, axis=-1) for own in zip(pilot, more, strict=True))
                found[question].append(answers(figures_of(*whole))[question] != UNCLEAR)
    return found.values()


def false_falls(patients, runs):
    """Without any effect: how often a fall is claimed, at first or at the size advised for one."""
    random, count = np.random.default_rng(0), 0
    for _ in range(runs):
        looks = [pilot := (draw := fixed(0, 0)(random, 1))(patients)]
        if len(advised := pd.Series(judged(*pilot)[1]()[FELL].patients_to_settle[0]).dropna()):
            more = draw(int(advised.max()) - patients)
            looks.append([np.concatenate(own, axis=-1) for own in zip(pilot, more, strict=True)])
        count += any(claims(*look)[FELL].any() for look in looks)
    return count / runs


def of_real_scores(files, sites, runs):
    """Print all tables. `sites` are the file that lists the patients, and some of its columns."""
    real = pd.DataFrame({file: pd.read_csv(file, index_col=0).mean(axis=1) for file in files})
    pairs = [real[[file, files[n - 1]]].dropna().to_numpy().T for n, file in enumerate(files)]
    by_site = []
    listed = sites and pd.read_csv(sites[0], sep=None, engine="python", index_col=0)[sites[1:]]
    for file in files if sites else ():
        groups = real[file].dropna().groupby(listed[sites[1]])
        by_site.append([own.to_numpy() for _, own in groups if len(own) >= FEWEST_AT_A_SITE])
    print_widths(pairs, by_site, runs)
    dice = real.dropna().to_numpy().T
    print_settled([("Real", partial(of_models, dice), 1, n, "to_settle") for n in SIZES], runs)
    print(f"\nTwo models told apart, % (of so many), from pilots of {SIZES}:")
    for test in (wilcoxon_p, sign_p):
        print(test.__name__, *(_share(told_apart(dice, test, n, runs)) for n in SIZES))
    if sites:
        levels = pd.get_dummies(listed.reindex(real.dropna().index)).to_numpy().T
        truth = partial(real_levels, dice, levels[levels.mean(axis=1) > 0.05])
        found = (subgroups_settled(truth, patients, runs) for patients in (100, 400))
        print("A subgroup, from 100 and 400:", *map(_share, found))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="a CSV file for each model")
    parser.add_argument(
        "--columns", nargs="+", help="a file of patients, its column of sites, and further factors"
    )
    parser.add_argument("--runs", type=int, default=1000, help="for each cell")
    options = parser.parse_args()
    if options.files:
        of_real_scores(options.files, options.columns, options.runs)
    else:
        rows = [("Mixed", mixed, *cohort, "to_settle") for cohort in ((1, 12), (1, 40), (5, 12))]
        rows += [
            (name, fixed(*effects), 1, 12, column)
            for name, effects in (("No effect", (0, 0)), ("The hardest", (0.006, 0.06)))
            for column in ("to_settle", "at_worst")
        ]
        print_settled(rows, options.runs)
        for cohort in ((1, 12), (1, 40), (5, 12)):
            found = ladders_settled(*cohort, options.runs)
            print(f"A break, and a blind range, from {cohort}:", *map(_share, found))
        found = subgroups_settled(planted, 60, options.runs)
        print("A subgroup, from 60:", _share(found))
        print(f"\nA false fall at either of two looks: {100 * false_falls(12, options.runs):.1f}%")
