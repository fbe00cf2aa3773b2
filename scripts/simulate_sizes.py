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
from simulate_verdicts import CORRUPTIONS, made_up, moments

from segrely.metrics.statistics import intervals, settling, sizes
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.verdicts import FELL, NOTICED, SILENT_FAILURE, UNCLEAR

ASKED, BETWEEN = (FELL, NOTICED[0], SILENT_FAILURE), "between sites"
SIZES, PILOTS, SITES = (20, 50, 100), (20, 50), (6, 12, 24)
FEWEST_AT_A_SITE = 10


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


def print_settled(truths, runs):
    """A row for each truth and cohort."""
    print("\n| Settled, % (of so many) | Cohort | Size |", *(f"{q} |" for q in (*ASKED, BETWEEN)))
    print("|---" * 7 + "|")
    for name, truth, sites, patients, column in truths:
        found = settled(truth, sites, patients, runs, f"patients_{column}")
        own = (found.get(question) for question in (*ASKED, BETWEEN))
        cells = (f"{100 * np.mean(each):.0f} ({len(each)}) |" if each else "– |" for each in own)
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
    """For each of `PILOTS`: predicted over resampled widths, and whether the range held."""
    random, grid = np.random.default_rng(0), np.array([20, 40, 80, 160, 320, 640])
    widths = np.log([resampled(shape, pair, n, runs * 20 // n, random)[3].mean() for n in grid])
    # Beyond the grid, a width falls with the square root.
    grid, widths = np.log([*grid, 640e4]), np.append(widths, widths[-1] - np.log(100))
    for size in PILOTS:
        estimate, low, high, width = resampled(shape, pair, size, runs // 5, random)
        now = np.full(estimate.shape, float(size))
        sd = sizes.spread_behind(shape, estimate, low, high, now)
        advised, least, most = sizes.to_halve(shape, estimate, sd, now, of_sites=False)
        true = np.exp(np.interp(np.log(advised), grid, widths))
        needed = np.exp(np.interp(-np.log(width / 2), -widths, grid))
        needed = sizes.ROUND_SIZES[np.searchsorted(sizes.ROUND_SIZES, needed)]
        yield sizes.width_at(shape, estimate, sd, advised) / true, needed < least, needed > most


def of_sites(by_site, runs):
    """At each of `SITES`, the predicted width for a typical site, over the mean resampled one."""
    random = np.random.default_rng(0)

    def fit(means, errors):
        found = intervals.random_effects(np.array(means), np.array(errors) ** 2)
        return found["mean"], found["low"], found["high"]

    own = [moments(each[None]) for each in by_site]
    mean, low, high = fit(*([each[name] for each in own] for name in ("mean", "se")))
    sd = sizes.spread_behind(sizes.USUAL, mean, low, high, np.array(len(by_site)))
    drawn = [moments(random.choice(each, (runs, each.size))) for each in by_site]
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


def print_widths(dice, sites, runs):
    """`dice` has a column for each model, which is paired with the one before it."""
    names = list(dice)
    pairs = [dice[[name, names[n - 1]]].dropna().to_numpy().T for n, name in enumerate(names)]
    print("\n| Error of the predicted width, % |", *(f"{size} |" for size in SIZES), end="")
    print(*(f" From {size}: 10 / 50 / 90%; need under / over the range |" for size in PILOTS))
    print("|---" * 6 + "|")
    for shape in (sizes.USUAL, sizes.BOUNDED, sizes.DIFFERENCE, sizes.RISE):
        print(f"| {shape} |", *_errors([from_the_whole(shape, p, runs) for p in pairs]), end="")
        pilots = np.concatenate([list(from_pilots(shape, p, runs)) for p in pairs], axis=-1)
        for ratio, under, over in pilots:
            spread = " / ".join(f"{q - 100:+.0f}" for q in np.percentile(100 * ratio, (10, 50, 90)))
            print(f" {spread}; {100 * under.mean():.0f} / {100 * over.mean():.0f} |", end="")
        print(flush=True)
    if sites is not None:
        groups = (dice[name].dropna().groupby(sites) for name in names)
        large = ([v.to_numpy() for _, v in own if len(v) >= FEWEST_AT_A_SITE] for own in groups)
        print(f"| typical site, {SITES} sites |", *_errors([of_sites(e, runs) for e in large]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="a CSV file for each model")
    parser.add_argument("--sites", nargs=2, metavar=("FILE", "COLUMN"), help="each patient's site")
    parser.add_argument("--runs", type=int, default=1000, help="for each cell")
    options = parser.parse_args()
    if options.files:
        real = pd.DataFrame({f: pd.read_csv(f, index_col=0).mean(axis=1) for f in options.files})
        listed = options.sites and pd.read_csv(
            options.sites[0], sep=None, engine="python", index_col=0
        )
        print_widths(real, listed[options.sites[1]] if options.sites else None, options.runs)
        truth = partial(of_models, real.dropna().to_numpy().T)
        rows = [("Real scores", truth, 1, patients, "to_settle") for patients in PILOTS]
    else:
        rows = [("Mixed", mixed, *cohort, "to_settle") for cohort in ((1, 12), (1, 40), (5, 12))]
        rows += [
            (name, fixed(*effects), 1, 12, column)
            for name, effects in (("No effect", (0, 0)), ("The hardest", (0.006, 0.06)))
            for column in ("to_settle", "at_worst")
        ]
    print_settled(rows, options.runs)
