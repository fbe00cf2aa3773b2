"""The sections of the files that leave a site: trees of listed names, with aggregates as leaves.

The JSON Schemas of those files are written from this description, and pooling follows it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

WITHHELD = "withheld"
REASONS = (WITHHELD, "no_probabilities", "no_disagreement_map", "no_brain_mask", "undefined")
# How a section's cells are pooled.
MOMENTS, BINS, RATIO, WEIGHTED, CORRELATION = "moments", "bins", "ratio", "weighted", "correlation"
# `patients` and `se` are left out where each patient has one value.
_MOMENTS = ("mean", "sd", "mean_low", "mean_high", "patients", "se")
# Where predictions are missing, the cells of Dice count them, and effects the pairs that they lack.
_COUNTED = (*_MOMENTS, "missing")
_BARE_MOMENTS = ("mean", "sd", "patients", "se")
_TESTS = ("wins", "losses", "p", "p_holm")
# An effect over all regions leaves out those that too few patients have, and counts them so.
RARE_REGIONS = "rare_regions"
_CELL = ("predictor", "condition", "region")
_POLICY = (*_CELL, "domain", "scope", "unit", "policy", "signal")

# What a corruption really did: the fields of `Strength`.
STRENGTHS = ("change", "bias_swing")

Place = tuple[str, ...]


@dataclass(frozen=True)
class Section:
    levels: tuple[str, ...]
    pooling: str
    # Numbers beside `n`. The first is null where the cell has no value.
    numbers: tuple[str, ...]
    lists: tuple[str, ...] = ()
    # For `WEIGHTED`: each value, and the fields that may weigh it. The first that it has does.
    weights: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Its means are of scores, which have bounds, and not of their differences.
    holds_scores: bool = False

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """The cell's main value comes first."""
        return (*self.weights, *(f for f in (*self.numbers, *self.lists) if f not in self.weights))

    def cells(self, tree: Mapping[str, Any]) -> Iterator[tuple[Place, dict[str, Any]]]:
        branches: list[tuple[Place, Any]] = [((), tree)]
        for _ in self.levels:
            branches = [((*at, key), b) for at, branch in branches for key, b in branch.items()]
        return iter(branches)


def _by_cases(levels: tuple[str, ...], *names: str, lists: bool = False) -> Section:
    weights = dict.fromkeys(names, ("n",))
    return Section(levels, WEIGHTED, () if lists else names, names if lists else (), weights)


def _of_scores(levels: tuple[str, ...], numbers: tuple[str, ...], *lists: str) -> Section:
    return Section(levels, MOMENTS, numbers, lists, holds_scores=True)


_SCORES = (*_CELL, "metric")
_BY_ERRORS = dict.fromkeys(("capture", "err"), ("errors", "n"))
RESULT_SECTIONS = {
    "scores": _of_scores(_SCORES, _COUNTED, "histogram"),
    "scores_reference_present": _of_scores(_SCORES, _MOMENTS),
    "scores_without_tail": _of_scores(_SCORES, _MOMENTS),
    "scores_all_regions": _of_scores(("predictor", "condition", "metric"), _COUNTED),
    "scores_by_population": _of_scores(("population", *_SCORES), _BARE_MOMENTS),
    "scores_by_group": _of_scores(("group", *_SCORES), _BARE_MOMENTS),
    "pooled_ece": Section(_CELL, BINS, ("ece", "lost"), ("voxels", "confidence", "correct")),
    "paired": Section(_SCORES[1:], MOMENTS, (*_COUNTED, *_TESTS)),
    "mirroring": Section(_SCORES, MOMENTS, _COUNTED),
    "baseline": Section(
        ("predictor", "region", "metric"), MOMENTS, (*_BARE_MOMENTS, "missing"), holds_scores=True
    ),
    "change": Section(_SCORES, MOMENTS, (*_COUNTED, "harmed", RARE_REGIONS)),
    "rise": Section(
        _SCORES,
        RATIO,
        (
            *("percent", "percent_low", "percent_high", "patients"),
            *("mean", "se", "clean_n", "clean_mean", "clean_se", "covariance"),
            *("missing", "vanished", RARE_REGIONS),
        ),
    ),
    "robustness": Section(("predictor", "kind"), MOMENTS, (*_COUNTED, RARE_REGIONS)),
    "strength": Section(("condition", "measure"), MOMENTS, _BARE_MOMENTS),
    "deferral": Section(_POLICY, WEIGHTED, ("errors",), ("capture", "err"), _BY_ERRORS),
    "deferral_headline": Section(_POLICY, WEIGHTED, ("capture", "err", "errors"), (), _BY_ERRORS),
    "strata": _by_cases((*_CELL, "stratum", "signal"), "capture", lists=True),
    "error_shares": _by_cases((*_CELL, "stratum"), "share"),
    "chow": _by_cases((*_CELL, "domain", "miss_cost"), "deferred", "capture", "err", lists=True),
    "sensitivity": _by_cases((*_CELL, "factor", "setting", "signal"), "value"),
    "failure_correlations": Section(
        ("predictor", "feature"), CORRELATION, ("rho", "rho_low", "rho_high", "controls")
    ),
    "failure_contrasts": _by_cases(("predictor", "percentile", "feature"), "effect"),
    "warning": Section(
        ("predictor", "condition", "task", "signal"),
        WEIGHTED,
        ("auroc", "pairs"),
        weights={"auroc": ("pairs",)},
    ),
    "warning_risk": _by_cases(("predictor", "condition", "signal"), "aurc", "aurc_random"),
}
# `segrely compare`'s. Models are numbered, and a difference is the first minus the second.
COMPARISON_SECTIONS = {
    "differences": Section(("first", "second", *_SCORES[1:]), MOMENTS, (*_MOMENTS, *_TESTS)),
}


def put(tree: dict[str, Any], place: Place, cell: dict[str, Any]) -> None:
    for key in place[:-1]:
        tree = tree.setdefault(key, {})
    tree[place[-1]] = cell
