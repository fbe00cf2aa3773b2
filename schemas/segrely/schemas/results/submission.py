"""`submission.yaml`: the part of the results that answers a study's main questions.

MedPerf shows it to a site for consent, with its keys sorted and a line for each item of a list. So
the cells stand in tables of comma-separated rows, and each part opens with the key `about`.
"""

import csv
import io
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from segrely.core.image.volume import Array
from segrely.schemas.results import calibration, sections
from segrely.schemas.results.calibration import (
    DICE,
    INNER,
    OUTER,
    TEMPERATURE,
    VOLUME,
)
from segrely.schemas.results.metrics import JUDGED_SIGNALS
from segrely.schemas.results.raters import SENT_RATER_METRICS
from segrely.schemas.results.sections import (
    RARE_REGIONS,
    RESULT_SECTIONS,
    WITHHELD,
    Place,
    Section,
)

SUBMISSION_FILE = "submission.yaml"
SUBMISSION_VERSION = 3
# For each of its versions, that of the results which it is taken from.
RESULTS_VERSIONS = {1: 2, 2: 3, SUBMISSION_VERSION: 3}
# What it shares with `results.yaml`.
HEAD_KEYS = (
    *("segrely_version", "study", "preparation_hash", "analysis_hash", "synthetic"),
    *("inference", "cohort", "cohort_check"),
)
_WHERE = "It and report.html are in ~/.medperf/executions/SERVER/ID/local_outputs."
# Each fits one line of MedPerf's prompt.
ABOUT = (
    "This file is all that this site sends about one model.",
    "It holds counts, means and spreads over patients, and coarse histograms.",
    "It holds no name, date, image, path or row for a patient.",
    "A figure of fewer patients than min_cases under study is withheld.",
    "No noise is added. An extreme score shows in a spread, but not whose it is.",
    "Two such files for nearly the same patients can reveal those that differ.",
    "In the tables, n counts values, sd is their spread and se that of their mean.",
    "MedPerf may say that these results will not be part of the benchmark.",
    "Yet its server keeps them, for its admins and the benchmark's owner to read.",
    "Answer n, and no result is sent. You can then read privacy.html first.",
    _WHERE,
    "To be asked again, repeat the command. That does not run the model again.",
)
# `about` scrolls out of sight. This key sorts last, and so stands right above MedPerf's question.
CHOICE_KEY = "your_choice"
CHOICE = (
    "If you answer y, MedPerf's server keeps all this for the benchmark's owner.",
    "To read privacy.html first, answer n, and repeat the command later.",
    _WHERE,
)
# In `only`: the predictor whose mask the model submits, and the task's first region.
PRIMARY, FIRST_REGION, FURTHER_REGIONS = "primary predictor", "first region", "further regions"
# With more, only the first is sent in detail, and each other as a row of `further_regions`.
MOST_REGIONS_IN_FULL = 3
LIST_SEPARATOR = "/"
_MOMENTS = ("mean", "sd", "patients", "se", "missing")
COUNTS = (
    *("n", "patients", "clean_n", "wins", "losses", "missing", "lost", "pairs", "histogram"),
    *("harmed", "vanished", "others", "both", RARE_REGIONS),
)
_SPREAD_DIGITS = 3
# Distances on a grid take few values, so a finer spread could be solved for all of them.
_DISTANCE_SPREAD_DIGITS = 2

CURVES = "curves"
_CURVES_ABOUT = "Losses summed over patients at a few settings, to fit a shared calibration."
_CURVES_COLUMNS = "region,curve,n,sums"
_LOG_ODDS = (0, 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 30)
_MM = (0, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50)
_VOLUME = (0.02, 0.04, 0.06, 0.08, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.7, 1, 1.5, 2, 3)
# By unit, where each curve is taken. Sites' curves add up only while these stay as they are.
GRIDS: dict[str, dict[str, tuple[float, ...]]] = {
    calibration.LOG_ODDS: {
        TEMPERATURE: tuple(2 ** (half / 2) for half in range(-8, 9)),
        OUTER: _LOG_ODDS,
        INNER: _LOG_ODDS,
        VOLUME: _VOLUME,
        DICE: (-0.25, 0, 0.125, 0.25, 0.375, 0.5, 0.75, 1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8, 12),
    },
    calibration.MM: {
        OUTER: _MM,
        INNER: _MM,
        VOLUME: _VOLUME,
        DICE: (0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9),
    },
}
GRIDS[calibration.PIXELS] = GRIDS[calibration.MM]


