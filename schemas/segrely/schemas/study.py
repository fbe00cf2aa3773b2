"""The study: everything that sites must share for their results to be comparable."""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge, Gt, Le, Lt, MaxLen

from segrely.core.errors import InputError
from segrely.core.runtime.files import PathLike
from segrely.core.task.brats import BRATS
from segrely.core.task.descriptions import document_of, folded, in_words, oriented
from segrely.core.task.task import Task
from segrely.schemas import conditions, predictors, tasks
from segrely.schemas.cards import AS_STORED, ORIENTATIONS
from segrely.schemas.conditions import CLEAN, CORRUPTIONS_VERSION, MISSING_CHANNEL, Condition
from segrely.schemas.documents import read_settings, record_of
from segrely.schemas.factors import (
    GROUP,
    MOST_FACTORS,
    MOST_LETTERS,
    MOST_LEVELS,
    Factor,
    Listed,
    resolved_factors,
    sent_name,
)
from segrely.schemas.ladders import LIMITS_OF_PHOTOS, LIMITS_OF_SCANS
from segrely.schemas.predictors import DEFAULT_PREDICTORS, Predictors, PredictorSettings, Seed
from segrely.schemas.records import Keywords, NotInFiles, Positive, Record, one_of

PLAIN = "plain"
CONVENTIONS = ("brats2023", "leaderboard", "paper", PLAIN)
# How much of deferral, failure analysis and the case-level warning a study runs.
NONE, MINIMUM, FULL = "none", "minimum", "full"
BUDGETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.5)
# Every study has this one.
HEADLINE_BUDGET = 0.2
MOST_REGIONS_WITH_CURVES = 32
# With five patients, the histogram, mean and SD of Dice give every value to 0.01.
MIN_CASES = 10
# The default before version 3 of preparation.json. Nobody chose it there, so it is raised.
UNSAFE_MIN_CASES = 5
_CONDITION_NAMES = Keywords(items={"type": "string"}, maxItems=1000)
_ALL_OR_A_NUMBER = Keywords(alone=True, anyOf=[{"const": "all"}, {"type": "integer", "minimum": 1}])
_Draws = Annotated[int, Ge(1), Le(conditions.MOST_DRAWS)]
_Group = Annotated[str, Keywords(type=["string", "number"], minLength=1, maxLength=MOST_LETTERS)]
_LEVEL = {"type": ["string", "number", "boolean"], "minLength": 1, "maxLength": MOST_LETTERS}
FACTORS_SCHEMA = {
    "type": "object",
    "maxProperties": MOST_FACTORS,
    "propertyNames": {"maxLength": MOST_LETTERS},
    "additionalProperties": {"type": "array", "items": _LEVEL, "minItems": 1},
}
# The version of a study that has `factors`.
_WITH_FACTORS = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Study(Record):
    """The conditions, predictors and scoring of a benchmark."""

    LATER = ("task", "factors", "calibration_curves")

    conditions: Annotated[tuple[Condition, ...], _CONDITION_NAMES]
    seed: Seed = 0
    corruptions_version: Positive = CORRUPTIONS_VERSION
    convention: Annotated[str, one_of(*CONVENTIONS)] = CONVENTIONS[0]
    predictors: Predictors = DEFAULT_PREDICTORS
    mutual_information: bool = False
    # At most this many voxels of a relevant mask are scored. None is all.
    voxels: Annotated[int | None, _ALL_OR_A_NUMBER] = None
    decisions: Annotated[str, one_of(NONE, MINIMUM, FULL)] = MINIMUM
    budgets: Annotated[tuple[Annotated[float, Gt(0), Lt(1)], ...], Keywords(maxItems=20)] = BUDGETS
    # A case whose mean Dice is below this has failed.
    failed_below: Annotated[float, Gt(0), Le(1)] = 0.7
    # The levels of the factor `group`, which files and hashes hold apart from the other factors'.
    groups: Annotated[tuple[_Group, ...], MaxLen(MOST_LEVELS)] = ()
    # By column of `cohort.csv`, the levels that may leave a site, or the edges of its bands.
    factors: Annotated[Mapping[str, Listed], Keywords(alone=True, **FACTORS_SCHEMA)] = field(
        default_factory=dict, hash=False
    )
    min_cases: Positive = MIN_CASES
    # A study file without this key, like each preset, is of BraTS.
    task: Annotated[Task, Keywords(alone=True, type=["object", "string"])] = BRATS
    # Whether sites send the curves from which `pool` fits a calibration.
    calibration_curves: bool = False
    # Whether `corruptions_version` was asked for. A default gives way to that of stored work.
    is_version_fixed: Annotated[bool, NotInFiles()] = field(default=False, compare=False)

    def __post_init__(self) -> None:
        # Where both versions make the same samples, one hash lets all their results pool.
        spares_padding = not self.task.is_skull_stripped and len(self.conditions) > 1
        versions_differ = self._has_patterns or spares_padding
        if self.corruptions_version == conditions.PER_CASE_DRAWS and not versions_differ:
            object.__setattr__(self, "corruptions_version", conditions.SHARED_DRAWS)

    @property
    def regions(self) -> tuple[str, ...]:
        """The task's regions."""
        return self.task.regions

    @property
    def listed_factors(self) -> list[Factor]:
        """The factors whose levels may leave a site, in the order in which they do."""
        listed = {GROUP: self.groups, **dict(sorted(self.factors.items()))}
        return [Factor.of(name, levels) for name, levels in listed.items() if levels]

    @property
    def sent_levels(self) -> dict[str, tuple[str, str]]:
        """Each listed factor and level, by the name that results give the pair."""
        pairs = ((factor.name, level) for factor in self.listed_factors for level in factor.levels)
        return {sent_name(*pair): pair for pair in pairs}

    @property
    def matched_levels(self) -> dict[str, Any]:
        """Its `groups` and any `factors`, in the lower case in which sites' values match them."""

        def lowered(levels: Listed) -> list[Any]:
            return [each.lower() if isinstance(each, str) else each for each in levels]

        factors = {name: lowered(levels) for name, levels in self.factors.items()}
        return {"groups": lowered(self.groups)} | ({"factors": factors} if factors else {})

    @property
    def shares_patterns(self) -> bool:
        """Whether all cases meet one bias field or the like, which may be lucky or unlucky."""
        return self._has_patterns and self.corruptions_version == conditions.SHARED_DRAWS

    @property
    def _has_patterns(self) -> bool:
        return any(each.kind in conditions.PER_CASE_KINDS for each in self.conditions)

    @property
    def predictor_settings(self) -> PredictorSettings:
        """What it asks of a model."""
        return PredictorSettings(self.predictors, self.seed, self.mutual_information)

    @property
    def preparation_hash(self) -> str:
        """A hash of all that decides the prepared samples."""
        return self._hash_of("conditions", "seed", "corruptions_version")

    @property
    def analysis_hash(self) -> str:
        """A hash of all that decides how predictions are scored."""
        scoring = ("convention", "predictors", "mutual_information", "voxels", "groups", "factors")
        return self._hash_of(*scoring, "decisions", "budgets", "failed_below", "calibration_curves")

    @property
    def scoring_hash(self) -> str:
        """The same without the factors, on which no case's scores depend."""
        return replace(self, groups=(), factors={}).analysis_hash

    def as_document(self) -> dict[str, Any]:
        """The resolved values, which are themselves a valid study file."""
        names = [condition.name for condition in self.conditions]
        document = super().as_document() | {"conditions": names, "voxels": self.voxels or "all"}
        return document | ({"format_version": _WITH_FACTORS} if self.factors else {})

    def as_fields(self) -> dict[str, Any]:
        """The fields as JSON's types. Files and hashes leave out the default task."""
        fields = super().as_fields() | {"task": document_of(self.task)}
        del fields["is_version_fixed"]
        return {k: v for k, v in fields.items() if k != "task" or self.task.needs_document}

    def with_options(self, *, convention: str | None, min_cases: int | None) -> "Study":
        """Apply the command line's overrides."""
        if min_cases is not None and min_cases < 1:
            raise InputError("--min-cases", f"{min_cases} is too few.", "Give 1 or more.")
        if (convention := convention or self.convention) not in CONVENTIONS:
            fix = f"Give {', '.join(CONVENTIONS)}."
            raise InputError("--convention", f"{convention!r} is unknown.", fix)
        return replace(self, convention=convention, min_cases=min_cases or self.min_cases)

    def at_site(self, site_min_cases: int) -> "Study":
        """The study under a site's `min_cases`, which may raise its own but never lower it."""
        return replace(self, min_cases=max(self.min_cases, site_min_cases))

    def in_version(self, corruptions_version: int) -> "Study":
        """The study, fixed to that version of the corruptions."""
        return replace(self, corruptions_version=corruptions_version, is_version_fixed=True)

    def differs_in_version_alone(self, other: "Study") -> bool:
        """Whether the version of the corruptions is all that tells their samples apart."""
        version = other.corruptions_version
        is_other = self.corruptions_version != version
        return is_other and self.in_version(version).preparation_hash == other.preparation_hash

    def continuing(self, stored: "Study") -> "Study":
        """The study in the version of its stored work, unless it asks for its own."""
        if self.is_version_fixed or not self.differs_in_version_alone(stored):
            return self
        return self.in_version(stored.corruptions_version)

    def _hash_of(self, *keys: str) -> str:
        document = self.as_document() | self.matched_levels
        values = {key: document[key] for key in (*keys, "task") if key in document}
        return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _conditions(names: Iterable[str], source: Path | str = "preset") -> tuple[Condition, ...]:
    """Every study has `clean`, since each corruption is measured against it."""
    found = {CLEAN, *(conditions.parse_condition(name, source) for name in names)}
    found |= {condition.first_draw for condition in found}
    return tuple(sorted(found, key=lambda condition: condition.position))


