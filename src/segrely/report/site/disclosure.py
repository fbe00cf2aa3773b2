"""The pages that show a file which may leave a site, with the meaning of each of its keys."""

import csv
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import yaml

from segrely.core.task.task import Task
from segrely.report.common.rendering import Table, rendered_for
from segrely.report.common.sizes import Plan
from segrely.report.common.tables import metric_table, paired_cell, ranking_table, with_regions_down
from segrely.report.common.view import Row, SiteView, rows_where
from segrely.schemas.results.sections import COMPARISON_FILE, COMPARISON_SECTIONS
from segrely.schemas.results.submission import SUBMISSION_FILE
from segrely.schemas.study import MIN_CASES, Study

PRIVACY_FILE = "privacy.html"
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_SCORES_HEADING, _FIGURES_HEADING = "The scores", "How a score is summed up"

_CONFIRMS = (
    "No value can be read from it. Someone who already has the references and the predictions can "
    "confirm with it that they are this site's, or test a guess at one patient's if they have all "
    "the others."
)
_OF_A_FACTOR = "That factor's levels, or the edges at which its numbers are cut into bands."
_NO_PATIENT = "It is the same at every site of the study, and reveals nothing of a patient."

# By path. These hold for both files.
_HEAD = {
    "format_version": "The version of this file's layout.",
    "segrely_version": "The version of segrely that wrote it.",
    "synthetic": "Whether the cases are computer-generated phantoms.",
    "study": "The study's settings, as its author chose them. None is measured on a patient.",
    "study.format_version": "The version of the settings' layout.",
    "study.conditions": "How the scans were altered: each corruption and its level, or clean.",
    "study.seed": "The number from which the random patterns of the corruptions are drawn.",
    "study.corruptions_version": "The version of the corruptions' definitions.",
    "study.convention": "The set of rules by which masks were scored.",
    "study.predictors": "The ways of running the model that were asked for, such as an ensemble.",
    "study.mutual_information": "Whether a further measure of uncertainty was asked for.",
    "study.voxels": "How many voxels of a case are scored for reliability, at most.",
    "study.decisions": "How much of the analysis of review and failures was run.",
    "study.budgets": "The shares of voxels that a reviewer is supposed to look at.",
    "study.failed_below": "The Dice under which a case counts as failed.",
    "study.groups": "The names of the groups whose results may leave, as they were typed.",
    "study.factors": "The columns of the cohort whose levels may leave, as they were typed.",
    "study.min_cases": "The fewest patients that a figure may rest on.",
    "study.calibration_curves": "Whether the study asks for curves to fit a shared calibration.",
    "study.task": "What is segmented. Its names are as they were typed, as in dataset.json.",
    "study.task.channels": "The name and kind of each scan that a case has.",
    "study.task.labels": "The name and value of each label that is no region by itself.",
    "study.task.regions": "The name of each scored region, and the labels that make it up.",
    "study.task.foreground": "Whether corruptions alter all voxels, or those that are not zero.",
    **dict.fromkeys(
        ("study.task.penalty_mm", "study.task.penalty_px"),
        "The distance that counts where only one of two masks is empty.",
    ),
    "study.task.orientation": "The order of axes in which the study has models get every scan.",
    "study.task.pixel_mm": "The side of a pixel, in millimetres.",
    "study.task.lesions": "How separate lesions are told apart.",
    "study.task.lesions.dilation": "By how many voxels lesions are grown, so that near ones join.",
    **dict.fromkeys(
        (f"study.task.lesions.ignored_up_to_{unit}" for unit in ("mm3", "mm2", "px")),
        "The volume up to which a lesion is ignored.",
    ),
}
_HEAD_HASHES = {
    "preparation_hash": "A SHA-256 of the study's conditions, seed, version of the corruptions "
    f"and task, which the file also spells out. {_NO_PATIENT}",
    "analysis_hash": "A SHA-256 of the study's settings for scoring and its task, which the file "
    f"also spells out. {_NO_PATIENT}",
}

