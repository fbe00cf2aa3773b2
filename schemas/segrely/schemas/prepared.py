"""The prepared format: `data/` for the model, `labels/` for the metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from segrely.core.cases.case_files import ORDINALS, SAMPLE_GLOB, is_sample_name
from segrely.core.errors import InputError
from segrely.core.runtime.files import parse_json
from segrely.core.task.schemes import is_post_treatment
from segrely.core.task.task import Task
from segrely.schemas.cohort.levels import as_given, further_cells
from segrely.schemas.cohort.site_files import COHORT_COLUMNS, CaseInfo, case_info
from segrely.schemas.conditions import Condition, parse_condition
from segrely.schemas.documents import record_of, validate, write_record
from segrely.schemas.records import Count, Positive, Record, Sha256
from segrely.schemas.study import MIN_CASES, UNSAFE_MIN_CASES, Study, study_from_document
from segrely.schemas.tables import read_table, write_table
from segrely.schemas.tasks import disagreement, require_same_orientation

DATA, LABELS, CASES = "data", "labels", "cases"
SAMPLES_FILE, PREPARATION_FILE = "samples.csv", "preparation.json"
_SAMPLE_COLUMNS = ("sample", "condition", *COHORT_COLUMNS, "change", "bias_swing", "checksum")
# The version of a preparation whose study asks for `UNSAFE_MIN_CASES`.
_CHOSE_FEW_CASES = 3
PREPARE_AGAIN = "Prepare the cohort again, and keep the folders as they were written."


@dataclass(frozen=True)
class Strength:
    """What a corruption did to one case."""

    # Root-mean-square change in the foreground without padding, in its clean SDs. It is the mean
    # over the channels of the kinds that the corruption suits.
    change: float = 0.0
    # The largest |gain - 1| in the foreground. Only a bias field has one.
    bias_swing: float | None = None


@dataclass(frozen=True)
class Sample:
    """One case under one condition: a row of samples.csv."""

    name: str
    condition: Condition
    info: CaseInfo
    strength: Strength
    # Of the scans' voxels. None for a plain reference, which was not prepared.
    checksum: int | None


class SiteSettings(TypedDict):
    """What the metrics need of site.yaml."""

    min_cases: Positive
    synthetic: bool


@dataclass(frozen=True)
class PreparationFile(Record):
    """labels/preparation.json."""

    FORMAT, LATER = "preparation", ("doubtful_cases", "has_cavities")
    study: dict[str, Any]
    preparation_hash: Sha256
    analysis_hash: Sha256
    site: SiteSettings
    samples: Positive
    skipped_cases: Count
    doubtful_cases: Count = 0
    has_cavities: bool = False

    def as_document(self) -> dict[str, Any]:
        """The file's content, whose version tells whether a low `min_cases` was chosen."""
        is_chosen = self.study["min_cases"] == UNSAFE_MIN_CASES
        return super().as_document() | ({"format_version": _CHOSE_FEW_CASES} if is_chosen else {})


@dataclass(frozen=True)
class Preparation:
    """What a prepared folder was made with."""

    study: Study
    site: SiteSettings
    skipped_cases: int = 0
    doubtful_cases: int = 0
    # Whether the raw references are post-treatment ones, with a resection cavity as 4.
    has_cavities: bool = False

    def require_for(self, study: Study, labels: Path) -> Study:
        """Give `study` if the labels fit it, in their version of corruptions if it fixes none."""
        study = study.continuing(self.study)
        if study.differs_in_version_alone(self.study):
            version = self.study.corruptions_version
            raise InputError(
                labels,
                f"it was prepared with version {version} of the corruptions, and the study asks "
                f"for version {study.corruptions_version}.",
                f"Give a study file with the line `corruptions_version: {version}`, or prepare the "
                "cohort with this study in a new folder, and predict again.",
            )
        if study.preparation_hash != self.study.preparation_hash:
            require_same_orientation(labels, "prepared", self.study.task, study.task)
            if study.task != self.study.task:
                fix = "Leave out --task, or prepare the cohort again for it."
                raise disagreement(labels, self.study.task, study.task, "some of its keys", fix)
            names = ", ".join(condition.name for condition in self.study.conditions)
            cause = f"it was prepared for another study (seed {self.study.seed}; {names})."
            fix = "Use that study, or prepare the cohort again with this one."
            raise InputError(labels, cause, fix)
        return study


def scan_path(data: Path, sample: str, channel: str) -> Path:
    """Where a sample's channel lies. A numbered one is named as nnU-Net names it."""
    return data / sample / f"{sample}{'_' if channel.isdecimal() else '-'}{channel}.nii.gz"


def reference_path(labels: Path, sample: str) -> Path:
    """Where a sample's reference lies."""
    return labels / f"{sample}-seg.nii.gz"


def case_folder(labels: Path, clean_sample: str) -> Path:
    """The folder of the files that all samples of a case share."""
    return labels / CASES / clean_sample


