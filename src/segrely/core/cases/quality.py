"""Findings that stop a run until the site accepts them, and those that a mask's file shows."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from segrely.core.cases.case_files import CaseFiles
from segrely.core.cases.field_of_view import seems_a_field_of_view
from segrely.core.errors import InputError, listed
from segrely.core.image.formats import image_stem, read_grid
from segrely.core.image.headers import CORRECT_UNITS, odd_voxel_size

# Inferred from the voxels, so a lone case may be a false alarm.
SWAPPED_SCANS, SKULL = "swapped_scans", "skull"
MISPLACED_REFERENCES, BINARY_REFERENCES = "misplaced_references", "binary_references"
LARGE_REFERENCES, DISCORDANT_RATERS = "large_references", "discordant_raters"
INFERRED = (
    *(SWAPPED_SCANS, SKULL, MISPLACED_REFERENCES, BINARY_REFERENCES, LARGE_REFERENCES),
    DISCORDANT_RATERS,
)
# It stops no run, since such a mask is left out.
COPIED_RATERS = "copied_raters"
# Read from a name, a header or the scale of the values, so one case is enough.
AUTOMATIC_REFERENCES, VOXEL_SIZE, ORIENTATION = "automatic_references", "voxel_size", "orientation"
DOUBTFUL_CONVERSIONS, SCAN_KIND = "doubtful_conversions", "scan_kind"
EVIDENT = (AUTOMATIC_REFERENCES, VOXEL_SIZE, ORIENTATION, DOUBTFUL_CONVERSIONS, SCAN_KIND)
Z_SCORED_SCANS, DATED_NAMES, OTHER_NAMES = "z_scored_scans", "dated_names", "other_task_names"
REPEATED_IDS, UNREAD_FIELD_OF_VIEW = "repeated_ids", "unread_field_of_view"
# What `accept` in site.yaml may list.
ACCEPTABLE = (
    *(*INFERRED, *EVIDENT),
    *(Z_SCORED_SCANS, DATED_NAMES, REPEATED_IDS, OTHER_NAMES, UNREAD_FIELD_OF_VIEW),
)

_OF_A_MODEL = r"automat(ed|ic)|pred(s|icted|ictions?)?"
_TOOLS = r"glistrboost|deepbratumia|hd.?glio"
_AUTOMATIC_NAME = rf"(?<!semi)[-_. ]({_OF_A_MODEL}|auto(seg)?|nn.?unet|{_TOOLS})(?![a-z])"
# The whole name of a file or a folder.
_AUTOMATIC_ALONE = (
    rf"({_OF_A_MODEL})|({_OF_A_MODEL}|auto)[-_ ]?(segm?|segmentation|mask|label)s?|({_TOOLS}).*"
)
_BY_A_RATER = r"(?<!un)(corrected|revised|edited|reviewed)|manual"
# `segrely predict` and nnU-Net leave these beside their masks.
OWN_MANIFEST, NNUNET_ARGUMENTS = "maps/manifest.json", "predict_from_raw_data_args.json"
# `segrely apply` writes these folders, and that file beside them.
_BOUNDS, _RANGES = ("inner", "outer", "calibrated"), "ranges.csv"
_SEEMS_A_FIELD_OF_VIEW = (
    "this reference is one solid shape that spans the image, so it seems to be the field of view.",
    "Call the folder of fields of view fov/, and that of the references labels/. Or give both as "
    "`fov` and `seg` under `patterns` in site.yaml.",
)


@dataclass(frozen=True)
class QualityWarning:
    """A sign that a file is not what it should be. Only an `ACCEPTABLE` kind stops a run."""

    kind: str
    source: Path
    cause: str
    fix: str

    def error(self, way_on: str = "") -> InputError:
        """The warning as a stop, with `way_on` after its fix."""
        return InputError(self.source, self.cause, f"{self.fix} {way_on}".rstrip())


def how_to_accept(kinds: Iterable[str], accepted: Iterable[str] = ()) -> str:
    """Advise the line of site.yaml that accepts `kinds`, and keeps what is `accepted` already."""
    line = ", ".join(sorted({*kinds, *accepted}))
    return f"If you mean it, put the line `accept: [{line}]` in the cohort's site.yaml."


def refusals(
    by_case: Mapping[str, Sequence[QualityWarning]],
    accepted: Collection[str],
    *,
    may_skip: bool = False,
) -> list[InputError]:
    """An error for each kind that stops the run. `by_case` has every case, warned of or not."""
    stopping = {}
    for kind in (kind for kind in (*INFERRED, *EVIDENT) if kind not in accepted):
        found = {case: each for case, own in by_case.items() for each in own if each.kind == kind}
        is_common = 2 * len(found) > len(by_case) or len(found) >= max(3, len(by_case) / 4)
        if found and (kind in EVIDENT or is_common):
            stopping[kind] = found
    errors = []
    for kind, found in stopping.items():
        first = next(iter(found.values()))
        share = f" That holds for {len(found)} of the {len(by_case)} cases: {listed([*found])}."
        skip = may_skip and kind in EVIDENT and len(found) < len(by_case)
        or_skip = " Or leave them out with --skip-bad (`skip_bad: true` in site.yaml)." * skip
        fix = f"{first.fix}{or_skip} {how_to_accept(stopping, accepted)}"
        errors.append(InputError(first.source, first.cause + share * (len(by_case) > 1), fix))
    return errors


def reference_warnings(case: CaseFiles, *, by_folder: bool = True) -> list[QualityWarning]:
    """Check a reference's name and header, and with `by_folder` its folder's name too."""
    path, found = case.reference, []
    # A case may well be called PRED-01, and a cohort `prediction`.
    scans = [case.paths[role] for role in case.task.roles if role in case.paths]
    stem = (image_stem(path.name, True) or path.name).lower()
    name = stem.removeprefix(case.name.lower()) if scans else stem
    is_apart = by_folder and all(scan.parent != path.parent for scan in scans)
    is_named = re.search(_AUTOMATIC_NAME, name) or re.fullmatch(_AUTOMATIC_ALONE, name)
    if (is_named or (is_apart and _in_automatic_folder(case))) and not is_by_a_rater(name):
        cause = (
            "this reference seems to be an automatic mask, so the scores would tell how well two "
            "models agree."
        )
        fix = "Give a rater's mask as the reference."
        found.append(QualityWarning(AUTOMATIC_REFERENCES, path, cause, fix))
    with suppress(InputError):  # It is reported when the voxels are read.
        if cause := odd_voxel_size(read_grid(path)):
            found.append(QualityWarning(VOXEL_SIZE, path, cause, CORRECT_UNITS))
    if seems_a_field_of_view(path):
        found.append(QualityWarning(LARGE_REFERENCES, path, *_SEEMS_A_FIELD_OF_VIEW))
    return found


def is_by_a_rater(name: str) -> bool:
    """Whether the name says that a person drew or corrected the mask."""
    return re.search(_BY_A_RATER, name.lower()) is not None


def _in_automatic_folder(case: CaseFiles) -> bool:
    parents = case.reference.absolute().parents
    names = [parent.name.lower() for parent in parents]
    own = names[: 1 + names[0].startswith(case.name.lower())]
    return (
        any(re.fullmatch(_AUTOMATIC_ALONE, name) for name in own if not is_by_a_rater(name))
        or any(re.match(_TOOLS, name) and not is_by_a_rater(name) for name in names[1:3])
        or any((parents[0] / mark).is_file() for mark in (OWN_MANIFEST, NNUNET_ARGUMENTS))
        or (names[0] in _BOUNDS and (parents[1] / _RANGES).is_file())
    )