SUBMISSION_HASHES = {
    **_HEAD_HASHES,
    "cohort_check": "24 bits of a hash of the checksums of all reference masks together. No mask "
    "can be read from it. It shows whether two files are of the same references, and someone who "
    "already has them all can confirm that they are this site's. It is null with too few patients.",
    "digests": "Two hashes by which one result is known again, if sent twice or compared.",
    "digests.all": "A SHA-256 of the counts and unrounded means of the scores by condition and "
    "region, also those that this file omits or makes coarse, but none of too few patients. "
    f"{_CONFIRMS}",
    "digests.masks": "The same, of Dice, HD95 and the error in volume alone. It can confirm the "
    "same, from masks alone.",
    "inference.weights_check": "16 bits of a hash of the hashes of the model's weights. It shows "
    "whether two sites ran one model. A malicious model could choose these bits, but pooling "
    "refuses checks that differ between sites.",
}
SUBMISSION_KEYS = {
    **_HEAD,
    "about": "Fixed sentences that describe the file.",
    "your_choice": "Fixed sentences for whoever answers MedPerf's question whether to send it.",
    "cohort": "Exact counts of this site's cohort.",
    "cohort.cases": "The cases that were scored, or null with too few patients.",
    "cohort.patients": "Their patients, or null with too few.",
    "cohort.missing_predictions": "The masks that are missing or unreadable, over all cases and "
    "conditions, or null with too few patients.",
    "cohort.skipped_cases": "The cases that were left out as faulty. It is never withheld.",
    "cohort.seen_in_training": "The cases that the model was trained on, or unknown. It is never "
    "withheld.",
    "cohort.doubtful_cases": "The cases of which the check warned. It is never withheld.",
    "cohort.partly_annotated_cases": "The cases whose reference leaves a part unlabelled. It is "
    "never withheld.",
    "cohort.eight_bit_maps": "That the model saved its maps in 8 bits, so that many voxels tie. It "
    "is true or absent, and tells no count. How many tie stays at this site.",
    "cohort.scored_in_2d": "That every case is one slice.",
    "inference": "How the model was run, or null where its predictions do not say.",
    "inference.members": "The number of its networks.",
    "inference.passes": "For each predictor, how often a network is run on one scan.",
    "inference.mirroring": "Whether mirrored scans were predicted too.",
    "inference.average": "Whether the networks' probabilities or logits were averaged.",
    "inference.variant": "Which of a few ways of running the networks was used.",
    "inference.device": "Whether it ran on a CPU or on a GPU.",
    "inference.postprocessed": "Whether the model tidies its masks afterwards.",
}
# The tables of a submission. Each holds `TABLE_KEYS`.
SUBMISSION_TABLES = {
    "accuracy": "How well the masks match the references, under each condition.",
    "accuracy_histograms": "How many clean cases lie in each of ten bands of Dice.",
    "accuracy_in_detail": "Further scores of the masks, on clean scans.",
    "all_regions": "Dice and calibration, over all regions together.",
    "all_regions_signals": "How unsure the model is on clean scans, over all regions together.",
    "baseline": "Dice and the model's doubt on clean scans, to set this site against others.",
    "by_group": "The main scores on clean scans, by region, for each level that is listed.",
    "by_population": "The main scores on clean scans, for each kind of tumour population.",
    "calibration_bins": "Totals of voxels over all patients, by how sure the model was of them.",
    "change": "The change in Dice under each corruption. A loss is negative.",
    "ensemble_less_single": "The ensemble's scores less those of its first network.",
    "further_regions": "The main scores on clean scans, for each region but the first.",
    "mirroring": "The scores with mirroring, less those without.",
    "raters": "How well raters agree with each other and with the model, on the clean scans that "
    "have two or more. No rater is named. Here harmed counts the patients with a gap over 0.1.",
    "reliability": "Whether the model's confidence fits its errors, under each condition.",
    "reliability_in_detail": "Further scores of its confidence, on clean scans.",
    "review": "How many errors a reviewer would find, at each of the study's budgets.",
    "rise": "The model's doubt under each corruption, and on the same patients' clean scans.",
    "rise_near_prediction": "The rise in the model's doubt, measured near the predicted mask.",
    "robustness": "How much Dice each kind of corruption costs. Unlike a change, it is positive "
    "where Dice fell.",
    "strength": "How much each corruption changed the scans, relative to their own contrast.",
    "subgroups": "Dice and calibration on clean scans, for each level that the study lists, and "
    "their differences from the other patients'. Here n counts cases.",
    "warning": "How well the model's doubt picks out failed or corrupted cases.",
    "curves": "The errors that calibrated bounds would leave, summed over the patients at under "
    "twenty fixed settings, and rounded up to 0.1. A shared calibration is fitted from them.",
}
TABLE_KEYS = {
    "about": "In each table: a fixed sentence that describes it.",
    "columns": "In each table: the names of its columns. In dice.mean, dice is the score.",
    "rows": "In each table: its rows. Commas separate cells, and slashes the numbers of a list. "
    "A cell is empty where there is no value, and a count says withheld where none may leave.",
    "unit": "In curves: whether the settings are the model's log-odds, or millimetres.",
}