@dataclass(frozen=True)
class Table:
    """Some cells of one section of the results."""

    section_name: str
    about: str
    # For some of the section's levels, the names that are sent.
    only: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    fields: tuple[str, ...] = _MOMENTS
    # Significant digits of the means. Those that are pooled by subtracting need more.
    digits: int = 4
    # A row holds all its metrics, in columns such as `dice.mean`.
    is_wide: bool = False

    @property
    def section(self) -> Section:
        """The section that its cells come from."""
        return RESULT_SECTIONS[self.section_name]

    @property
    def keys(self) -> tuple[str, ...]:
        """The columns that name a row."""
        return self.section.levels[:-1] if self.is_wide else self.section.levels

    def as_sent(self, cell: Mapping[str, Any], metric: str) -> dict[str, Any]:
        """The cell with this table's fields rounded. Doing so again changes nothing."""
        sent = dict(cell)
        for name in self.fields:
            if name not in COUNTS and (value := sent.get(name)) is not None:
                sent[name] = _rounded(value, self._digits_of(name, metric))
        return sent

    def _digits_of(self, name: str, metric: str) -> int:
        # The spread of a rise is a small difference of its parts' spreads.
        if name not in ("sd", "se", "others_se") or self.section.pooling == sections.RATIO:
            return self.digits
        return _DISTANCE_SPREAD_DIGITS if metric in ("hd95", "hd95_capped") else _SPREAD_DIGITS


def _rounded(value: Any, digits: int) -> Any:
    if isinstance(value, list):
        # A share of nothing would otherwise leave as the noise of its sum, such as 5.551e-18.
        return [_rounded(round(each, 12) + 0, digits) for each in value]
    return float(f"{value:.{digits}g}")


def _wide(section: str, about: str, *metrics: str, **only: tuple[str, ...]) -> Table:
    return Table(section, about, {"metric": metrics, **only}, is_wide=True)


