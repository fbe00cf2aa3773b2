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

from segrely.metrics.statistics import intervals, settling, sizes
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.significance import sign_test_p, wilcoxon_p
from segrely.metrics.statistics.verdicts import FELL, NOTICED, SILENT_FAILURE, UNCLEAR
from segrely.metrics.summaries.halving import Shown, halving_table

ASKED, BETWEEN = (FELL, NOTICED[0], SILENT_FAILURE), "between sites"
SIZES, SITES = (20, 50, 100), (6, 12, 24)
SHAPES = (sizes.USUAL, sizes.BOUNDED, sizes.DIFFERENCE, sizes.RISE)
FEWEST_AT_A_SITE, PAIRED_TESTS = 10, 9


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
    """Print all tables. `sites` are the file that lists the patients, and its column of sites."""
    real = pd.DataFrame({file: pd.read_csv(file, index_col=0).mean(axis=1) for file in files})
    pairs = [real[[file, files[n - 1]]].dropna().to_numpy().T for n, file in enumerate(files)]
    by_site = []
    for file in files if sites else ():
        listed = pd.read_csv(sites[0], sep=None, engine="python", index_col=0)[sites[1]]
        groups = real[file].dropna().groupby(listed)
        by_site.append([own.to_numpy() for _, own in groups if len(own) >= FEWEST_AT_A_SITE])
    print_widths(pairs, by_site, runs)
    dice = real.dropna().to_numpy().T
    print_settled([("Real", partial(of_models, dice), 1, n, "to_settle") for n in SIZES], runs)
    print(f"\nTwo models told apart, % (of so many), from pilots of {SIZES}:")
    for test in (wilcoxon_p, sign_p):
        print(test.__name__, *(_share(told_apart(dice, test, n, runs)) for n in SIZES))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="a CSV file for each model")
    parser.add_argument("--sites", nargs=2, metavar=("FILE", "COLUMN"), help="each patient's site")
    parser.add_argument("--runs", type=int, default=1000, help="for each cell")
    options = parser.parse_args()
    if options.files:
        of_real_scores(options.files, options.sites, options.runs)
    else:
        rows = [("Mixed", mixed, *cohort, "to_settle") for cohort in ((1, 12), (1, 40), (5, 12))]
        rows += [
            (name, fixed(*effects), 1, 12, column)
            for name, effects in (("No effect", (0, 0)), ("The hardest", (0.006, 0.06)))
            for column in ("to_settle", "at_worst")
        ]
        print_settled(rows, options.runs)
        print(f"\nA false fall at either of two looks: {100 * false_falls(12, options.runs):.1f}%")