COMPARISON_HASHES = {
    **_HEAD_HASHES,
    "compared": "For each model in turn, the SHA-256 that its own submission holds as digests.all, "
    f"made from the counts and unrounded means of its scores. {_CONFIRMS}",
}
COMPARISON_KEYS = {
    **_HEAD,
    "cohort": "What the reader must know of the models' files.",
    "cohort.eight_bit_maps": "That some model saved its maps in 8 bits, so that many voxels tie.",
    "differences": "One model's scores less another's. Its levels are the first model's number, "
    "the second's, the condition, the region and the score. No model is named.",
}

# The columns that say what a row is of.
LEVELS = {
    "predictor": "The way of running the model: one network, an ensemble, or the like.",
    "condition": "The corruption and its level; clean for unaltered scans, or all.",
    "region": "The part of the mask that is scored, or all for all regions together.",
    "metric": "The score that the row is of.",
    "group": "A level that the study lists, after the name of its factor; or one of its groups.",
    "population": "One of five fixed codes: glioma (gli), glioma in sub-Saharan Africa (ssa), "
    "children (ped), meningioma (men) or metastases (met).",
    "kind": "The kind of corruption, over all its levels.",
    "measure": "How the change in the scans is measured.",
    "domain": "Where review may look: relevant is around the reference and the prediction.",
    "scope": "Who has the budget of review: here each case.",
    "unit": "What is reviewed at a time: here a voxel.",
    "policy": "What is reviewed first: what the model doubts (raw), anything (random), or the "
    "true errors (oracle).",
    "signal": "The measure of the model's doubt that ranks voxels or cases.",
    "task": "Whether failed or corrupted cases are to be picked out.",
    "curve": "What the curve is for: the temperature, the outer or inner mask, volume or Dice.",
}
# What is measured on each case, and leaves only summed up.
SCORES = {
    "dice": "The overlap of mask and reference, from 0 to 1.",
    "dice_unless_both_empty": "Dice, without regions that both masks lack.",
    "dice_between_raters": "The mean Dice of each two raters of a case.",
    "dice_with_raters": "The model's mean Dice with the raters of a case.",
    "dice_with_rater1": "Its Dice with the first, who drew the reference.",
    "dice_with_further_raters": "Its mean Dice with the others.",
    "rater_delta": "The gap: the raters' Dice with each other, less the model's with them.",
    "hd95": "The distance within which 95% of the two outlines meet.",
    "hd95_capped": "HD95, counted up to 50 mm.",
    "hd95_penalty": "Whether the region was missed altogether, or invented.",
    "nsd_1": "The share of the two outlines that lie within 1 mm of each other.",
    "nsd": "The share of the two outlines that lie within half a voxel of each other.",
    "lesion_dice": "Dice, taken lesion by lesion.",
    "f1": "How well separate lesions were found, from 0 to 1.",
    "ece": "How far the model's confidence is from how often it is right.",
    "auroc": "How well its doubt tells wrong voxels, or cases, from right ones.",
    "auroc_disagreement": "How well its networks' disagreement tells wrong voxels from right ones.",
    "aurc": "The error rate that remains as doubtful voxels are set aside.",
    "capture": "The share of the errors that review would find.",
    "uncertainty": "How unsure the model is, on average over voxels.",
    "disagreement": "How far its networks differ, on average over voxels.",
    "uncertainty_near_prediction": "Uncertainty, near the predicted mask alone.",
    "disagreement_near_prediction": "Disagreement, near the predicted mask alone.",
}
# How a score is summed up.
FIGURES = {
    "n": "The number of values behind the figure.",
    "patients": "The number of patients behind it.",
    "mean": "The mean of the values.",
    "others": "The number of patients with whom they are compared.",
    "difference": "The mean less that of those others, in the same regions.",
    "others_se": "The standard error of those others' mean.",
    "both": "How many patients have cases on both sides. They change both standard errors.",
    "sd": "Their spread: the standard deviation.",
    "se": "The standard error of their mean.",
    "mean_low": "The lower end of the mean's 95% interval, which follows from the figures above.",
    "mean_high": "Its upper end.",
    "missing": "How many of the values or pairs lack a mask. This may be one patient.",
    "histogram": "The number of cases in each band. A band may hold one patient.",
    "harmed": "The patients who lost over 0.1 of Dice. This may be one patient.",
    "wins": "The patients for whom the first of the two is better. This may be one patient.",
    "losses": "Those for whom it is worse. This may be one patient.",
    "p": "The p-value of a sign test, which follows from the wins and losses.",
    "p_holm": "The same, corrected for the number of tests.",
    "reason": "Why a cell has no value, such as withheld.",
    "rare_regions": "How many regions were left out, as too few patients have them.",
    "clean_n": "The number of values on clean scans.",
    "clean_mean": "Their mean.",
    "clean_se": "Its standard error.",
    "covariance": "How the means on corrupted and on clean scans vary together.",
    "vanished": "The patients who have the signal on clean scans only. This may be one patient.",
    "voxels": "The number of voxels in each bin of confidence.",
    "confidence": "The sum of the model's confidence in each bin.",
    "correct": "The number of voxels in each bin that it got right.",
    "lost": "The voxels that count as wrong because a mask is missing.",
    "err": "How much of the error rate review would remove.",
    "pairs": "The number of pairs of a bad and a good case behind an AUROC.",
    "sums": "The patients' summed errors at each setting. The last may be one patient's.",
}


