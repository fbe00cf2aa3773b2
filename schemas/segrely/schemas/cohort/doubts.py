"""The doubts of `convert`, as warnings that stop whatever would score its cases."""

from contextlib import suppress
from pathlib import Path

from segrely.core.cases.case_files import CaseFiles
from segrely.core.cases.quality import DOUBTFUL_CONVERSIONS, QualityWarning, reference_warnings
from segrely.core.errors import InputError
from segrely.core.image.formats import image_stem
from segrely.schemas.cohort.conversion import LABELS, PICTURE_FILE, grave_warnings
from segrely.schemas.cohort.site_files import accepted_in


def conversion_warnings(folder: Path, reference: Path | None) -> list[QualityWarning]:
    """Warn of the case whose record lies in `folder`, if it is doubtful."""
    with suppress(InputError):  # Another program may have left a file of that name.
        if signs := grave_warnings(folder, reference):
            cause = f"`convert` doubts this case. {' '.join(signs)}"
            fix = f"Look at its {PICTURE_FILE}, mend what is wrong, and convert it again."
            return [QualityWarning(DOUBTFUL_CONVERSIONS, folder, cause, fix)]
    return []


def warnings_without_scans(files: CaseFiles, *, by_folder: bool = True) -> list[QualityWarning]:
    """Check a reference alone. In a converted cohort's folder of labels, its doubts count too."""
    found, path = reference_warnings(files, by_folder=by_folder), files.reference.absolute()
    if path.parent.name == LABELS and (case := image_stem(path.name)):
        raw = path.parents[1]
        # The cohort's site.yaml lies above the folder that was given.
        doubts = conversion_warnings(raw / case, path)
        found += doubts if doubts and DOUBTFUL_CONVERSIONS not in accepted_in(raw) else []
    return found
