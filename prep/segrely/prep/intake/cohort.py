"""Checking a raw cohort before any long work starts, and loading its cases."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from segrely.core.cases import case_files, quality
from segrely.core.cases.case_files import DEFAULT_POPULATION, REFERENCE, CaseFiles
from segrely.core.cases.field_of_view import read_field_of_view, within
from segrely.core.cases.quality import EVIDENT, Z_SCORED_SCANS, QualityWarning, how_to_accept
from segrely.core.cases.scans import largest_voxel_count, read_scans
from segrely.core.errors import InputError, collect_errors, listed, raise_together
from segrely.core.image.foreground import CroppedScans, cropped
from segrely.core.image.volume import Volume
from segrely.core.runtime.workers import map_cases, worker_count
from segrely.core.task.labels import log_schemes, read_further_rater, read_reference
from segrely.core.task.schemes import OtherSchemeError, Scheme, UndecidedSchemeError, scheme_under
from segrely.core.task.task import LabelVolume, Task
from segrely.prep.corruptions.corrupter import require_slices
from segrely.prep.intake.inspection import Inspection, inspect_case, repeated_scans
from segrely.prep.intake.search import References, find_cases
from segrely.schemas.cohort.doubts import warnings_without_scans
from segrely.schemas.cohort.patients import folders_above
from segrely.schemas.cohort.site_files import CaseInfo, Site, read_cohort, read_site
from segrely.schemas.conditions import FLOOR_KINDS, SHARED_DRAWS
from segrely.schemas.study import Study

_OR_SKIP = "leave the bad cases out with --skip-bad (`skip_bad: true` in site.yaml)."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RawCohort:
    """Where a site's cases lie, and how to read them. `labels` holds the references, if apart."""

    root: Path
    labels: Path | None = None
    scheme: Scheme | None = None
    skip_bad: bool = False
    task: Task = field(kw_only=True)

    @property
    def roots(self) -> list[Path]:
        """The folder of the scans, and any other of the references."""
        return [self.root, self.labels] if self.labels else [self.root]


@dataclass(frozen=True, eq=False)
class Case:
    """A case in memory, in LPS order and the task's labels."""

    scans: tuple[Volume, ...]
    crop: CroppedScans
    reference: LabelVolume
    # By their numbers.
    further_raters: Mapping[int, LabelVolume] = field(default_factory=dict)


@dataclass(frozen=True)
class RawCase:
    """A case that is found and checked, but not in memory."""

    files: CaseFiles
    info: CaseInfo
    scheme: Scheme | None
    # Of the voxels and grids that `load` gives, so also of the scheme and the channels' order.
    fingerprint: str = ""

    def load(self) -> Case:
        """Read the case. One of an unlabelled cohort gets an empty reference."""
        scans = read_scans(self.files)
        if REFERENCE not in self.files.paths:
            grid = scans[0].grid
            return Case(scans, cropped(scans), LabelVolume(np.zeros(grid.shape, np.uint8), grid))
        reference, scheme = read_reference(self.files.reference, self.scheme)
        view = read_field_of_view(self.files)
        reference = within(replace(reference, grid=reference.grid.measured_as(scans[0].grid)), view)
        paths = self.files.further_raters
        further = {n: within(read_further_rater(path, scheme), view) for n, path in paths.items()}
        return Case(scans, cropped(scans), reference, further)


@dataclass(frozen=True)
class Findings:
    """All that is known of a raw cohort once its voxels are read."""

    cohort: RawCohort
    site: Site
    good: list[RawCase]
    inspections: dict[str, Inspection]
    # The problems of each bad case, by its name.
    bad: dict[str, list[InputError]]
    # Those that leaving out cases would not mend.
    general: list[InputError]

    @property
    def doubtful_cases(self) -> int:
        """The number of good cases that have a warning."""
        return sum(bool(self.inspections[case.info.case].warnings) for case in self.good)

    def accept(self) -> list[RawCase]:
        """Give the good cases. A bad one is refused, or skipped with a warning."""
        problems = [problem for problems in self.bad.values() for problem in problems]
        if self.general or not self.good:
            raise_together(self.cohort.root, [*self.general, *problems])
        if problems and not (self.cohort.skip_bad or self.site.skip_bad):
            if len(problems) == 1:
                (only,) = problems
                raise InputError(only.source, only.cause, f"{only.fix} Or {_OR_SKIP}")
            raise_together(self.cohort.root, problems, f"Mend them and run again, or {_OR_SKIP}")
        for name, reasons in self.bad.items():
            log.warning("Case %s is skipped. %s", name, "\n".join(map(str, reasons)))
        return self.good

    def require_one_meaning(self, study: Study) -> None:
        """Refuse scans that the study's hash does not tie to one set of corrupted voxels."""
        for case in (case for case in self.good if self.inspections[case.info.case].is_flat):
            require_slices(study.conditions, case.files.scans[0])
        cases = [case for case in self.good if self.inspections[case.info.case].has_floor]
        kinds = [kind for kind in FLOOR_KINDS if any(c.kind == kind for c in study.conditions)]
        is_ambiguous = study.corruptions_version == SHARED_DRAWS and study.task.is_skull_stripped
        if cases and kinds and is_ambiguous and Z_SCORED_SCANS not in self.site.accept:
            or_version_2 = " Or use a new folder, and a study file with `corruptions_version: 2`."
            or_version_2 *= study.shares_patterns
            raise InputError(
                cases[0].files.scans[0].parent,
                f"the scans of {listed([case.info.case for case in cases])} centre on 0, as "
                "z-scored ones do. In version 1 of the corruptions, two sets of voxels exist "
                f"for such scans under {', '.join(kinds)}, with the same hash, so `pool` could "
                "not keep the results apart.",
                f"Give the scans as they were before normalising.{or_version_2}"
                " Or go on, if you will pool with no older results of z-scored scans. "
                + how_to_accept([Z_SCORED_SCANS], self.site.accept),
            )


