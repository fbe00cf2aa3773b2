"""Converting one case, in memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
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
from segrely.prep.convert.choices import CasePlan, MaskPlan
from segrely.prep.convert.dicom_files import read_header, read_scan, reading
from segrely.prep.convert.key import patient_of
from segrely.prep.convert.masks import Candidates, NativeMask, read_mask
from segrely.prep.convert.registration import Fit, points_of, resampled_labels, resampled_scan
from segrely.prep.convert.seg_reading import Scan
from segrely.prep.convert.series import BRAIN, CONTRAST_T1, ROLE_WORDS, Series, role_in_name
from segrely.schemas.cohort.conversion import Conversion, ScanFit, StoredGrid

# MERGED doubts:
# Signs that a conversion went wrong. Each is a sentence for the page of pictures.
#
# Any stops a study, unless `schemas.conversion` lists it as true of a good conversion too.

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


# Two programs round a header differently.
_SAME_GRID_MM = 0.2
# Of a mask that may have been drawn on either of two scans, which lie this far apart.
_HARMLESS_MM = 1.0


@dataclass(frozen=True, eq=False)
class ConvertedCase:
    """All on the atlas's grid."""

    # By channel, with the skull.
    heads: Mapping[str, Volume]
    brain: Volume
    reference: Volume | None
    record: Conversion

    def stripped(self, channel: str) -> Volume:
        return _stripped(self.heads[channel], self.brain)


@dataclass(frozen=True, eq=False)
class _PlacedMask:
    mask: NativeMask
    # The codes of the scans that it may have been drawn on. The first is taken.
    scans: Sequence[str]


@dataclass(frozen=True, eq=False)
class Converter:
    atlas: Atlas
    find_brain: BrainFinder
    files_of: Callable[[Series], Sequence[Path]]
    scheme: Scheme | None
    scratch: Path

    def convert(self, plan: CasePlan) -> ConvertedCase:
        # Sums over several threads differ in their last bits from run to run.
        SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
        SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
        drawn = {mask.series.code for mask in plan.masks.values()}
        native = {
            s.code: read_scan(s, self.files_of(s), self.scratch)
            for s in plan.used
            if s.code not in drawn
        }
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
        reference = None
        if placed := masks.get(REFERENCE):
            reference = resampled_labels(placed.mask.labels, grid, to_native[placed.scans[0]])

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
        found = (
            *doubts_of_brain(
                brain_ml, atlas_dice, alignment.share_within(native[anchor].grid, seen)
            ),
            *doubts_of_scans(scans),
            *doubts_of_headers({r: native[s.code].grid for r, s in plan.scans.items()}),
            *_doubts_of_masks(plan, masks, to_native, points),
            *(
                doubts_of_reference(placed.mask.labels, reference, brain)
                if placed and reference
                else ()
            ),
        )
        record = Conversion(
            patient_of(plan.case),
            plan.scans[CONTRAST_T1].group,
            scans,
            brain_ml,
            atlas_dice,
            has_own_brain_mask=BRAIN in masks,
            has_reference=reference is not None,
            doubts=found,
            checksum=checksum_of([_stripped(head, brain) for head in heads.values()]),
        )
        return ConvertedCase(heads, brain, reference, record)

    def _placed(self, plan: CasePlan, role: str, native: Mapping[str, Volume]) -> _PlacedMask:
        series, scan = plan.masks[role].series, plan.masks[role].scan
        candidates = self._candidates(plan.masks[role], native)
        mask = read_mask(series, self.files_of(series), role, self.scheme, candidates)
        if role == BRAIN and not mask.labels.stored.any():
            raise InputError(series.source, "this brain mask is empty.", "Draw it, or remove it.")
        if scan:
            return _PlacedMask(mask, mask.scans or [scan.code])
        # A name such as `flair_seg` comes first, and then the contrast T1.
        order = dict.fromkeys([role_in_name(series) or CONTRAST_T1, CONTRAST_T1, *plan.scans])
        codes = [plan.scans[each].code for each in order]
        if fitting := [code for code in codes if _is_same(mask.labels.grid, native[code].grid)]:
            is_named = role_in_name(series) and fitting[0] == codes[0]
            return _PlacedMask(mask, fitting[:1] if is_named else fitting)
        raise InputError(
            series.source,
            f"its grid ({mask.labels.grid}) is that of none of the case's four native scans.",
            "Draw it on one of them. If its header is right, name its scan under `drawn_on`.",
        )

    def _candidates(self, mask: MaskPlan, native: Mapping[str, Volume]) -> Candidates:
        scans = {}
        for series in (mask.scan, *mask.others) if mask.scan and mask.series.is_dicom else ():
            with reading(series.source):
                headers = map(read_header, self.files_of(series) if series.is_dicom else ())
                scans[series.code] = Scan.of(native[series.code].grid, headers)
        return Candidates(scans, must_fit=not mask.is_named)

    def _brain_and_fits(
        self, case: str, anchor: str, native: Mapping[str, Volume], own: _PlacedMask | None
    ) -> tuple[Volume, dict[str, Fit]]:
        """Both in the space of the contrast T1."""
        others = {code: scan for code, scan in native.items() if code != anchor}
        if own is None:
            brain = alignment.brain_in(native[anchor], self.find_brain, case)
        elif (code := own.scans[0]) == anchor:
            brain = own.mask.labels
        else:
            (fit,) = alignment.fits_to(
                native[code], own.mask.labels, {anchor: native[anchor]}, case
            ).values()
            grid = own.mask.labels.grid
            brain = Volume(own.mask.labels.stored, replace(grid, affine=fit.movement @ grid.affine))
        return brain, alignment.fits_to(native[anchor], brain, others, case)


def _stripped(head: Volume, brain: Volume) -> Volume:
    return Volume(np.where(brain.stored, head.stored, np.float32(0)), head.grid)


def _is_same(grid: Grid, other: Grid) -> bool:
    grid = grid.reoriented(other.axis_codes)
    return grid.shape == other.shape and grid.largest_gap_mm(other) <= _SAME_GRID_MM


def _doubts_of_masks(
    plan: CasePlan, masks: Mapping[str, _PlacedMask], to_native: Mapping[str, Array], points: Array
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
        if role == REFERENCE and placed.mask.is_automatic:
            yield "The reference's file says that a program made it, not a rater."
