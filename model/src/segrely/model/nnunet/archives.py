"""Models that nnU-Net exported as zip files."""

import shutil
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import gettempdir

from segrely.core.errors import InputError
from segrely.core.image.formats import image_stem
from segrely.core.runtime.scratch import scratch_beside
from segrely.model.nnunet.postprocessing import POSTPROCESSING_FILES
from segrely.model.nnunet.validation import FINAL_SPLITS, SUMMARY, VALIDATION
from segrely.schemas.model_card import CARD_FILE
from segrely.schemas.splits import SPLITS_FILE

DESCRIPTIONS = ("plans.json", "dataset.json")
_NEEDED = (*DESCRIPTIONS, CARD_FILE, SUMMARY, FINAL_SPLITS, *POSTPROCESSING_FILES)
# Weights hardly shrink, so an archive that grows this much holds something else.
MAX_GROWTH, _FREE_BYTES = 100, 2**26


@contextmanager
def unpacked(models: Sequence[Path]) -> Iterator[list[Path]]:
    """`models`, with each zip replaced by a temporary folder of the same name."""
    if not any(model.is_file() for model in models):
        yield list(models)
        return
    # A zip may name the patients that it was trained on.
    with scratch_beside(Path(gettempdir(), "segrely-models")) as scratch:
        zips = {Path(scratch, str(n), m.name): m for n, m in enumerate(models)}
        try:
            yield [_unpack(m, folder) if m.is_file() else m for folder, m in zips.items()]
        except InputError as error:
            # Name the zip, and not a folder that is about to vanish.
            for folder, model in zips.items():
                if Path(error.source).is_relative_to(folder):
                    error.source = model / Path(error.source).relative_to(folder)
            raise


def _unpack(model: Path, folder: Path) -> Path:
    folder.mkdir(parents=True)
    try:
        with zipfile.ZipFile(model) as archive:
            names = [name for name in archive.namelist() if _is_needed(PurePosixPath(name))]
            masks = [name for name in archive.namelist() if _names_a_case(PurePosixPath(name))]
            _require_harmless([archive.getinfo(name) for name in names + masks], model, folder)
            archive.extractall(folder, names + masks)
    except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            model,
            f"it cannot be unpacked as a zip file ({error}).",
            "Give an nnU-Net results folder, or the zip of nnUNetv2_export_model_to_zip.",
        ) from error
    if not names:  # A checkpoint is itself a zip file.
        cause = "it holds no nnU-Net v2 model."
        raise InputError(model, cause, "Give the results folder, or its exported zip.")
    return folder


def _is_needed(entry: PurePosixPath) -> bool:
    return entry.name in _NEEDED or entry.match(SPLITS_FILE) or entry.match("checkpoint_*.pth")


def _names_a_case(entry: PurePosixPath) -> bool:
    return entry.match(f"fold_*/{VALIDATION}/*") and bool(image_stem(entry.name))


def _require_harmless(members: Sequence[zipfile.ZipInfo], model: Path, folder: Path) -> None:
    """zipfile makes no links, and writes no more than a member declares."""
    export_again = "Export the model again with nnUNetv2_export_model_to_zip."
    for name in (PurePosixPath(member.filename) for member in members):
        if name.is_absolute() or ".." in name.parts:
            raise InputError(model, f"its entry {name} lies outside its folder.", export_again)
    size = sum(member.file_size for member in members)
    if size > MAX_GROWTH * model.stat().st_size + _FREE_BYTES:
        cause = f"it would unpack to {size:,} bytes, over {MAX_GROWTH} times its size."
        raise InputError(model, cause, export_again)
    if size > shutil.disk_usage(folder).free:
        cause = f"it unpacks to {size:,} bytes, for which the temporary folder has no room."
        raise InputError(model, cause, "Set TMPDIR to a larger disk, or give the unpacked folder.")
