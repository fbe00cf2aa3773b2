"""Listing the series of an export, in any shape of folders: DICOM, NIfTI, MetaImage or NRRD.

Archives are never unpacked, but are noted, since their patients would be left out.
"""

import json
import logging
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from pydicom.uid import MediaStorageDirectoryStorage

from segrely.core.cases.case_files import REFERENCE, as_text, default_patient, parse_name
from segrely.core.errors import InputError
from segrely.core.image.formats import SLICER_ENDING, image_stem, read_shape
from segrely.core.image.headers import is_dicom, starts_as_dicom
from segrely.core.runtime.files import parse_json
from segrely.core.runtime.progress import Progress
from segrely.core.task.brats import VISIT, is_generic_folder
from segrely.prep.convert.dicom_files import positions_of, read_header, reading, series_of
from segrely.prep.convert.roles import BRAIN, SEQUENCES
from segrely.prep.convert.series import LABEL_IMAGE, MR, Identity, Series, digest_of

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".dcm.gz", ".7z", ".rar")
_UNREADABLE = (
    *(OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError),
    *(zipfile.BadZipFile, tarfile.TarError),
)
_START_BYTES = 512
_OF_A_SCAN = r"(MR|CT|PET|Tomography) Image"


_BRAIN_MASK = r"(brain|bet)[-_. ]?(mask|seg)|(^|[-_. ])bet[-_. ].*mask"
_LABELS = r"(^|[-_. ])(seg|segmentation|labels?|mask|roi|gt)($|[-_. \d])"
_DATE = r"(19|20)\d\d[-_.]?(0[1-9]|1[0-2])([-_.]?(0[1-9]|[12]\d|3[01]))?"

log = logging.getLogger(__name__)


class Inventory:
    """The files of an export, by kind. Each series' list lies on disk, to save memory."""

    def __init__(self, files: Callable[[], Iterable[Path]], scratch: Path) -> None:
        """Read all headers. `files` is called twice, and `scratch` must outlast the inventory."""
        self._scratch = scratch
        self._series: dict[str, Series] = {}
        self._digests_in: dict[Path, set[str]] = defaultdict(set)
        self._unreadable: dict[Path, InputError] = {}
        # NIfTI and the like.
        self.images: list[Path] = []
        self.archives: list[Path] = []
        with Progress("Reading headers", sum(1 for _ in files()), "files") as progress:
            for path in progress.counting(files()):
                self._add(path)

    def _add(self, path: Path) -> None:
        if image_stem(path.name):
            self.images.append(path)
        elif path.name.lower().endswith(_ARCHIVES) and path.is_file():
            self.archives.append(path)
        elif is_dicom(path) or _may_be_a_missing_slice(path):
            try:
                self._add_dicom(path)
            except InputError as problem:
                self._unreadable.setdefault(path.parent, InputError(*problem.args))

    def _add_dicom(self, path: Path) -> None:
        with reading(path):
            header = read_header(path)
            if header.file_meta.get("MediaStorageSOPClassUID") == MediaStorageDirectoryStorage:
                return
            series = series_of(header, path)
            entry = [str(header.SOPInstanceUID), positions_of(header), str(path)]
            # A header that was cut short would pass for a series of its own.
            if re.search(_OF_A_SCAN, header.SOPClassUID.name) and "BitsAllocated" not in header:
                raise EOFError
        with (self._scratch / series.digest).open("a") as file:
            print(json.dumps(entry), file=file)
        first = self._series.setdefault(series.digest, series)
        if not path.is_relative_to(first.source):
            around = Path(os.path.commonpath([first.source, path]))
            self._series[series.digest] = replace(first, source=around)
        self._digests_in[path.parent].add(series.digest)

    def dicom_series(self) -> list[Series]:
        """List the DICOM series. A damaged file counts against its folder's, if of one visit."""
        damaged: dict[str, Path] = {}
        for folder, problem in self._unreadable.items():
            digests = self._digests_in[folder]
            if len({self._series[digest].visit_code for digest in digests}) == 1:
                damaged |= dict.fromkeys(digests, Path(problem.source))
            else:
                log.warning("%s\n  It is not known whose it is, so a case may lack it.", problem)
        found = []
        for digest, series in self._series.items():
            positions = [tuple(at) for _, frames, _ in self._entries(digest) for at in frames]
            count, damage = len(set(positions)), damaged.get(digest)
            repeats = count < len(positions)
            found.append(replace(series, damaged=damage, slices=count, repeats_positions=repeats))
        return found

    def unowned(self, root: Path) -> list[InputError]:
        """List the errors of unreadable folders that lie in no one visit's own folder."""
        visits: dict[Path, set[str]] = defaultdict(set)
        for folder, digests in self._digests_in.items():
            for around in (folder, *folder.parents):
                visits[around] |= {self._series[digest].visit_code for digest in digests}
        return [
            problem
            for folder, problem in self._unreadable.items()
            if not self._digests_in[folder]
            and not any(len(visits[at]) == 1 for at in folder.parents if root in at.parents)
        ]

    def files_of(self, series: Series) -> list[Path]:
        """List a series' files, in an order that does not depend on their names."""
        if not series.is_dicom:
            return [series.source]
        return [Path(path) for *_, path in self._entries(series.digest)]

    def _entries(self, digest: str) -> list[Any]:
        """Read a series' list of files. One that was exported twice counts once."""
        entries = map(json.loads, (self._scratch / digest).read_text().splitlines())
        return sorted({json.dumps(entry[:2]): entry for entry in entries}.values())