_STANDARD = (
    *("noise-0.05", "noise-0.1", "noise-0.2"),
    *("bias-0.3", "bias-0.5", "bias-0.8"),
    *("blur-0.5", "blur-0.75", "blur-1.0"),
    *("gamma-0.8", "gamma-1.25"),
)
_FURTHER = (
    *("rician-0.25", "rician-0.5", "rician-1.0"),
    *("motion-1.0", "motion-2.0", "motion-4.0"),
    *("ghosting-0.1", "ghosting-0.2", "ghosting-0.4"),
    *("spike-0.25", "spike-0.5", "spike-1.0"),
    *("thick-3.0", "thick-5.0", "thick-7.0"),
    *("misalign-1.0", "misalign-2.0", "misalign-4.0"),
    *("rangenoise-0.02", "missing-t1c", "missing-t2f"),
    *("bias-0.8-draw2", "bias-0.8-draw3"),
)
_PAPER = Study(_conditions(_STANDARD), convention="paper", voxels=20_000)
PRESETS = {
    "standard": Study(_conditions(_STANDARD)),
    "paper": _PAPER.in_version(conditions.SHARED_DRAWS),
    "quick": Study(_conditions(["bias-0.8", "blur-1.0"])),
    "clean": Study(_conditions([])),
    # For a lone network. Without `single`, the verdicts are about these passes.
    "tta": Study(_conditions(_STANDARD), predictors=(f"{predictors.TTA}-4",)),
    "extended": Study(
        _conditions([*_STANDARD, *_FURTHER]),
        decisions=FULL,
        predictors=(*DEFAULT_PREDICTORS, predictors.TTA),
        mutual_information=True,
    ),
    "limits": Study(_conditions(LIMITS_OF_SCANS)),
    # A preset of its own, since under all of `extended` it would cost six times the passes.
    "mirroring": Study(
        _conditions([]),
        predictors=(
            *DEFAULT_PREDICTORS,
            *(name + predictors.MIRRORED for name in DEFAULT_PREDICTORS),
        ),
    ),
}
# The conditions that take the place of a preset's own, for photographs.
_OF_CAMERAS = (
    *("noise-0.2", "noise-0.5", "blur-1.0", "blur-3.0", "gamma-0.5", "gamma-2.0"),
    *("light-0.5", "light-0.9", "jpeg-60", "jpeg-30", "jpeg-10"),
)
_FURTHER_OF_CAMERAS = (
    *("noise-0.1", "noise-1.0", "blur-2.0", "blur-5.0", "gamma-0.8", "gamma-1.25"),
    *("light-0.3", "light-0.9-draw2", "light-0.9-draw3", "jpeg-5"),
)
_OF_PHOTOS = {
    PRESETS["clean"].conditions: (),
    PRESETS["standard"].conditions: _OF_CAMERAS,
    PRESETS["quick"].conditions: ("blur-3.0", "light-0.9"),
    PRESETS["extended"].conditions: (*_OF_CAMERAS, *_FURTHER_OF_CAMERAS),
    PRESETS["limits"].conditions: LIMITS_OF_PHOTOS,
}


