"""Checking a reference that is given as a file, and so belongs to no cohort."""

from pathlib import Path

from segrely.core.cases.case_files import CaseFiles
from segrely.core.cases.quality import reference_warnings, refusals
from segrely.core.errors import raise_together


def require_usable_reference(files: CaseFiles, prediction: Path) -> None:
    """The `site.yaml` in its folder, or else in the one above, may accept a finding."""
    path = files.reference
    is_apart = path.absolute().parent != prediction.absolute().parent
    if warnings := reference_warnings(files, by_folder=is_apart):
        # Only now, so that two plain files are scored without a schema's validator.
        from segrely.schemas.cohort import accepted_in

        errors = refusals({path.name: warnings}, accepted_in(*path.absolute().parents[:2]))
        for error in errors:
            error.fix += " For one file, that is read in its folder, or in the one above."
        raise_together(path, errors)