def _may_be_a_missing_slice(path: Path) -> bool:
    """A failed copy leaves an empty file, and nothing in it says DICOM."""
    is_numbered = path.name[-1].isdigit() and path.is_file()
    return is_numbered and not (path.stat().st_size and os.access(path, os.R_OK))


def still_packed(archives: Sequence[Path], export: Iterable[Path]) -> list[Path]:
    """List the archives that may hold a scan which, by name and size, the `export` lacks."""
    unpacked = {(path.name, path.stat().st_size) for path in export} if archives else set()
    return [archive for archive in archives if _holds_more(archive, unpacked)]


def _holds_more(archive: Path, unpacked: set[tuple[str, int]]) -> bool:
    try:
        for member, size, opened in _members(archive):
            name = member.replace("\\", "/").rpartition("/")[2]
            if name.startswith(".") or (name, size) in unpacked or not (file := opened()):
                continue
            with file:
                is_packed = name.lower().endswith(_ARCHIVES)
                if is_packed or image_stem(name) or starts_as_dicom(file.read(_START_BYTES)):
                    return True
    except _UNREADABLE:
        return not archive.with_suffix("").exists()
    return False


def _members(archive: Path) -> Iterator[tuple[str, int, Callable[[], IO[bytes] | None]]]:
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                yield info.filename, info.file_size, partial(zipped.open, info)
    else:
        with tarfile.open(archive) as tar:
            for entry in (each for each in tar if each.isfile()):
                yield entry.name, entry.size, partial(tar.extractfile, entry)


def image_series(root: Path, paths: Sequence[Path]) -> list[Series]:
    """Describe image files as series. A folder is one visit, unless the names tell several."""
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
    """Describe an image file as a mask in the given role."""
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
    said = _sidecar(path)
    shape: tuple[int, ...] = ()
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
        slices=min(shape[:3], default=0),
        repeats_positions=max(shape[3:], default=1) > 1,
        manufacturer=str(said.get("Manufacturer", "")),
        tesla=number("MagneticFieldStrength", 1),
        damaged=None if shape else path,
    )


def _sidecar(path: Path) -> dict[str, Any]:
    """Read what dcm2niix writes beside a scan, with times in seconds. Empty without it."""
    with suppress(InputError):
        said = parse_json(path.with_name(f"{image_stem(path.name)}.json"), fix="")
        return said if isinstance(said, dict) else {}
    return {}
