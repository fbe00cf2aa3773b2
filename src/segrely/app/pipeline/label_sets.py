"""What `evaluate` scores against: prepared labels, or a plain folder of references."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse

from segrely.core.cases.case_files import FIELD_OF_VIEW, CaseFiles, is_sample_name
from segrely.core.cases.field_of_view import read_field_of_view, within
from segrely.core.cases.scans import check_grids, checksum_of, read_scans
from segrely.core.errors import InputError, raise_together
from segrely.core.image.boxes import Crop
from segrely.core.image.foreground import CroppedScans, cropped, field_of_view_of
from segrely.core.image.formats import read_volume
from segrely.core.image.headers import require_same_grid
from segrely.core.image.volume import Array
from segrely.core.task.datasets import description_of
from segrely.core.task.labels import read_further_rater
from segrely.core.task.raters import RaterMask
from segrely.core.task.schemes import BRATS2023, Scheme, scheme_of_task, scheme_under
from segrely.core.task.task import LabelVolume, Task
from segrely.core.task.unlabelled import list_beside
from segrely.metrics.case.records import GroundTruth
from segrely.prep.intake.cohort import review_warnings, warnings_of_references
from segrely.prep.intake.search import find_cases
from segrely.prep.samples import display_scans, scored_foreground, version_1_names
from segrely.schemas import prepared
from segrely.schemas.cohort.patients import folders_above
from segrely.schemas.cohort.site_files import CaseInfo, Site, read_cohort, read_site
from segrely.schemas.conditions import CLEAN, SHARED_DRAWS
from segrely.schemas.predictions.folder import PredictionFolder
from segrely.schemas.prepared import Sample, Strength
from segrely.schemas.study import Study, preset_for

_NUMBERED = "its masks were made for a site with numbered samples"
_OR_PREDICT = "Or run `segrely predict` on the new site, into a new folder."
_SAMPLED_MM = 3.0
# A mask is of its case from this Dice on, and of another that it fits better by as much.
_FITTING_DICE = 0.25

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelledCase:
    """A case's reference and samples, and how to read the rest of its ground truth."""

    info: CaseInfo
    reference: Path
    samples: Sequence[Sample]
    # All that `read_truth` may read, and the reference.
    files: Sequence[Path]
    # Takes the reference and its scheme.
    read_truth: Callable[[LabelVolume, Scheme], GroundTruth]
    # The numbers of the further raters, which the contents of their files do not tell.
    raters: Sequence[int] = ()


@dataclass(frozen=True)
class LabelSet:
    """The labelled cases of a site, with the study that they are scored by."""

    study: Study
    site: Site
    cases: Sequence[LabelledCase]
    skipped_cases: int = 0
    doubtful_cases: int = 0
    has_cavities: bool = False


def open_labels(
    folder: Path, study: Study | None, scheme: Scheme | None, task: Task, workers: int | None = None
) -> LabelSet:
    """Open prepared labels in or below `folder`, or else its plain references."""
    if labels := _prepared_in(folder):
        if scheme not in (None, BRATS2023):
            log.warning(
                "--scheme is ignored: prepared labels are in the task's own, such as brats2023."
            )
        return _prepared_labels(labels, study, task)
    return _plain_references(folder, study or preset_for("clean", task), scheme, workers)


def prepared_task(folder: Path) -> Task | None:
    """Read the task of the prepared labels in or below `folder`, if it has any."""
    labels = _prepared_in(folder)
    return prepared.read_index(labels)[0].study.task if labels else None


def _prepared_in(folder: Path) -> Path | None:
    return next(filter(prepared.is_prepared, (folder, folder / prepared.LABELS)), None)


def _prepared_labels(labels: Path, study: Study | None, task: Task) -> LabelSet:
    preparation, cases = prepared.read_index(labels)
    return LabelSet(
        preparation.require_for(study or replace(preparation.study, task=task), labels),
        Site(scheme_of_task(task), **preparation.site),
        [_prepared_case(labels, samples, task) for samples in cases],
        preparation.skipped_cases,
        preparation.doubtful_cases,
        prepared.has_cavities(labels),
    )