_CLEAN: dict[str, tuple[str, ...]] = {"condition": ("clean",)}
_OVERALL = {"region": ("all", FIRST_REGION)}
_SUBMITTED = {"predictor": (PRIMARY,)}
# `gap` takes the second.
_DICE = ("dice", "dice_unless_both_empty")
TABLES = {
    "accuracy": _wide("scores", "Overlap and distance in mm to the reference.", *_DICE, "hd95"),
    "accuracy_histograms": Table(
        "scores",
        "Clean cases by Dice, cut at .2 .4 .5 .6 .7 .8 .85 .9 and .95.",
        {"metric": ("dice",), **_CLEAN},
        ("histogram",),
    ),
    "accuracy_in_detail": _wide(
        "scores",
        "Missed or invented regions, HD95 up to 50 mm, surfaces and lesions.",
        *("hd95_penalty", "hd95_capped", "nsd_1", "nsd", "lesion_dice", "f1"),
        **_CLEAN,
    ),
    "all_regions": _wide("scores_all_regions", "Dice and calibration overall.", *_DICE, "ece"),
    "all_regions_signals": _wide(
        "scores_all_regions", "How unsure the model is.", "uncertainty", "disagreement", **_CLEAN
    ),
    "baseline": _wide(
        "baseline",
        "Clean scans that have a mask, to set this site against the others.",
        *("dice", *JUDGED_SIGNALS.values()),
        **_SUBMITTED,
    ),
    **{
        f"by_{name}": _wide(
            f"scores_by_{name}", f"Clean scans by {name}.", *_DICE, "ece", **_CLEAN, **_SUBMITTED
        )
        for name in ("group", "population")
    },
    "calibration_bins": Table(
        "pooled_ece",
        "All voxels around the regions, in eight bins of confidence.",
        _CLEAN,
        ("ece", "lost", "voxels", "confidence", "correct"),
        digits=5,
    ),
    "change": Table(
        "change",
        "Dice under a corruption less clean Dice; harmed lost over 0.1.",
        {"metric": ("dice",), **_OVERALL},
        (*_MOMENTS, "harmed", RARE_REGIONS),
    ),
    "ensemble_less_single": Table(
        "paired",
        "The ensemble less its first member, and the patients where each is better.",
        _CLEAN,
        (*_MOMENTS, "wins", "losses"),
        digits=5,
    ),
    "further_regions": _wide(
        "scores",
        "The main scores on clean scans, for all regions but the first.",
        *(*_DICE, "hd95", "nsd_1", "ece", "auroc"),
        **_CLEAN,
        **_SUBMITTED,
        region=(FURTHER_REGIONS,),
    ),
    "mirroring": Table("mirroring", "With mirroring, less without.", _CLEAN, digits=5),
    "raters": Table(
        "raters",
        "Dice between raters, the model's with them, and the gap; on clean scans.",
        {"metric": SENT_RATER_METRICS},
        ("mean", "sd", "patients", "se", "harmed"),
        is_wide=True,
    ),
    "reliability": _wide("scores", "Calibration, and detection of errors.", "ece", "auroc"),
    "reliability_in_detail": _wide(
        "scores",
        "Further scores of detection, and the mean signals.",
        *("aurc", "auroc_disagreement", "capture", "uncertainty", "disagreement"),
        **_CLEAN,
    ),
    "review": Table(
        "deferral",
        "The errors that review of voxels would find, at each of the budgets.",
        {"domain": ("relevant",), "scope": ("case",), "unit": ("voxel",), **_CLEAN}
        | {"policy": ("raw", "random", "oracle")},
        ("capture", "err"),
    ),
    "rise": Table(
        "rise",
        "The paper's signals under a corruption, and on the same clean scans.",
        {"metric": tuple(JUDGED_SIGNALS), **_OVERALL},
        sections.RISE_FIELDS,
        digits=6,
    ),
    "rise_near_prediction": Table(
        "rise",
        "The same near the prediction alone. The verdicts judge these.",
        {"metric": tuple(JUDGED_SIGNALS.values()), "region": ("all",), **_SUBMITTED},
        sections.RISE_FIELDS,
        digits=6,
        is_wide=True,
    ),
    "robustness": Table(
        "robustness", "The loss of Dice by kind of corruption.", {}, (*_MOMENTS, RARE_REGIONS)
    ),
    "strength": Table(
        "strength",
        "How much each corruption changed the scans, in their own SDs.",
        {"measure": ("change",)},
    ),
    "subgroups": Table(
        "subgroups",
        "Each listed level on clean scans, and its difference from the others.",
        {"metric": ("dice", "ece")},
        sections.CONTRAST_FIELDS,
        is_wide=True,
    ),
    "warning": Table(
        "warning",
        "How well a signal picks out failed or corrupted cases.",
        {"condition": ("clean", "all"), **_SUBMITTED},
        ("auroc", "pairs"),
    ),
}


def csv_line(cells: Iterable[str]) -> str:
    """One row of a table as text."""
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().removesuffix("\r\n")


def is_submission(document: Mapping[str, Any]) -> bool:
    """Whether a document is a submission, and not the full results."""
    return "about" in document


def cells_in(submission: Mapping[str, Any]) -> dict[str, dict[Place, dict[str, Any]]]:
    """Its cells, by section and place. Raises ValueError or csv.Error if it is damaged."""
    cells: dict[str, dict[Place, dict[str, Any]]] = {name: {} for name in RESULT_SECTIONS}
    for name, table in TABLES.items():
        if name in submission:
            _read_table(name, table, submission[name], cells[table.section_name])
    return cells


