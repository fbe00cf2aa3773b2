"""The files of a calibration: the voxel counts that it learns from, and `calibration.yaml`."""

import io
import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import yaml
from annotated_types import Ge, Gt, Le, Lt, MinLen

from segrely.core.errors import InputError
from segrely.core.image import probability_codes
from segrely.core.image.probability_codes import LOG_ODDS_STEPS, TABLE_REACH, TABLE_STEPS
from segrely.core.image.volume import Array
from segrely.core.runtime.files import atomic_path
from segrely.core.task.descriptions import task_in_field
from segrely.core.task.task import Task
from segrely.schemas.documents import parse_yaml, record_of, validate
from segrely.schemas.predictors import Predictor
from segrely.schemas.records import Count, Positive, Record, one_of

COUNTS_FILE = "voxel_counts.npz"
UNITS = LOG_ODDS, MM, PIXELS = "log_odds", "mm", "px"
# The rim is what two dilations add to the predicted mask. Together they are the band.
ZONES = FAR, RIM, PREDICTED = range(3)
BAND_DILATION = 2

_CODES, _FIRST_PLACES, _LEVEL_AT = np.unique(
    probability_codes.rounding_table(probability_codes.OF_PROBABILITIES),
    return_index=True,
    return_inverse=True,
)
# A level says how surely the prediction holds a voxel: it is a step in which log-odds are stored
# or, with masks alone, a step of distance from the mask's surface.
# Level 0 is a probability of exactly 0, and `MIDDLE` the first of at least one half.
LEVELS, MIDDLE = len(_CODES), int(np.searchsorted(_CODES, 0))
LEVEL_LOG_ODDS = _CODES / LOG_ODDS_STEPS
LEVEL_BY_BITS = _LEVEL_AT.astype(np.int16)[
    probability_codes.all_codes(np.dtype(np.int16)) // (LOG_ODDS_STEPS // TABLE_STEPS)
    + TABLE_REACH * TABLE_STEPS
]
# One region of one sample. All are 0 where the prediction is missing.
COUNTS_SHAPE = (len(ZONES), 2, LEVELS)

# At step s, an outer mask adds the levels from `MIDDLE` - s on, and an inner mask keeps those from
# `MIDDLE` + s on. At step `STEPS`, they are the whole image and nothing.
STEPS, MM_PER_STEP = LEVELS - MIDDLE, 0.5
MARGINS = {
    LOG_ODDS: _FIRST_PLACES[MIDDLE:] / TABLE_STEPS - TABLE_REACH,
    **dict.fromkeys((MM, PIXELS), np.arange(STEPS) * MM_PER_STEP),
}

_DAMAGE = (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)

CALIBRATION_FILE = "calibration.yaml"
# Whose new patients the guarantees are for: the calibrating site's, those of all pooled sites
# together, or those of a further site that is drawn like them.
GUARANTEES = SITE, MIXTURE, NEW_SITE = "site", "mixture", "new_site"
BOUNDS = OUTER, INNER, VOLUME, DICE = "outer", "inner", "volume", "dice"
TEMPERATURE = "temperature"
# The risk that a guarantee allows by default.
ALPHA = 0.1
# An outer mask of more times the predicted volume is no useful bound.
WIDEST_USEFUL = 10
# A name is kept as one of so many numbers. That hides it only from whoever cannot guess it.
CASE_CHECKS = 2**16
_MOST_BYTES = 2**22
_Share = Annotated[float, Gt(0), Lt(1)]


def unit_of_distances(task: Task) -> str:
    """The unit of margins without probabilities. Half a mm may be many pixels of a photograph."""
    return PIXELS if task.is_of_photos else MM


@dataclass(frozen=True, eq=False)
class VoxelCounts:
    """A cohort's voxels by zone, truth and level, which are read one condition at a time."""

    unit: str
    cases: list[str]
    voxel_mm3: Array
    # From a condition's name to (case, region, *COUNTS_SHAPE).
    under: Callable[[str], Array]