def _prepared_case(labels: Path, samples: Sequence[Sample], task: Task) -> LabelledCase:
    clean = samples[0].name
    path = prepared.reference_path(labels, clean)
    foreground = prepared.foreground_path(labels, clean)
    rated = prepared.raters_of(labels, clean)
    displays = {c.role: prepared.display_path(labels, clean, c.role) for c in task.displayed}

    def read_truth(reference: LabelVolume, scheme: Scheme) -> GroundTruth:
        found = {p: read_volume(p) for p in (foreground, *displays.values()) if p.exists()}
        further = {number: read_further_rater(each, scheme) for number, each in rated.items()}
        for other, volume in (found | {rated[n]: own for n, own in further.items()}).items():
            require_same_grid(other, volume.grid, path, reference.grid)
        crops = {other: Crop(volume.stored).trimmed() for other, volume in found.items()}
        mask = crops.get(foreground)
        return replace(
            ground_truth(reference, further, None, task),
            foreground=None if mask is None else Crop(mask.values != 0, mask.origin),
            display={channel: crops[each] for channel, each in displays.items() if each in crops},
            all_scans=partial(_scans_beside, labels, samples[0], task),
        )

    files = [path, foreground, *rated.values(), *displays.values()]
    return LabelledCase(samples[0].info, path, samples, files, read_truth, [*rated])


def _scans_beside(labels: Path, clean: Sample, task: Task) -> dict[str, Crop]:
    """Read all scans for the viewer, if the site's data are at hand. Labels hold only two."""
    data = labels.absolute().parent / prepared.DATA
    paths = {role: prepared.scan_path(data, clean.name, role) for role in task.roles}
    try:
        scans = read_scans(CaseFiles(clean.name, paths, task=task))
    except (InputError, OSError):  # No score needs them, and the viewer names what it lacks.
        return {}
    if checksum_of(scans) != clean.checksum:
        return {}
    return display_scans(cropped(scans), task, every_channel=True)


def _plain_references(
    folder: Path, study: Study, scheme: Scheme | None, workers: int | None
) -> LabelSet:
    site = read_site(folder, task=study.task, needs_scheme=scheme is None)
    search = find_cases(folder, study.task, references="alone", patterns=site.patterns)
    found = search.complete_cases()
    names = [files.name for files in found]
    above = folders_above(found, folder)
    infos = read_cohort(
        [folder], names, study.task, site.population, site.accept, above, are_labelled=True
    )
    cases = [
        LabelledCase(
            info,
            files.reference,
            [Sample(files.name, CLEAN, info, Strength(), checksum=None)],
            [*files.paths.values(), *_beside(files.reference)],
            partial(_truth_from_raw, files),
            [*files.further_raters],
        )
        for files, info in zip(found, infos, strict=True)
    ]
    site = replace(site, scheme=scheme_under(study.task, scheme) or site.scheme)
    study = replace(study, conditions=(CLEAN,))
    warnings = warnings_of_references(found, site.scheme, workers)
    raise_together(folder, review_warnings(warnings, site.accept))
    warned_of = sum(map(bool, warnings.values()))
    has_cavity = site.scheme and site.scheme.has_cavity
    return LabelSet(study, site, cases, doubtful_cases=warned_of, has_cavities=bool(has_cavity))


def _beside(reference: Path) -> list[Path]:
    """The files that tell how a reference is read."""
    paths = description_of(reference.parent), list_beside(reference)
    return [path for path in paths if path and path.exists()]


def _truth_from_raw(files: CaseFiles, reference: LabelVolume, scheme: Scheme) -> GroundTruth:
    rated = files.further_raters
    if files.has_scans or rated or FIELD_OF_VIEW in files.paths:
        check_grids(files)
    view = read_field_of_view(files)
    further = {n: within(read_further_rater(path, scheme), view) for n, path in rated.items()}
    scans = cropped(read_scans(files)) if files.has_scans else None
    truth = ground_truth(within(reference, view), further, scans, files.task)
    if files.task.is_of_photos:
        return replace(truth, foreground=view or field_of_view_of(reference))
    return truth