def examine_cohort(
    cohort: RawCohort, workers: int | None, references: References = "needed"
) -> Findings:
    """Find the cases and read them all. Warnings are logged, or stop the run."""
    raw, labels, roots, task = cohort.root, cohort.labels, cohort.roots, cohort.task
    site, scheme = Site(), scheme_under(task, cohort.scheme)
    general: list[InputError] = []
    with collect_errors(general):
        site = read_site(*roots, task=task, needs_scheme=not scheme and references != "unread")
    try:
        found = find_cases(raw, task, references=references, labels=labels, patterns=site.patterns)
    except InputError:
        # The site's patterns may have been all that was missing.
        raise_together(raw, general)
        raise
    if sample := next((c for c in found.cases if case_files.is_sample_name(c.name)), None):
        fix = "Give the raw cases alone, or use `predict` and `evaluate`."
        raise InputError(next(iter(sample.paths.values())).parent, "it is already prepared.", fix)
    general += found.unmatched.dead_links
    infos: dict[str, CaseInfo] = {}
    # Without references no lesion is scored, so the site need not be told of the rule.
    is_scored = any(REFERENCE in files.paths for files in found.cases) or not task.has_populations
    population = site.population or (None if is_scored else DEFAULT_POPULATION)
    names = [files.name for files in found.cases]
    with collect_errors(general):
        above = folders_above(found.cases, raw)
        infos = {i.case: i for i in read_cohort(roots, names, task, population, site.accept, above)}
    inspections = _inspect_all(found.cases, scheme or site.scheme, workers)
    problems = {name: found.problems[name] + each.problems for name, each in inspections.items()}
    whole = [files for files in found.cases if not problems[files.name]]
    for name, repeated in repeated_scans(whole, inspections).items():
        problems[name].append(repeated)
    of_schemes = _problems_of_schemes(inspections, is_declared=bool(scheme or site.scheme))
    bad = {name: [p for p in own if p not in of_schemes] for name, own in problems.items() if own}
    for name, problem in found.unmatched.unconverted.items():
        bad.setdefault(name, []).append(problem)
    warnings = {name: each.warnings for name, each in inspections.items() if name not in bad}
    if cohort.skip_bad or site.skip_bad:
        bad |= _evidently_bad(warnings, site.accept)
    warnings = {name: own for name, own in warnings.items() if name not in bad}
    general += review_warnings(warnings, site.accept, may_skip=True)
    good = [
        RawCase(files, infos[name], inspections[name].scheme, inspections[name].fingerprint)
        for files in found.cases
        if (name := files.name) in infos and name not in bad
    ]
    if lacking := Counter(v for case in good for v in inspections[case.info.case].unlabelled):
        counts = [f"{task.labels[v]} in {n} of {len(good)}" for v, n in lacking.most_common()]
        log.warning("Not contoured, and so not scored: %s.", listed(counts))
    if task.has_schemes and (schemes := [e.scheme for e in inspections.values() if e.scheme]):
        log_schemes(schemes)
    return Findings(cohort, site, good, inspections, bad, [*general, *of_schemes])


def review_warnings(
    by_case: Mapping[str, Sequence[QualityWarning]],
    accepted: Collection[str],
    *,
    may_skip: bool = False,
) -> list[InputError]:
    """Log all warnings, and return the errors of those that stop the run."""
    for warning in (warning for own in by_case.values() for warning in own):
        log.warning("%s", warning.error())
    return quality.refusals(by_case, accepted, may_skip=may_skip)


def warnings_of_references(
    cases: Sequence[CaseFiles], scheme: Scheme | None, workers: int | None
) -> dict[str, list[QualityWarning]]:
    """List each case's warnings. Scans beside a reference are taken for those a model saw."""
    whole = [files for files in cases if files.has_scans]
    inspections = _inspect_all(whole, scheme, workers) if whole else {}
    return {
        c.name: inspections[c.name].warnings if c.has_scans else warnings_without_scans(c)
        for c in cases
    }


def _evidently_bad(
    by_case: Mapping[str, Sequence[QualityWarning]], accepted: Collection[str]
) -> dict[str, list[InputError]]:
    """Pick the cases to skip. Never by a guess: that would keep those whose fault went unseen."""
    kinds = set(EVIDENT) - set(accepted)
    found = {name: [w for w in own if w.kind in kinds] for name, own in by_case.items()}
    way_on = how_to_accept(kinds & {w.kind for own in found.values() for w in own}, accepted)
    return {name: [w.error(way_on) for w in own] for name, own in found.items() if own}


def _inspect_all(
    cases: Sequence[CaseFiles], scheme: Scheme | None, workers: int | None
) -> dict[str, Inspection]:
    workers = worker_count(workers, largest_voxel_count(cases))
    found = map_cases("Checking", lambda files: inspect_case(files, scheme), cases, workers)
    return {files.name: each for files, each in zip(cases, found, strict=True)}


def _problems_of_schemes(
    inspections: dict[str, Inspection], *, is_declared: bool
) -> dict[InputError, None]:
    """Pick the problems that no skipping mends: it would keep just the cases that lack a label."""
    problems = [problem for each in inspections.values() for problem in each.problems]
    others = [problem for problem in problems if isinstance(problem, OtherSchemeError)]
    undecided = [problem for problem in problems if isinstance(problem, UndecidedSchemeError)]
    # One misfit refutes a guess from names. The site's own word holds until most cases misfit.
    is_refuted = not is_declared or 2 * len(others) > len(inspections)
    return dict.fromkeys([*undecided, *(others if is_refuted else [])])