@dataclass(frozen=True)
class DisclosedFile:
    """A file that may leave a site, as a page shows it."""

    name: str
    text: str
    document: Mapping[str, Any]
    # By heading, the meaning of each key that this file holds.
    meanings: Mapping[str, Mapping[str, str]]

    @property
    def sha256(self) -> str:
        """The hash by which a reader knows that a file is this one."""
        return hashlib.sha256(self.text.encode()).hexdigest()


def privacy_page(view: SiteView, submission: str) -> bytes:
    """The page for the privacy officer. `submission` is the very text that is sent."""
    study, cohort = view.study, view.tables
    return rendered_for(
        study.task,
        [name for level in study.sent_levels.values() for name in level],
        PRIVACY_FILE,
        study=study,
        file=_disclosed_submission(submission, study.task),
        is_all_withheld=cohort.patient_count < study.min_cases,
        lacks_masks=cohort.missing_predictions > 0,
        usual_min_cases=MIN_CASES,
    )


def render_comparison(
    tests: pd.DataFrame,
    ranking: Sequence[Row],
    plan: Plan,
    study: Study,
    patients: int,
    disclosed: DisclosedFile,
    *,
    synthetic: bool,
    ties: Mapping[str, str],
) -> bytes:
    """The page of `segrely compare`: the ranking, the paired tests, and the file to send."""
    tables: dict[str, list[Table]] = {condition.name: [] for condition in study.conditions}
    pairs = tests.groupby(["condition", "first", "second"], sort=False)
    for (condition, first, second), pair in pairs:
        metrics = pair.loc[pair["n"] > 0, "metric"].unique()
        found = {metric: rows_where(pair, metric=metric).to_dict("records") for metric in metrics}
        title = f"{first} minus {second}: {condition}"
        table = metric_table(title, study.regions, found, partial(paired_cell, study.task))
        tables[condition].append(with_regions_down(table))
    return rendered_for(
        study.task,
        {*tests["first"], *tests["second"]},
        "comparison.html",
        ranking=ranking_table(ranking, "patients", study.task),
        tables=tables,
        plans=[plan],
        study=study,
        patients=patients,
        file=disclosed,
        synthetic=synthetic,
        ties=ties,
    )


