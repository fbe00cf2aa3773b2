"""Converting one case in memory, and noting the signs that it went wrong.

Each sign is a warning for the page of pictures. It stops a study, unless
`schemas.cohort.conversion` lists its first words as true of a good conversion too.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import SimpleITK

from segrely.core.cases.case_files import REFERENCE
from segrely.core.cases.scans import checksum_of
from segrely.core.errors import InputError
from segrely.core.image.volume import Array, Grid, Volume
from segrely.core.task.schemes import Scheme
from segrely.core.task.task import dice_score
from segrely.prep.convert import alignment
from segrely.prep.convert.alignment import Atlas, BrainFinder, millilitres
from segrely.prep.convert.dicom_files import read_header, read_scan, reading
from segrely.prep.convert.key import patient_of
from segrely.prep.convert.masks import Candidates, NativeMask, read_mask
from segrely.prep.convert.registration import Fit, points_of, resampled_labels, resampled_scan
from segrely.prep.convert.roles import BRAIN, CONTRAST_T1, ROLE_WORDS, role_in_name
from segrely.prep.convert.seg_reading import Scan
from segrely.prep.convert.series import Series
from segrely.schemas.cohort.conversion import Conversion, ScanFit, StoredGrid

_USUAL_BRAIN_ML = (900, 1900)
_LEAST_ATLAS_DICE = 0.8
_LEAST_SHARPNESS = 0.15
_LEAST_COVERAGE, _LEAST_ATLAS_COVERAGE = 0.97, 0.93
_MOST_MOVED_MM = 30.0
_THICKEST_MM = 7.5
_MOST_REFERENCE_OUTSIDE = 0.02


# Two programs round a header differently.
_SAME_GRID_MM = 0.2
# Of a mask that may have been drawn on either of two scans, which lie this far apart.
_HARMLESS_MM = 1.0


@dataclass(frozen=True)
class MaskPlan:
    """A case's mask, and the scan that it was drawn on."""

    series: Series
    # The scan that it was drawn on. None where its grid has to tell.
    scan: Series | None
    # Those of the four scans that a SEG's header would fit as well.
    others: Sequence[Series] = ()
    # Whether `drawn_on` gives the scan.
    is_named: bool = False


@dataclass(frozen=True)
class CasePlan:
    """All that the conversion of a case needs, or why it stops."""

    case: str
    # Both by role.
    scans: Mapping[str, Series] = field(default_factory=dict)
    masks: Mapping[str, MaskPlan] = field(default_factory=dict)
    # Each stops the case. Their causes name no file and no patient.
    problems: Sequence[InputError] = ()

    @property
    def used(self) -> list[Series]:
        """The series to read: scans, masks, and any further scan that a mask is drawn on."""
        masks = [each for mask in self.masks.values() for each in (mask.series, mask.scan) if each]
        return list({each.code: each for each in (*self.scans.values(), *masks)}.values())

    @property
    def has_reference(self) -> bool:
        """Whether a reference is to be read."""
        return REFERENCE in self.masks


@dataclass(frozen=True, eq=False)
class ConvertedCase:
    """A case's volumes on the atlas's grid, and the record of how they got there."""

    # By channel, with the skull and without.
    heads: Mapping[str, Volume]
    scans: Mapping[str, Volume]
    brain: Volume
    reference: Volume | None
    record: Conversion