@dataclass(frozen=True)
class StudyFile(Study):
    """A study file."""

    FORMAT, IS_USER_WRITTEN = "study", True
    preset: Annotated[str, one_of(*PRESETS)] = "standard"
    draws: Mapping[str, _Draws] = field(default_factory=dict)
    # It becomes the task's, and is stored and hashed with that.
    orientation: Annotated[str | None, one_of(AS_STORED, *ORIENTATIONS)] = None


def preset_for(name: str, task: Task) -> Study:
    """The preset of that name, with the conditions that make sense for the task."""
    preset = PRESETS[name]
    if task == preset.task:
        return preset
    names = [c.name for c in preset.conditions if c.suits(task)]
    if task.is_of_photos:
        names = list(_OF_PHOTOS[preset.conditions])
    elif len(task.roles) > 1 and any(c.role for c in preset.conditions):
        names += [f"{MISSING_CHANNEL}-{task.roles[at]}" for at in (0, -1)]
    is_usual = preset.convention == preset.task.convention
    convention = task.convention if is_usual else preset.convention
    return replace(preset, conditions=_conditions(names), convention=convention, task=task)


@dataclass(frozen=True)
class StudyDraft:
    """A preset or a study file, read before the task is settled."""

    source: Path | str
    # None for a preset.
    document: Mapping[str, Any] | None = None
    named_task: Task | None = None

    def for_task(self, task: Task) -> Study:
        """Complete it with the task that `resolve_task` gave."""
        if self.document is None:
            return preset_for(str(self.source), task)
        return study_from_document(self.document, Path(self.source), task)


