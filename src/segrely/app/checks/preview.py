"""The `preview` command: one case under every condition."""

from pathlib import Path

from segrely.app.origins import mark
from segrely.core.cases.scans import check_grids
from segrely.core.errors import InputError
from segrely.core.runtime.files import write_atomically
from segrely.core.runtime.outputs import output_file
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.resuming import Origin
from segrely.core.task.schemes import scheme_under
from segrely.prep.corruptions.corrupter import Corrupter, require_current_version
from segrely.prep.intake.cohort import RawCase, RawCohort
from segrely.prep.intake.search import find_cases
from segrely.report.common.drawing import saved
from segrely.report.viewer.slices import PhotoViewpoint, Viewpoint, preview_figure
from segrely.schemas.cohort.site_files import case_info, read_site
from segrely.schemas.study import Study


def preview_case(cohort: RawCohort, out: Path, study: Study, name: str | None) -> Path:
    """Draw a case into `out`, which is a PNG or PDF file, or a folder for `preview.png`."""
    require_current_version(study)
    path = out if out.suffix.lower() in (".png", ".pdf") else out / "preview.png"
    raw, site = cohort.root, read_site(*cohort.roots, task=study.task)
    found = find_cases(
        raw, study.task, references="optional", labels=cohort.labels, patterns=site.patterns
    )
    cases = {case.name: case for case in found.complete_cases()}
    name = name or min(cases)
    if name not in cases:
        raise InputError(raw, f"it has no case {name!r}.", f"Give one such as {min(cases)}.")
    check_grids(cases[name])
    marks = {str(number): mark(paths=[scan]) for number, scan in enumerate(cases[name].scans)}
    saving = output_file(path, Origin({name: marks}))
    scheme = scheme_under(study.task, cohort.scheme) or site.scheme
    case = RawCase(cases[name], case_info({"case": name}, raw, study.task, {}), scheme).load()
    task, pictures = study.task, {}
    viewpoint = (
        PhotoViewpoint(case.crop, task)
        if task.is_of_photos
        else Viewpoint(case.crop, case.reference, task)
    )
    corrupter = Corrupter.for_study(case.scans, case.crop, study)
    with Progress("Drawing", len(study.conditions), "conditions") as progress:
        for condition in progress.counting(study.conditions):
            scans, strength = corrupter.on_grid(condition)
            pictures[condition.name] = viewpoint.picture(scans), strength.change
    figure = preview_figure(name, pictures, viewpoint.legend)
    picture = saved(figure, path.suffix[1:].lower(), dpi=130)
    with saving:
        write_atomically(path, picture)
    return path