@dataclass(frozen=True, eq=False)
class Converter:
    """Converts cases with one atlas and one finder of brains."""

    atlas: Atlas
    find_brain: BrainFinder
    files_of: Callable[[Series], Sequence[Path]]
    scheme: Scheme | None
    scratch: Path

    def convert(self, plan: CasePlan) -> ConvertedCase:
        """Read a case's native scans and masks, and bring them onto the atlas's grid."""
        # Sums over several threads differ in their last bits from run to run.
        SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
        SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
        drawn = {mask.series.code for mask in plan.masks.values()}
        series = (each for each in plan.used if each.code not in drawn)
        native = {each.code: read_scan(each, self.files_of(each), self.scratch) for each in series}
        masks = {role: self._placed(plan, role, native) for role in plan.masks}
        anchor = plan.scans[CONTRAST_T1].code
        brain, fits = self._brain_and_fits(plan.case, anchor, native, masks.get(BRAIN))
        to_anchor = alignment.fit_to_atlas(native[anchor], brain, self.atlas, plan.case)
        fits[anchor] = Fit(np.eye(4), to_anchor.sharpness)
        to_native = {code: fit.movement @ to_anchor.movement for code, fit in fits.items()}

        grid = self.atlas.scan.grid
        brain = resampled_labels(brain, grid, to_anchor.movement)
        heads = {
            role: resampled_scan(native[scan.code], grid, to_native[scan.code])
            for role, scan in plan.scans.items()
        }
        stripped = {
            role: Volume(np.where(brain.stored, head.stored, np.float32(0)), head.grid)
            for role, head in heads.items()
        }
        reference = None
        if placed := masks.get(REFERENCE):
            reference = resampled_labels(placed.labels, grid, to_native[placed.scans[0]])

        points = points_of(brain)
        scans = {
            role: ScanFit(
                code := scan.code,
                StoredGrid.of(native[code].grid),
                to_native[code].tolist(),
                moved_mm=alignment.mean_distance_mm(to_native[code], to_native[anchor], points),
                coverage=alignment.share_within(native[code].grid, to_native[code] @ points),
                sharpness=fits[code].sharpness,
            )
            for role, scan in plan.scans.items()
        }
        brain_ml = millilitres(brain.stored, brain)
        atlas_dice = dice_score(brain.stored > 0, self.atlas.brain.stored > 0)
        seen = to_anchor.movement @ points_of(self.atlas.brain)
        coverage = alignment.share_within(native[anchor].grid, seen)
        warnings = [*warnings_of_brain(brain_ml, atlas_dice, coverage), *warnings_of_scans(scans)]
        warnings += _warnings_of_headers({r: native[s.code].grid for r, s in plan.scans.items()})
        warnings += _warnings_of_masks(plan, masks, to_native, points)
        if placed and reference:
            warnings += warnings_of_reference(placed.labels, reference, brain)
        record = Conversion(
            patient_of(plan.case),
            plan.scans[CONTRAST_T1].group,
            scans,
            brain_ml,
            atlas_dice,
            has_own_brain_mask=BRAIN in masks,
            has_reference=reference is not None,
            doubts=tuple(warnings),
            checksum=checksum_of(list(stripped.values())),
        )
        return ConvertedCase(heads, stripped, brain, reference, record)

    def _placed(self, plan: CasePlan, role: str, native: Mapping[str, Volume]) -> NativeMask:
        """Read a mask, with the scans that it may have been drawn on."""
        planned, scans = plan.masks[role], {}
        series, scan = planned.series, planned.scan
        for each in (scan, *planned.others) if scan and series.is_dicom else ():
            with reading(each.source):
                headers = map(read_header, self.files_of(each) if each.is_dicom else ())
                scans[each.code] = Scan.of(native[each.code].grid, headers)
        candidates = Candidates(scans, must_fit=not planned.is_named)
        mask = read_mask(series, self.files_of(series), role, self.scheme, candidates)
        if role == BRAIN and not mask.labels.stored.any():
            raise InputError(series.source, "this brain mask is empty.", "Draw it, or remove it.")
        if scan:
            return replace(mask, scans=mask.scans or [scan.code])
        # A name such as `flair_seg` comes first, and then the contrast T1.
        order = dict.fromkeys([role_in_name(series) or CONTRAST_T1, CONTRAST_T1, *plan.scans])
        codes = [plan.scans[channel].code for channel in order]
        if fitting := [code for code in codes if _is_same(mask.labels.grid, native[code].grid)]:
            is_named = role_in_name(series) and fitting[0] == codes[0]
            return replace(mask, scans=fitting[:1] if is_named else fitting)
        cause = f"its grid ({mask.labels.grid}) is that of none of the case's four native scans."
        fix = "Draw it on one of them. If its header is right, name its scan under `drawn_on`."
        raise InputError(series.source, cause, fix)

    def _brain_and_fits(
        self, case: str, anchor: str, native: Mapping[str, Volume], own: NativeMask | None
    ) -> tuple[Volume, dict[str, Fit]]:
        """Find the brain and fit the other scans, both in the space of the contrast T1."""
        others = {code: scan for code, scan in native.items() if code != anchor}
        if own is None:
            brain = alignment.brain_in(native[anchor], self.find_brain, case)
        elif (code := own.scans[0]) == anchor:
            brain = own.labels
        else:
            labels = own.labels
            fit = alignment.fits_to(native[code], labels, {anchor: native[anchor]}, case)[anchor]
            grid = replace(labels.grid, affine=fit.movement @ labels.grid.affine)
            brain = Volume(labels.stored, grid)
        return brain, alignment.fits_to(native[anchor], brain, others, case)