def _read_table(name: str, table: Table, given: Mapping[str, Any], cells: dict[Place, Any]) -> None:
    header, start = given["columns"].split(","), len(table.keys)
    columns = [(*each.split(".")[:-1], each.rpartition(".")[2]) for each in header[start:]]
    metrics = [(metric,) for metric in table.only["metric"]] if table.is_wide else [()]
    known = {(*metric, each) for metric in metrics for each in ("n", *table.fields)}
    if tuple(header[:start]) != table.keys or len(set(columns) & known) < len(columns):
        raise ValueError(f"{name} has other columns than segrely writes")
    by_metric = defaultdict(list)
    for at, each in enumerate(columns):
        by_metric[each[:-1]].append((at, each[-1], _reader(each[-1], table.section)))
    rows = list(csv.reader(given["rows"]))
    if len({tuple(row[:start]) for row in rows}) < len(rows):
        raise ValueError(f"{name} has a row twice")
    main, is_rise = table.section.fields[0], table.section.pooling == sections.RATIO
    for row in rows:
        if len(row) != len(header):
            raise ValueError(f"a row of {name} does not fit its columns")
        keys, texts = row[:start], row[start:]
        for metric, own in by_metric.items():
            if not (fields := {c: read(texts[at]) for at, c, read in own if texts[at]}):
                continue
            if "n" not in fields:
                raise ValueError(f"a row of {name} lacks a count")
            # Two tables may hold parts of one cell.
            (cell := cells.setdefault((*keys, *metric), {})).update(fields)
            if is_rise and cell.get("clean_mean") and "mean" in cell:
                cell["percent"] = 100 * (cell["mean"] / cell["clean_mean"] - 1)
            if main not in cell:
                cell |= {main: None, "reason": WITHHELD if cell["n"] is None else "undefined"}


def _reader(column: str, section: Section) -> Callable[[str], Any]:
    if column == "n":
        return lambda text: None if text == WITHHELD else int(text)
    if column in section.lists:
        return lambda text: [_number(each) for each in text.split(LIST_SEPARATOR)]
    return _number


def _number(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text!r} is not a number")
    return number


class Curve(NamedTuple):
    """A loss summed over patients at each point of its grid, from which `pool` calibrates."""

    patients: int
    sums: Array


def curves_table(curves: Mapping[str, Mapping[str, Curve | None]], unit: str) -> dict[str, Any]:
    """The table of `curves`, which are by region and name. None is withheld."""
    rows = []
    for region, own in curves.items():
        for name, curve in own.items():
            sums = LIST_SEPARATOR.join(f"{each:.12g}" for each in curve.sums) if curve else ""
            rows.append(csv_line([region, name, str(curve.patients) if curve else WITHHELD, sums]))
    return {"about": _CURVES_ABOUT, "columns": _CURVES_COLUMNS, "rows": rows, "unit": unit}


def curves_of(table: Mapping[str, Any], regions: Collection[str]) -> dict[str, dict[str, Curve]]:
    """Read the curves that are not withheld. Raises ValueError or csv.Error if it is damaged."""
    grids, rows = GRIDS[table["unit"]], list(csv.reader(table["rows"]))
    if table["columns"] != _CURVES_COLUMNS or len({tuple(row[:2]) for row in rows}) < len(rows):
        raise ValueError(f"{CURVES} has other columns than segrely writes, or a row twice")
    curves: dict[str, dict[str, Curve]] = {region: {} for region in regions}
    for region, name, count, text in rows:
        if region not in curves or name not in grids:
            raise ValueError(f"there is no curve {name} of {region}")
        if count != WITHHELD:
            curve = Curve(int(count), np.array(text.split(LIST_SEPARATOR), float))
            if curve.sums.size != len(grids[name]) or not _is_possible(curve, name):
                raise ValueError(f"no patients could give the curve {name} of {region}")
            curves[region][name] = curve
    return curves


def _is_possible(curve: Curve, name: str) -> bool:
    if not (0 <= curve.patients < 10**9 and ((curve.sums >= 0) & (curve.sums < 1e12)).all()):
        return False
    return name == TEMPERATURE or bool((np.diff(curve.sums, prepend=curve.patients) <= 0).all())
