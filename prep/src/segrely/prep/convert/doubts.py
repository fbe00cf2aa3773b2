"""Signs that a conversion went wrong. Each is a sentence for the page of pictures.

Any stops a study, unless `schemas.conversion` lists it as true of a good conversion too.
"""

from collections.abc import Iterator, Mapping

from segrely.core.image.volume import Grid, Volume
from segrely.prep.convert.series import CONTRAST_T1, ROLE_WORDS
from segrely.schemas.conversion import ScanFit

_USUAL_BRAIN_ML = (900, 1900)
_LEAST_ATLAS_DICE = 0.8
_LEAST_SHARPNESS = 0.15
_LEAST_COVERAGE, _LEAST_ATLAS_COVERAGE = 0.97, 0.93
_MOST_MOVED_MM = 30.0
_THICKEST_MM = 7.5
_MOST_REFERENCE_OUTSIDE = 0.02


def doubts_of_brain(brain_ml: float, atlas_dice: float, atlas_coverage: float) -> Iterator[str]:
    """`atlas_coverage` is the share of the atlas's brain within the contrast T1's slices."""
    if not _USUAL_BRAIN_ML[0] <= brain_ml <= _USUAL_BRAIN_ML[1]:
        yield f"The brain has {brain_ml:.0f} mL, which is unusual for an adult."
    if atlas_dice < _LEAST_ATLAS_DICE:
        yield f"The brain fits that of the atlas poorly (Dice {atlas_dice:.2f})."
    if atlas_coverage < _LEAST_ATLAS_COVERAGE:
        yield f"The contrast T1 seems to miss {1 - atlas_coverage:.0%} of the brain."


def doubts_of_scans(scans: Mapping[str, ScanFit]) -> Iterator[str]:
    for role, scan in scans.items():
        called = f"The {ROLE_WORDS[role]}"
        if role != CONTRAST_T1 and scan.sharpness < _LEAST_SHARPNESS:
            yield f"{called} may be misaligned: it fits the contrast T1 nearly as well 6 mm away."
        if scan.moved_mm > _MOST_MOVED_MM:
            yield f"{called} had to be moved by {scan.moved_mm:.0f} mm to meet the contrast T1."
        if scan.coverage < _LEAST_COVERAGE:
            yield f"{called} misses {1 - scan.coverage:.0%} of the brain, where it is 0."
    if (thickest := max(max(scan.native.spacing_mm) for scan in scans.values())) > _THICKEST_MM:
        yield f"Its slices lie up to {thickest:.3g} mm apart."


def doubts_of_headers(grids: Mapping[str, Grid]) -> Iterator[str]:
    """Of the native scans, by role. No rigid registration undoes a mirroring."""
    for role, grid in grids.items():
        if grid.lacks_orientation or grid.qform_codes not in ("", grid.axis_codes):
            yield f"The {ROLE_WORDS[role]} may be mirrored: its header gives no one orientation."


def doubts_of_reference(native: Volume, reference: Volume, brain: Volume) -> Iterator[str]:
    inside = brain.stored[reference.stored > 0]
    if not native.stored.any():
        yield "The reference was drawn empty."
    elif not inside.size:
        yield "The reference is empty on the atlas's grid."
    elif (outside := 1 - inside.mean()) > _MOST_REFERENCE_OUTSIDE:
        yield f"{outside:.0%} of the reference lies outside the brain's outline."