def write_counts(path: Path, counts: VoxelCounts, conditions: Iterable[str]) -> None:
    """As `np.savez_compressed`, but with one condition in memory at a time, and with no date."""
    head = {"unit": counts.unit, "cases": counts.cases, "voxel_mm3": counts.voxel_mm3}
    with atomic_path(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name in (*head, *conditions):
            content = io.BytesIO()
            np.save(content, np.array(head[name]) if name in head else counts.under(name))
            entry = zipfile.ZipInfo(f"{name}.npy")
            archive.writestr(entry, content.getbuffer(), zipfile.ZIP_DEFLATED, 1)


def read_counts(path: Path, cases: Iterable[str], region_count: int) -> VoxelCounts:
    """Open the counts, which must be of the `cases` that the results beside them hold."""

    def damaged(cause: object) -> InputError:
        fix = "Run the command that wrote it again; it keeps finished work."
        return InputError(path, f"it is damaged ({cause}).", fix)

    def read(name: str, *shape: int) -> Array:
        try:
            with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
                array = np.lib.format.read_array(member)
        except _DAMAGE as error:
            raise damaged(error) from error
        if array.shape != shape:
            raise damaged(f"{name} does not fit the results beside it")
        return array

    # A table loses the spaces around a name.
    expected = sorted(set(cases))
    names = [name.strip() for name in read("cases", len(expected)).tolist()]
    unit = str(read("unit"))
    if sorted(names) != expected or unit not in UNITS:
        raise damaged("it is of other cases than the results beside it")
    shape = len(names), region_count, *COUNTS_SHAPE
    return VoxelCounts(unit, names, read("voxel_mm3", len(names)), lambda name: read(name, *shape))


@dataclass(frozen=True)
class Fitted:
    """One fitted number. `value` is None where there is no useful bound, or no temperature."""

    patients: Count
    sites: Count
    value: Annotated[float, Ge(-100), Le(100)] | None


@dataclass(frozen=True)
class RegionCalibration:
    """All that was fitted for one region."""

    temperature: Fitted
    # Margins, in the calibration's unit.
    outer: Fitted
    inner: Fitted
    # Quantiles of the scores in `metrics.recalibration.losses`.
    volume: Fitted
    dice: Fitted
    # The median outer mask, as a multiple of its prediction. Only a site with probabilities has it.
    outer_size: Annotated[float, Ge(0)] | None

    @property
    def unbounded(self) -> list[str]:
        """The bounds that have no useful value."""
        return [name for name in BOUNDS if getattr(self, name).value is None]

    @property
    def is_mostly_one_sided(self) -> bool:
        """Whether most patients with the region lack it in the reference, or in the prediction."""
        return 2 * min(self.outer.patients, self.inner.patients) < self.volume.patients

    def without_volume(self) -> "RegionCalibration":
        """A copy that gives no range of the volume."""
        return replace(self, volume=replace(self.volume, value=None))


@dataclass(frozen=True)
class Threshold:
    """The value that flags a case at one rate of false alarms."""

    false_alarms: _Share
    value: Annotated[float, Ge(0)]


@dataclass(frozen=True)
class Cut:
    """The `rank`-th smallest of the patients' values. None is infinite."""

    rank: Positive
    value: Annotated[float, Ge(0)] | None


@dataclass(frozen=True)
class SignalSummary:
    """A summary of each patient's highest signal on clean scans: among good cases, and all."""

    good_patients: Count
    thresholds: tuple[Threshold, ...]
    patients: Count
    cuts: tuple[Cut, ...]


@dataclass(frozen=True)
class BaselineCase:
    """A labelled case's signal, None if infinite, and a check of its name to know it again by."""

    # None where `signal` is only an upper bound.
    check: Annotated[int, Ge(0), Lt(CASE_CHECKS)] | None
    signal: Annotated[float, Ge(0)] | None
    # It is for one case of each patient.
    is_ranked: bool


@dataclass(frozen=True)
class SignalBaseline:
    """The signals among which the running test for drift ranks new patients'."""

    signal: Annotated[str, one_of("disagreement", "uncertainty", "member_dice")]
    cases: tuple[BaselineCase, ...]

    @property
    def is_exact(self) -> bool:
        """Whether it has the signals themselves, and not upper bounds."""
        return all(case.check is not None for case in self.cases)


@dataclass(frozen=True)
class StabilitySummary:
    """A summary of each patient's least stable case, by its mean Dice with its clean mask."""

    conditions: Annotated[tuple[str, ...], MinLen(1)]
    patients: Positive
    # A case below one is unstable.
    thresholds: tuple[Threshold, ...]
    cuts: Annotated[tuple[Cut, ...], MinLen(1)]

    @property
    def median(self) -> float | None:
        """The patients' median, or the lower one where there are two."""
        return next((c.value for c in self.cuts if c.rank == (self.patients + 1) // 2), None)


@dataclass(frozen=True)
class Baseline:
    """How stable the calibration's own patients are under corruptions."""

    corruptions_version: Positive
    # None where each case has random patterns of its own, so that any seed is as hard.
    seed: Count | None
    # The first is of all the conditions together.
    summaries: Annotated[tuple[StabilitySummary, ...], MinLen(1)]


@dataclass(frozen=True)
class Calibration(Record):
    """calibration.yaml: temperatures, and the margins and ranges that carry a guarantee."""

    FORMAT = "calibration"
    LATER = ("stability", "volumes_where_present", "eight_bit_maps", "monitoring")
    # The guarantees, in words.
    about: tuple[str, ...]
    segrely_version: str
    guarantee: Annotated[str, one_of(*GUARANTEES)]
    alpha: _Share
    patients: Positive
    sites: Positive
    synthetic: bool
    conditions: tuple[str, ...]
    # Empty for BraTS.
    task: dict[str, Any]
    predictor: Predictor
    # As in `provenance.json`. That of a pool has a check of the weights in place of their hashes.
    inference: dict[str, Any] | None
    unit: Annotated[str, one_of(*UNITS)]
    regions: Annotated[Mapping[str, RegionCalibration], MinLen(1)]
    good_dice: Annotated[float, Ge(0), Le(1)]
    signals: Mapping[str, SignalSummary]
    stability: Baseline | None = None
    # Without it, the volumes' ranges were fitted on patients in whom both masks are empty too.
    volumes_where_present: bool = False
    # Margins and thresholds hold only for maps that are rounded as those of the fit were.
    eight_bit_maps: bool = False
    monitoring: SignalBaseline | None = None

    def as_document(self) -> dict[str, Any]:
        """The calibration as JSON's types, of version 3 only if it has `monitoring`."""
        return super().as_document() | ({"format_version": 3} if self.monitoring else {})

    @cached_property
    def fitted_task(self) -> Task:
        """The task that `task` describes."""
        return task_in_field(self.task, CALIBRATION_FILE)

    def volume_risk(self, region: str) -> float:
        """The share of new patients with the region whose volume may lie beyond its range."""
        own, alpha = self.regions[region], Fraction(str(self.alpha))
        if self.volumes_where_present:
            return self.alpha
        # All the misses that the fit allowed fall on those who have the region.
        allowed = alpha * (own.volume.patients + own.volume.sites)
        allowed = Fraction(math.floor(allowed)) if self.guarantee == SITE else allowed
        present = max(own.outer.patients, own.inner.patients) + own.volume.sites
        return max(self.alpha, min(float(allowed / max(present, 1)), 1.0))


def require_risk(alpha: float) -> None:
    """Refuse an --alpha that is not between 0 and 1."""
    if not 0 < alpha < 1:
        raise InputError("--alpha", f"{alpha} is no share.", "Give one such as 0.1.")


def calibration_text(calibration: Calibration) -> str:
    """The text of calibration.yaml, with its guarantees in words first."""
    document = validate(calibration.as_document(), Calibration.FORMAT, CALIBRATION_FILE)
    sentences = yaml.safe_dump({"about": document.pop("about")}, width=100)
    return sentences + yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=100)


def holds_calibration(path: Path) -> bool:
    """Whether it is a file, or a folder with a calibration.yaml."""
    return path.is_file() or (path / CALIBRATION_FILE).exists()


def read_calibration(path: Path) -> Calibration:
    """Read and check a calibration. `path` is the file, or its folder."""
    file = path / CALIBRATION_FILE if path.is_dir() else path
    document = parse_yaml(file, _MOST_BYTES) if file.is_file() else None
    if not isinstance(document, dict) or "guarantee" not in document:
        fix = "Give the --out of `segrely calibrate`, or a calibration that `segrely pool` wrote."
        raise InputError(path, f"it is no {CALIBRATION_FILE}, nor a folder with one.", fix)
    calibration = record_of(validate(document, Calibration.FORMAT, file), Calibration, file)
    is_whole = calibration.regions.keys() == set(task_in_field(calibration.task, file).regions)
    summaries = calibration.stability.summaries if calibration.stability else ()
    fits = [*map(_is_possible, calibration.regions.values()), *map(_is_ordered, summaries)]
    if not is_whole or not all(fits):
        cause = "it is damaged: it lacks a region of its task, or has a value that no fit gives."
        raise InputError(file, cause, "Calibrate again, and keep the file as it is written.")
    # A range that may miss twice as often as it promises is none.
    most = min(2 * calibration.alpha, (1 + calibration.alpha) / 2)
    regions = {
        name: own.without_volume() if calibration.volume_risk(name) > most else own
        for name, own in calibration.regions.items()
    }
    return replace(calibration, regions=regions)


def _is_possible(region: RegionCalibration) -> bool:
    lowest = min(each.value or 0 for each in (region.outer, region.inner, region.volume))
    return lowest >= 0 and (region.temperature.value is None or region.temperature.value > 0)


def _is_ordered(summary: StabilitySummary) -> bool:
    ranks = [cut.rank for cut in summary.cuts]
    values = [math.inf if cut.value is None else cut.value for cut in summary.cuts]
    is_rising = ranks == sorted(set(ranks)) and values == sorted(values)
    highest = max([*values, *(each.value for each in summary.thresholds)])
    return is_rising and ranks[-1] <= summary.patients and highest <= 1