def _table_keys(task: Task) -> dict[str, str]:
    unit = TABLE_KEYS["unit"].replace("millimetres", "pixels")
    return TABLE_KEYS | {"unit": unit} if task.is_of_photos else TABLE_KEYS


def _disclosed_submission(text: str, task: Task) -> DisclosedFile:
    document = yaml.load(text, _Loader) or {}
    paths = set(_paths(document))
    tables = [document[name] for name in SUBMISSION_TABLES if name in document]
    words = {word for table in tables for word in _words_of(table)}
    factors = {path: _OF_A_FACTOR for path in paths if path.startswith("study.factors.")}
    meanings = {
        "Hashes and checks": _held(SUBMISSION_HASHES, paths),
        "Counts and settings": dict(sorted(_held(SUBMISSION_KEYS | factors, paths).items())),
        "Tables": _held(SUBMISSION_TABLES, paths)
        | _held(_table_keys(task), {key for table in tables for key in table}),
        "What a row is of": _held(LEVELS, words),
        _SCORES_HEADING: _held(SCORES, words),
        _FIGURES_HEADING: _held(FIGURES, words),
    }
    return DisclosedFile(SUBMISSION_FILE, text, document, meanings)


def disclosed_comparison(text: str, document: Mapping[str, Any]) -> DisclosedFile:
    """A comparison's file. `document` is what `text` holds, which may be too large to parse."""
    paths = set(_paths(document))
    cells = COMPARISON_SECTIONS["differences"].cells(document["differences"])
    words = {word for place, cell in cells for word in (place[-1], *cell)}
    meanings = {
        "Hashes": _held(COMPARISON_HASHES, paths),
        "Settings and results": dict(sorted(_held(COMPARISON_KEYS, paths).items())),
        _SCORES_HEADING: _held(SCORES, words),
        _FIGURES_HEADING: _held(FIGURES, words),
    }
    return DisclosedFile(COMPARISON_FILE, text, document, meanings)


def _paths(document: Mapping[str, Any]) -> Iterator[str]:
    for key, value in document.items():
        yield key
        if isinstance(value, Mapping):
            yield from (f"{key}.{path}" for path in _paths(value))


def _words_of(table: Mapping[str, Any]) -> Iterator[str]:
    """The parts of a table's column names, and the scores that its rows name."""
    columns = table["columns"].split(",")
    yield from (word for column in columns for word in column.split("."))
    if "metric" in columns:
        yield from (row[columns.index("metric")] for row in csv.reader(table["rows"]))


def _held(meanings: Mapping[str, str], held: set[str]) -> dict[str, str]:
    return {key: meaning for key, meaning in meanings.items() if key in held}
