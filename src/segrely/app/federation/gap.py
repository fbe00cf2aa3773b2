"""The `gap` command: how Dice changes from one cohort or group to another."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from segrely.app.federation.checks import require_one_task
from segrely.app.federation.local_results import LocalResults, read_local
from segrely.app.federation.manifests import file_in
from segrely.core.errors import InputError, listed
from segrely.metrics.pooling.combining import Stack
from segrely.metrics.pooling.reading import SiteFile, site_file_of
from segrely.metrics.summaries import gap
from segrely.metrics.summaries.describe import SMALL_COHORT
from segrely.metrics.summaries.factors import Factors
from segrely.report.common.wording import interval, number
from segrely.schemas.conditions import PER_CASE_KINDS, RANDOM_KINDS, parse_condition
from segrely.schemas.documents import MAX_RESULTS_BYTES, parse_yaml
from segrely.schemas.factors import GROUP, POPULATION, sent_name
from segrely.schemas.predictions import records
from segrely.schemas.predictions.records import UNKNOWN, WEIGHT_HASHES, WEIGHTS_CHECK, Settings
from segrely.schemas.results.sections import RESULT_SECTIONS


def gap_between(
    paths: tuple[Path, Path],
    groups: tuple[str | None, str | None],
    condition: str,
    allow_unmatched: bool,
) -> dict[str, Any]:
    """The gap: by resampling patients if both are results folders, and else from aggregates."""
    condition = parse_condition(condition, "--condition").name
    is_one_run = paths[0].resolve() == paths[1].resolve()
    if is_one_run and (None in groups or groups[0] == groups[1]):
        fix = "Give two results, or two groups with --source-group and --target-group."
        raise InputError(paths[0], "it is both the source and the target.", fix)
    sent = [site_file_of(parse_yaml(f, MAX_RESULTS_BYTES), str(f)) for f in map(file_in, paths)]
    for each in sent:
        if each.is_comparison or condition not in each.head.study["conditions"]:
            cause = f"it has no scores for {condition}."
            raise InputError(each.source, cause, "Check --condition.")
    require_one_task(*sent)
    metric = gap.METRIC
    inferences: list[Settings]
    if all(path.is_dir() and any(path.glob("**/cases.csv")) for path in paths):
        local = [read_local(path) for path in paths]
        sides = [
            _of_group(each, condition, group) for each, group in zip(local, groups, strict=True)
        ]
        # In two runs, patients of one name may be strangers.
        is_paired = is_one_run and bool(set(sides[0]["patient"]) & set(sides[1]["patient"]))
        regions = gap.gap_of_cases(sides[0], sides[1], sent[0].study.regions, is_paired=is_paired)
        inferences, method = [each.inference for each in local], "bootstrap"
    else:
        # Version 1 of a submission has plain Dice alone.
        if not all(any(at[-1] == gap.METRIC for at in s.sections["scores"].places) for s in sent):
            metric = "dice"
        summaries = zip(sent, groups, strict=True)
        moments = [_moments(*side, condition, metric) for side in summaries]
        regions, method = gap.gap_of_moments(*moments), "welch"
        inferences = [each.inference for each in sent]
    unmatched, refused = ([], []) if is_one_run else _unmatched(sent, inferences, condition)
    if refused and not allow_unmatched:
        raise InputError(
            sent[1].source,
            f"it differs from {sent[0].source} in {', '.join(refused)}, so the gap would not be "
            "that of the cohorts.",
            "Run the same weights with the same options and study on both, or give "
            "--allow-unmatched. For two models on one cohort, use `segrely compare`.",
        )
    return {
        "condition": condition,
        "matched": not unmatched,
        "unmatched": unmatched,
        "cautions": list(dict.fromkeys(_cautions(sent, [None] * 2 if is_one_run else inferences))),
        "metric": metric,
        "interval": method,
        "regions": regions,
    }


def gap_text(found: dict[str, Any]) -> str:
    """What `gap_between` found, as a table for the terminal."""
    title = f"Dice, {found['condition']}"
    lines = [f"{title}{'source':>18}{'target':>18}   target − source (95% interval)"]
    for region, row in found["regions"].items():
        sides = (
            "none or withheld" if math.isnan(row[s]) else f"{row[s]:.3f} (n={row[f'{s}_n']})"
            for s in ("source", "target")
        )
        effect = number(row["gap"], 3, signed=True)
        if span := interval(row, "gap", 3, signed=True):
            effect += f" ({span}){'†' * row['rough']}"
        lines.append(region.ljust(len(title)) + "".join(f"{s:>18}" for s in sides) + f"   {effect}")
    if any(row["rough"] for row in found["regions"].values()):
        lines.append(f"† With under {SMALL_COHORT} patients on a side, the interval is too narrow.")
    if found["metric"] != gap.METRIC:
        lines.append("A region that both masks rightly lack is scored as its convention says.")
    if UNKNOWN in found["unmatched"]:
        lines.append("Unmatched: the predictions do not say how they were made.")
    if differing := [name for name in found["unmatched"] if name != UNKNOWN]:
        lines.append(f"Unmatched: the two sides differ in {', '.join(differing)}.")
    return "\n".join([*lines, *found["cautions"]])


def _unmatched(
    sent: Sequence[SiteFile], inferences: Sequence[Settings], condition: str
) -> tuple[list[str], list[str]]:
    """In what the two runs differ, and the part of that which makes their gap meaningless."""
    ours, theirs = (
        own and {**own, "passes": {sent[0].predictor: own["passes"].get(each.predictor)}}
        for each, own in zip(sent, inferences, strict=True)
    )
    found = records.differences(ours, theirs, sent[0].predictor)
    found += ["predictor"] * (sent[0].predictor != sent[1].predictor)
    checks = {records.weights_check(i, s.predictor) for i, s in zip(inferences, sent, strict=True)}
    # Masks alone count as `single`, whatever made them.
    excused = {UNKNOWN, "predictor"} if UNKNOWN in found else set()
    if "members" in found and len(checks) == 1 and None not in checks:
        # A cross-validation against the ensemble of its folds, which is how a gap is usually taken.
        found = [name for name in found if name not in (WEIGHT_HASHES, WEIGHTS_CHECK)]
        excused |= {"members", "passes", "predictor", "mirroring", "average"}
    kind, studies = parse_condition(condition).kind, [each.head.study for each in sent]
    keys = ["convention"] + ["seed"] * (kind in RANDOM_KINDS)
    keys += ["corruptions_version"] * (kind in PER_CASE_KINDS)
    found += [key for key in keys if studies[0][key] != studies[1][key]]
    return found, [name for name in found if name not in excused]


def _cautions(sent: Sequence[SiteFile], inferences: Sequence[Settings]) -> Iterator[str]:
    for each, inference in zip(sent, inferences, strict=True):
        if inference and not records.names_weights(inference):
            yield f"{each.source} does not name its weights, so they may not be the other side's."
        if each.lacks_masks:
            yield f"{each.source} lacks masks, which count as Dice 0."
        if each.has_training_cases:
            yield f"{each.source} has cases that the model was trained on, whose Dice is too good."


def _of_group(results: LocalResults, condition: str, group: str | None) -> pd.DataFrame:
    """`group` is a level as FACTOR:LEVEL, or bare if it is a group or a population."""
    cases = results.cases[results.cases["condition"] == condition]
    if group is None:
        return cases
    factors = Factors(cases, results.sent.study)
    levels = [(name, level) for name, own in factors.levels.items() for level in own.names]
    known = {level: (name, level) for name, level in levels if name == POPULATION}
    known |= {sent_name(*each): each for each in levels if factors.rows(*each).any()}
    if not (level := known.get(group.lower().removeprefix(f"{GROUP}:"))):
        fix = f"Give one of {listed(sorted(known), 50)}."
        raise InputError(results.folder, f"it has no group {group!r}.", fix)
    return cases[factors.rows(*level)]


def _moments(sent: SiteFile, group: str | None, condition: str, metric: str) -> gap.Moments:
    task = sent.study.task

    def cell(section: str, *place: str) -> dict[str, float]:
        found = Stack(RESULT_SECTIONS[section], [sent.sections[section]], task).at((*place, metric))
        return {name: float(found[name][0]) for name in ("n", "patients", "mean", "se")}

    by_group = [(f"scores_by_{g}", (group or "").lower()) for g in (GROUP, POPULATION)]
    for prefix in [("scores",)] if group is None else by_group:
        moments = {r: cell(*prefix, sent.predictor, condition, r) for r in sent.study.regions}
        if any(each["n"] > 0 for each in moments.values()):
            break
    else:
        cause = f"it withholds or lacks the Dice of {group or 'its cases'}."
        raise InputError(sent.source, cause, "Run this at the site, on the results folder.")
    # The regions of a case go together, which only the cell of all regions tells.
    total = cell("scores_all_regions", sent.predictor, condition)
    size = {k: max(m[k] for m in moments.values() if m["n"] > 0) for k in ("n", "patients")}
    se = total["se"] if group is None else fmean(each["se"] for each in moments.values())
    moments[gap.REGION_MEAN] = size | {"mean": fmean(m["mean"] for m in moments.values()), "se": se}
    return {r: m | {"n": 0 if math.isnan(m["n"]) else m["n"]} for r, m in moments.items()}
