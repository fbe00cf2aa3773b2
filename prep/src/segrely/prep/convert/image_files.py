"""Native scans and masks that are already NIfTI, MetaImage or NRRD, described as series."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from segrely.core.cases.case_files import default_patient
from segrely.core.cases.file_names import REFERENCE, as_text, parse_name
from segrely.core.errors import InputError
from segrely.core.image.formats import SLICER_ENDING, image_stem, read_shape
from segrely.core.runtime.files import parse_json
from segrely.core.task.spellings import VISIT, is_generic_folder
from segrely.prep.convert.series import (
    BRAIN,
    LABEL_IMAGE,
    MR,
    SEQUENCES,
    Identity,
    Series,
    digest_of,
)

_BRAIN_MASK = r"(brain|bet)[-_. ]?(mask|seg)|(^|[-_. ])bet[-_. ].*mask"
_LABELS = r"(^|[-_. ])(seg|segmentation|labels?|mask|roi|gt)($|[-_. \d])"
_DATE = r"(19|20)\d\d[-_.]?(0[1-9]|1[0-2])([-_.]?(0[1-9]|[12]\d|3[01]))?"


def image_series(root: Path, paths: Sequence[Path]) -> list[Series]:
    """The scans of a folder are one visit, unless their names tell several apart."""
    by_folder = defaultdict(list)
    for path in paths:
        parts = map(as_text, path.parent.relative_to(root).parts)
        by_folder[tuple(part for part in parts if not is_generic_folder(part))].append(path)
    found = []
    for trail, files in by_folder.items():
        described = [_described(root, path) for path in files]
        named = Counter(_case_in_name(each.source) for each in described if not each.is_mask)
        cases = sorted((case for case, count in named.items() if case and count > 1), key=len)
        for series in described:
            stem = _stem(series.source).casefold()
            own = [case for case in cases if re.match(rf"{re.escape(case)}[-_. ]", stem)]
            # A name that another case's files do not share, such as a lone P7_t1, is no visit of
            # theirs, unless they are the folder's only case and it has no number.
            other = _case_in_name(series.source)
            is_stray = len(cases) == 1 and not re.search(r"\d", other)
            case = own[-1] if own else cases[0] if is_stray else other if cases else ""
            patient, visit = _patient_and_visit(trail, case)
            identity = replace(series.identity, patient_id=patient, study_uid=visit)
            found.append(replace(series, identity=identity))
    return found


def mask_series(root: Path, path: Path, role: str) -> Series:
    identity = Identity(description=_stem(path))
    digest = digest_of("s", role, path.relative_to(root).as_posix())
    return Series(digest, identity, path, LABEL_IMAGE, is_dicom=False, named_role=role)


def _patient_and_visit(trail: tuple[str, ...], case: str) -> tuple[str, str]:
    is_repeated = trail and (trail[-1].casefold() in case or case in "_".join(trail).casefold())
    parts = trail if is_repeated and len(case) <= len("_".join(trail)) else (*trail, case)
    *above, last = [part for part in parts if part] or ["."]
    is_visit = above and re.fullmatch(rf"{VISIT}|{_DATE}|ses-.+", last, re.IGNORECASE)
    patient = above if is_visit else [*above, default_patient(last)]
    return "/".join(patient), "/".join([*above, last])


def _stem(path: Path) -> str:
    return image_stem(as_text(path.name)) or ""


def _case_in_name(path: Path) -> str:
    name = parse_name(_stem(path), {})
    return name.case.casefold() if name else ""


def _described(root: Path, path: Path) -> Series:
    stem = _stem(path)
    role = name.role if (name := parse_name(stem, {})) else ""
    if re.search(_BRAIN_MASK, stem, re.IGNORECASE):
        return mask_series(root, path, BRAIN)
    if role == REFERENCE or path.name.lower().endswith(SLICER_ENDING):
        return mask_series(root, path, REFERENCE)
    if role not in SEQUENCES and (role or re.search(_LABELS, stem, re.IGNORECASE)):
        return mask_series(root, path, "")
    said, shape = _sidecar(path), None
    with suppress(InputError):
        shape = read_shape(path)

    def number(key: str, factor: float = 1000) -> float | None:
        value = said.get(key)
        return round(factor * value, 3) if isinstance(value, int | float) and value > 0 else None

    def words(key: str) -> tuple[str, ...]:
        return tuple(re.findall(r"[A-Z0-9]+", str(said.get(key, ""))))

    return Series(
        digest_of("s", path.relative_to(root).as_posix()),
        Identity(description=f"{stem} {said.get('SeriesDescription', '')}".strip()),
        path,
        MR,
        is_dicom=False,
        image_type=words("ImageType"),
        technique=words("ScanningSequence"),
        echo_ms=number("EchoTime"),
        repetition_ms=number("RepetitionTime"),
        inversion_ms=number("InversionTime"),
        has_agent=bool(said.get("ContrastBolusAgent") or said.get("ContrastBolusIngredient")),
        named_role=role,
        slices=min(shape[:3]) if shape else 0,
        repeats_positions=bool(shape) and max((shape or ())[3:], default=1) > 1,
        manufacturer=str(said.get("Manufacturer", "")),
        tesla=number("MagneticFieldStrength", 1),
        damaged=None if shape else path,
    )


def _sidecar(path: Path) -> dict[str, Any]:
    """What dcm2niix writes beside a scan, with times in seconds. Without it, the name decides."""
    with suppress(InputError):
        said = parse_json(path.with_name(f"{image_stem(path.name)}.json"), fix="")
        return said if isinstance(said, dict) else {}
    return {}