def read_draft(preset_or_file: PathLike) -> StudyDraft:
    """Read what --study gives. Only a string can name a preset."""
    if isinstance(preset_or_file, str) and preset_or_file in PRESETS:
        return StudyDraft(preset_or_file)
    path = Path(preset_or_file)
    if not path.is_file():
        fix = f"Give --study one of {', '.join(PRESETS)}, or the path of a study file."
        raise InputError(path, "it is neither a preset nor a file.", fix)
    if not (document := read_settings(path, StudyFile)):
        log.warning("%s: it is empty, so the standard study runs.", path)
    return StudyDraft(path, document, task_named_in(document, path))


def load_study(preset_or_file: PathLike, prepared: Task | None = None) -> Study:
    """Read a study whose task no option or cohort has a say in."""
    draft = read_draft(preset_or_file)
    return draft.for_task(tasks.resolve_task(named=draft.named_task, prepared=prepared))


def study_from_document(
    document: Mapping[str, Any], source: Path, task: Task | None = None
) -> Study:
    """Resolve a document that has passed the schema. The preset fills what it lacks.

    Without `task`, it is a stored study, which tells its own.
    """
    task = task or tasks.resolve_task(named=task_named_in(document, source))
    task = oriented(task, document.get("orientation"), source)
    if _is_hash(given := document.get("task")) and tasks.task_hash(task) != given:
        cause = "it names its task by a hash, and the cases have no file of that task."
        fix = f"Put the benchmark's {tasks.TASK_FILE} into the folder of the cases."
        raise InputError(source, cause, fix)
    preset = preset_for(document.get("preset", "standard"), task)
    # A preset's own conditions may need no version 2, and those of the file do.
    version = preset.corruptions_version if preset.is_version_fixed else CORRUPTIONS_VERSION
    merged = {**preset.as_document(), "corruptions_version": version, **document}
    counts = document.get("draws", {}).items()
    draws = [f"{name}-draw{at + 1}" for name, count in counts for at in range(int(count))]
    missing = f"{MISSING_CHANNEL}-"
    by_name = {folded(missing + channel.name): missing + channel.role for channel in task.channels}
    names = (by_name.get(folded(name), name) for name in (*merged["conditions"], *draws))
    chosen = _conditions(names, source)
    for condition in (each for each in chosen if not each.suits(task)):
        cause = f"{condition.name} makes no sense for a task with {in_words(task)}."
        fix = "Leave it out. docs/tasks.md lists what suits each kind of scan."
        raise InputError(source, cause, fix)
    if merged.get("calibration_curves") and len(task.regions) > MOST_REGIONS_WITH_CURVES:
        cause = f"curves of over {MOST_REGIONS_WITH_CURVES} regions would not fit a submission."
        raise InputError(source, cause, "Leave out calibration_curves, or list fewer regions.")
    groups, factors = resolved_factors(merged["groups"], merged.get("factors", {}), source)
    resolved = {
        "conditions": chosen,
        "predictors": predictors.in_order(merged["predictors"]),
        "voxels": None if merged["voxels"] == "all" else merged["voxels"],
        "budgets": sorted({*merged["budgets"], HEADLINE_BUDGET}),
        "groups": groups,
        "factors": factors,
        "task": task,
        "is_version_fixed": preset.is_version_fixed or "corruptions_version" in document,
    }
    return record_of(merged | resolved, Study, source)


def task_named_in(document: Mapping[str, Any], source: Path) -> Task | None:
    """Read the key `task`: a task, the path of its file, or a hash, which alone tells none."""
    if (given := document.get("task")) is None or _is_hash(given):
        return None
    if not isinstance(given, str):
        return tasks.typed_task(given, source)
    return BRATS if given == tasks.DEFAULT_TASK else tasks.read_task(source.parent / given)


def _is_hash(given: Any) -> bool:
    return isinstance(given, str) and bool(re.fullmatch("[0-9a-f]{64}", given))
