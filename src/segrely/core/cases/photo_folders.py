"""Telling a cohort of 2-D images from screenshots, and what its folders' names say."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from segrely.core.cases.case_files import (
    FIELD_OF_VIEW,
    FURTHER_RATERS,
    ORDINALS,
    REFERENCE,
    as_text,
)
from segrely.core.errors import InputError
from segrely.core.image.formats import ARCHIVE, OTHER_VOLUME_ENDINGS, image_stem, is_photo
from segrely.core.image.headers import dicom_folders
from segrely.core.image.photos import read_pixels
from segrely.core.runtime.files import entries_under

# In place of a role: the file with all channels.
IMAGE = "image"
_MASKS = r"(labels?|masks?|manual|annotations?|gt|seg(s|mentations?)?|references?|ground-truths?)"
_WHOSE = rf"({_MASKS}|rater|observer)"
_SPLIT = r"(tr|ts|train(ing)?|test(ing)?|val?|validation)"
# A hyphen stands for any separator, or none.
_FOLDERS = {
    IMAGE: r"images?|imgs?|photos?|photographs?|pictures?|scans",
    FIELD_OF_VIEW: r"(masks?-)?(fovs?|fields?-of-view)(-masks?)?|border-masks?",
    **{
        role: rf"({n}(nd|rd|th)|{ORDINALS[n]})-{_WHOSE}|{_WHOSE}-{n}"
        for role, n in FURTHER_RATERS.items()
    },
    REFERENCE: rf"((1st|first)-)?{_MASKS}|{_WHOSE}-1|gt-segmentations",
}
_NAMES = {
    role: re.compile(rf"(?i)({_SPLIT}-)?({names})(-{_SPLIT})?".replace("-", "[-_ ]?"))
    for role, names in _FOLDERS.items()
}
_MOST_LOOKED_AT = 12


def role_of_folder(folder: Path) -> str | None:
    """The role that a folder's name gives to the files in it, if any."""
    name = as_text(folder.absolute().name)
    return next((role for role, pattern in _NAMES.items() if pattern.fullmatch(name)), None)


def role_by_place(path: Path, root: Path) -> str | None:
    """The role that the nearest folder below `root` gives to a file, as in labels/train/."""
    folders = path.relative_to(root).parents[:-1]
    return next(filter(None, map(role_of_folder, folders)), None)


def photos_in(place: Path) -> list[Path]:
    """The 2-D images of a file or a tree. None count where volumes lie too, in any form."""
    photos: list[Path] = []
    others: list[Path] = []
    with suppress(InputError):  # It is reported when the cases are sought.
        for path in entries_under(place) if place.is_dir() else [place]:
            if image_stem(path.name) or path.suffix.lower() in OTHER_VOLUME_ENDINGS:
                return []
            (photos if is_photo(path) else others).append(path)
    archives = sum(ARCHIVE.search(path.name) is not None for path in others)
    return photos if len(photos) > archives and not dicom_folders(others) else []


def are_grey(photos: Iterable[Path], root: Path) -> bool:
    """Whether the first of the images have no colour, whichever way they are saved."""
    roles = {path: role_by_place(path, root) for path in photos}
    wanted = IMAGE if IMAGE in roles.values() else None
    for path in islice((p for p, role in roles.items() if role == wanted), _MOST_LOOKED_AT):
        with suppress(InputError):
            pixels = read_pixels(path)
            # Beside the images, a palette of colours is that of a mask.
            if len(pixels.colours) > 1 and (wanted or pixels.palette is None):
                return False
    return True
