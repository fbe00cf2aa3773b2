"""Signs that a further rater's mask is no second opinion on its case."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from segrely.core.cases.case_files import MOST_RATERS, RATERS
from segrely.core.cases.quality import COPIED_RATERS, DISCORDANT_RATERS, QualityWarning
from segrely.core.errors import InputError
from segrely.core.task.raters import RaterMask, copies_among

_APART = (
    "this rater's mask shares no voxel with the reference. Beside raters who disagree, any model "
    "looks good.",
    "If this rater did not see the case, remove the file: an empty mask says that nothing is "
    "there. Otherwise overlay the two in a viewer.",
)


def rater_warnings(
    paths: Mapping[int, Path], masks: Mapping[int, RaterMask]
) -> Iterator[QualityWarning]:
    """Check a case's masks. Their `paths` and labels are by the raters' numbers."""
    for number, original in copies_among(masks).items():
        cause = f"it is a copy of {paths[original]}, so it does not count as another rater's."
        fix = "Give the mask that this rater drew, or remove the file."
        yield QualityWarning(COPIED_RATERS, paths[number], cause, fix)
    for number, mask in masks.items():
        if mask.is_apart_from(masks[1]):
            yield QualityWarning(DISCORDANT_RATERS, paths[number], *_APART)


def surplus_raters(paths: Mapping[str, Path]) -> list[InputError]:
    """Refuse a mask that is named as the last rater's is, with the next number: it has no role."""
    if (last := paths.get([*RATERS][-1])) is None:
        return []

    def following(name: str) -> str:
        return str(MOST_RATERS + 1).join(name.rsplit(str(MOST_RATERS), 1))

    folder = last.absolute().parent
    names = folder / following(last.name), folder.parent / following(folder.name) / last.name
    cause = f"it seems to be a further rater's mask, and a case may have {MOST_RATERS} raters."
    return [
        InputError(path, cause, "Choose so many, and move the others' masks out of the cohort.")
        for path in names
        if path != last.absolute()
        and path.exists()
        and path not in map(Path.absolute, paths.values())
    ]