def _is_same(grid: Grid, other: Grid) -> bool:
    grid = grid.reoriented(other.axis_codes)
    return grid.shape == other.shape and grid.largest_gap_mm(other) <= _SAME_GRID_MM


def warnings_of_brain(brain_ml: float, atlas_dice: float, atlas_coverage: float) -> Iterator[str]:
    """Warn of an odd brain. `atlas_coverage` is the atlas's share within the contrast T1."""
    if not _USUAL_BRAIN_ML[0] <= brain_ml <= _USUAL_BRAIN_ML[1]:
        yield f"The brain has {brain_ml:.0f} mL, which is unusual for an adult."
    if atlas_dice < _LEAST_ATLAS_DICE:
        yield f"The brain fits that of the atlas poorly (Dice {atlas_dice:.2f})."
    if atlas_coverage < _LEAST_ATLAS_COVERAGE:
        yield f"The contrast T1 seems to miss {1 - atlas_coverage:.0%} of the brain."


def warnings_of_scans(scans: Mapping[str, ScanFit]) -> Iterator[str]:
    """Warn of scans that are misaligned, moved far, cut short or thick."""
    for role, scan in scans.items():
        called = f"The {ROLE_WORDS[role]}"
        if role != CONTRAST_T1 and (scan.sharpness or 0) < _LEAST_SHARPNESS:
            yield f"{called} may be misaligned: it fits the contrast T1 nearly as well 6 mm away."
        if scan.moved_mm > _MOST_MOVED_MM:
            yield f"{called} had to be moved by {scan.moved_mm:.0f} mm to meet the contrast T1."
        if scan.coverage < _LEAST_COVERAGE:
            yield f"{called} misses {1 - scan.coverage:.0%} of the brain, where it is 0."
    if (thickest := max(max(scan.native.spacing_mm) for scan in scans.values())) > _THICKEST_MM:
        yield f"Its slices lie up to {thickest:.3g} mm apart."


def _warnings_of_headers(grids: Mapping[str, Grid]) -> Iterator[str]:
    """Warn of native grids, by role, that may be mirrored. No rigid registration undoes that."""
    for role, grid in grids.items():
        if grid.lacks_orientation or grid.qform_codes not in ("", grid.axis_codes):
            yield f"The {ROLE_WORDS[role]} may be mirrored: its header gives no one orientation."


def warnings_of_reference(native: Volume, reference: Volume, brain: Volume) -> Iterator[str]:
    """Warn of a reference that is empty, or lies outside the brain."""
    inside = brain.stored[reference.stored > 0]
    if not native.stored.any():
        yield "The reference was drawn empty."
    elif not inside.size:
        yield "The reference is empty on the atlas's grid."
    elif (outside := 1 - inside.mean()) > _MOST_REFERENCE_OUTSIDE:
        yield f"{outside:.0%} of the reference lies outside the brain's outline."


def _warnings_of_masks(
    plan: CasePlan, masks: Mapping[str, NativeMask], to_native: Mapping[str, Array], points: Array
) -> Iterator[str]:
    called = {scan.code: ROLE_WORDS[role] for role, scan in plan.scans.items()}
    for role, placed in masks.items():
        taken, *others = placed.scans
        for code in others:
            mm = alignment.mean_distance_mm(to_native[code], to_native[taken], points)
            if mm > _HARMLESS_MM:
                yield (
                    f"The {ROLE_WORDS[role]} is taken as drawn on the {called[taken]}. The "
                    f"{called[code]} has the same grid but lies {mm:.1f} mm away: set `drawn_on`."
                )
        if role == REFERENCE and placed.is_automatic:
            yield "The reference's file says that a program made it, not a rater."