def foreground_path(labels: Path, clean_sample: str) -> Path:
    """Where a case's foreground mask lies."""
    return case_folder(labels, clean_sample) / "brain.nii.gz"


def rater_paths(labels: Path, clean_sample: str) -> dict[int, Path]:
    """Where each further rater's mask would lie, by number."""
    folder = case_folder(labels, clean_sample)
    return {number: folder / f"{ordinal}-rater.nii.gz" for number, ordinal in ORDINALS.items()}


def raters_of(labels: Path, clean_sample: str) -> dict[int, Path]:
    """The further raters' masks that a case has, by number."""
    return {n: path for n, path in rater_paths(labels, clean_sample).items() if path.exists()}


def display_path(labels: Path, clean_sample: str, channel: str) -> Path:
    """Where a channel lies as pictures show it."""
    return case_folder(labels, clean_sample) / f"{channel}-display.nii.gz"


def is_prepared(labels: Path) -> bool:
    """Whether `prepare` wrote here, if only half: corrupted samples must not pass as clean."""
    named = (labels / PREPARATION_FILE, labels / SAMPLES_FILE)
    return any(path.exists() for path in named) or any(labels.glob(f"{SAMPLE_GLOB}-seg.nii.gz"))


def has_cavities(labels: Path) -> bool:
    """Whether these are prepared labels of a post-treatment cohort."""
    if not (labels / PREPARATION_FILE).is_file():
        return False
    preparation, cases = read_index(labels)
    # Version 1 of the format does not record it.
    is_treated = any(is_post_treatment(case[0].info.case) for case in cases)
    return preparation.has_cavities or (is_treated and preparation.study.task.has_schemes)


def write_index(labels: Path, preparation: Preparation, samples: Sequence[Sample]) -> None:
    """Write the list of samples. Call this last: preparation.json marks the folder as complete."""
    rows = [
        {"sample": each.name, "condition": each.condition.name, "checksum": each.checksum}
        | each.info.as_row()
        | asdict(each.strength)
        | further_cells(each.info, _SAMPLE_COLUMNS)
        for each in sorted(samples, key=lambda sample: sample.name)
    ]
    further = further_cells(samples[0].info, _SAMPLE_COLUMNS)
    write_table(labels / SAMPLES_FILE, (*_SAMPLE_COLUMNS, *further), rows)
    study = preparation.study
    about = study.as_document(), study.preparation_hash, study.analysis_hash, preparation.site
    cases = preparation.skipped_cases, preparation.doubtful_cases, preparation.has_cavities
    write_record(labels / PREPARATION_FILE, PreparationFile(*about, len(samples), *cases))


def read_index(labels: Path) -> tuple[Preparation, list[list[Sample]]]:
    """The preparation, and each case's samples in the order of the study's conditions."""
    path = labels / PREPARATION_FILE
    if not path.exists():
        raise InputError(path, "it is missing, so the preparation is incomplete.", PREPARE_AGAIN)
    document = validate(parse_json(path, fix=PREPARE_AGAIN), PreparationFile.FORMAT, path)
    record = record_of(document, PreparationFile, path)
    study = study_from_document(validate(record.study, "study", path), path)
    if study.min_cases == UNSAFE_MIN_CASES and document["format_version"] < _CHOSE_FEW_CASES:
        study = study.at_site(MIN_CASES)
    if study.preparation_hash != record.preparation_hash:
        raise InputError(path, "its study does not match its hash.", PREPARE_AGAIN)
    table = labels / SAMPLES_FILE
    samples = [_sample(row, table, study.task) for row in read_table(table, _SAMPLE_COLUMNS)]
    by_case: dict[str, list[Sample]] = {}
    for sample in sorted(samples, key=lambda s: (s.info.case, s.condition.position)):
        by_case.setdefault(sample.info.case, []).append(sample)
    orders = {tuple(sample.condition for sample in case) for case in by_case.values()}
    if orders - {study.conditions} or len({sample.name for sample in samples}) != record.samples:
        raise InputError(table, "it does not list each case once per condition.", PREPARE_AGAIN)
    cases = record.skipped_cases, record.doubtful_cases, record.has_cavities
    return Preparation(study, record.site, *cases), list(by_case.values())


def _sample(row: Mapping[str, str], source: Path, task: Task) -> Sample:
    try:
        if not is_sample_name(row["sample"]):
            raise ValueError("not a sample name")
        swing = float(row["bias_swing"]) if row["bias_swing"] else None
        strength, checksum = Strength(float(row["change"]), swing), int(row["checksum"])
    except ValueError as error:
        cause = f"the row of {row['sample']!r} is damaged ({error})."
        raise InputError(source, cause, PREPARE_AGAIN) from error
    condition = parse_condition(row["condition"], source)
    names = row.keys() - {"", *_SAMPLE_COLUMNS}
    info = case_info(row, source, task, {as_given(n, _SAMPLE_COLUMNS): row[n] for n in names})
    return Sample(row["sample"], condition, info, strength, checksum)