def ground_truth(
    reference: LabelVolume,
    further_raters: Mapping[int, LabelVolume],
    scans: CroppedScans | None,
    task: Task,
) -> GroundTruth:
    """Gather what a case's predictions are judged by, from its volumes."""
    return GroundTruth(
        Crop(reference.stored).trimmed(),
        reference.grid.measured_as(scans.grid) if scans else reference.grid,
        scored_foreground(scans, task) if scans else None,
        display_scans(scans, task) if scans else {},
        {number: RaterMask.of(mask) for number, mask in further_raters.items()},
        reference.ignored,
        partial(display_scans, scans, task, every_channel=True) if scans else dict,
        reference.unlabelled,
    )


def named_as_predicted(labels: LabelSet, folder: PredictionFolder, source: Path) -> LabelSet:
    """Give the samples their numbered names of format version 1, if the masks have those.

    A site that was deleted can so be prepared anew, and still pair with its predictions.
    """
    written, study = set(filter(is_sample_name, folder.masks)), labels.study
    samples = [sample for case in labels.cases for sample in case.samples]
    if not written or samples[0].checksum is None or written & {s.name for s in samples}:
        return labels
    first_version = study.in_version(SHARED_DRAWS)
    names = version_1_names(len(labels.cases), first_version)
    if not written <= {name for row in names for name in row}:
        # Such names count up, and share their last digits.
        if len(written) > 1 and len({name[-3:] for name in written}) == 1:
            raise InputError(
                source,
                f"{_NUMBERED}, with another study or another number of cases than these labels.",
                "Prepare exactly those cases in a new folder, with that study and the line "
                f"`corruptions_version: 1` in its file. {_OR_PREDICT}",
            )
        return labels
    if first_version != study:
        raise InputError(
            source,
            f"{_NUMBERED}, with version 1 of the corruptions. These labels have version "
            f"{study.corruptions_version}.",
            "Prepare the cohort in a new folder, with the line `corruptions_version: 1` in the "
            f"study file (under `preset: NAME` for a preset), and give those labels. {_OR_PREDICT}",
        )
    cases = [
        replace(case, samples=[replace(s, name=n) for s, n in zip(case.samples, row, strict=True)])
        for case, row in zip(labels.cases, names, strict=True)
    ]
    # Every cohort of one size had these names. A manifest's checksums tell them apart later.
    if folder.inference is None and not _fit_their_cases(cases, folder):
        raise InputError(
            source,
            f"{_NUMBERED}, whose names do not tell the case, and they do not fit these references.",
            f"Prepare exactly the cases of that site, under the same names. {_OR_PREDICT}",
        )
    return replace(labels, cases=cases)


def _fit_their_cases(cases: Sequence[LabelledCase], folder: PredictionFolder) -> bool:
    """Whether most clean masks overlap their own reference, and none fits another far better."""
    masks = [_voxels(folder.masks.get(case.samples[0].name)) for case in cases]
    both = [*masks, *(_voxels(case.reference) for case in cases)]
    sizes, count = np.array([len(voxels) for voxels in both]), len(cases)
    columns = np.unique(np.concatenate(both), return_inverse=True)[1]
    if not sizes[:count].any():
        return False
    table = sparse.csr_array((np.ones(len(columns)), columns, np.r_[0, sizes.cumsum()]))
    shared = (table[:count] @ table[count:].T).toarray()
    dice = 2 * shared / np.add.outer(sizes[:count], sizes[count:]).clip(min=1)
    own, best = dice.diagonal(), dice.max(axis=1)
    fits = (own >= _FITTING_DICE) & (own == best)
    is_anothers = (best >= 2 * _FITTING_DICE) & (best > own + _FITTING_DICE)
    return bool(2 * fits.sum() > np.count_nonzero(sizes[:count]) and not is_anothers.any())


def _voxels(path: Path | None) -> Array:
    """Number each labelled voxel of a coarse lattice. A missing or damaged mask has none."""
    with suppress(InputError):
        if path:
            mask = read_volume(path).reoriented("LPS")
            steps = (max(round(_SAMPLED_MM / mm), 1) for mm in mask.grid.spacing_mm)
            i, j, k = np.nonzero(mask.stored[tuple(slice(None, None, step) for step in steps)])
            return np.asarray((i << 40) + (j << 20) + k)
    return np.zeros(0, np.int64)
