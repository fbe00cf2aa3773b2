"""The preprocessing that a card asks for."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from segrely.core.errors import InputError
from segrely.core.image.foreground import CroppedScans
from segrely.core.task.brats import channel_named
from segrely.core.task.descriptions import folded
from segrely.core.task.task import Task
from segrely.model.cards.networks import Network
from segrely.model.passes.members import WHOLE
from segrely.model.passes.preprocessing import OWN_SPACING, Preprocessing, Resampling, turn_to
from segrely.model.passes.scales import FixedScale, NonzeroScores, RangeScale, Scale
from segrely.schemas import cards
from segrely.schemas.cards import AS_STORED, card_path

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_USUAL_PERCENTILES = (0.5, 99.5)
_LPS, _EIGHT_BITS = "LPS", 255
Number = TypeVar("Number", bound=float)


@dataclass(frozen=True, eq=False)
class Inputs:
    """How one network gets the cases of a task. `name` is what messages call it."""

    network: Network
    task: Task
    name: Path

    def fault(self, cause: str, keys: str) -> InputError:
        """The error for something that `keys` of the card would mend."""
        if (path := self.network.path) is not None:
            return InputError(self.name, cause, f"In its card {card_path(path)}, give {keys}.")
        fix = f"Wrap it as `adapter.with_card(member, key=value)`, and give {keys}."
        return InputError(self.name, cause, fix)

    @cached_property
    def axes(self) -> str:
        """The axes of the network's input, such as `cyx`."""
        card, shape = self.network.card, self.network.shape
        lengths = card.patch or card.size or card.spacing
        count = len(shape) - 1 if shape else len(lengths or "xyz"[self.task.is_of_photos :])
        axes = card.axes or ("cxyz" if count == 3 else "cyx" if self.task.is_of_photos else "cxy")
        if shape and len(shape) != len(axes):
            raise self.fault(f"its input has {len(shape)} axes beside the batch.", "other `axes`")
        for key in ("spacing", "size", "patch"):
            if len(getattr(card, key) or axes[1:]) != len(axes) - 1:
                cause = f"it takes the axes {axes}, which its `{key}` does not fit."
                raise self.fault(cause, f"a `{key}` of {len(axes) - 1} numbers")
        return axes

    @cached_property
    def spatial(self) -> str:
        """Those axes without the channels."""
        return self.axes.replace("c", "")

    @cached_property
    def patch_size(self) -> tuple[int, ...]:
        """The size of a tile along the engine's three axes. A 2-D network's has one slice."""
        return self._of_three(self.network.card.patch, WHOLE, across=1)

    @cached_property
    def mirror_axes(self) -> tuple[int, ...]:
        """The engine's axes that may be flipped.

        By default those of photographs, unless a label has a side. A network of volumes that never
        saw a flipped one fails on it, and nothing tells which did.
        """
        allowed = self.network.card.mirroring
        if allowed is None:
            words = " ".join([*self.task.labels.values(), *self.task.regions]).lower()
            has_sides = re.search("(?<![a-z])(left|right|upper|lower)", words)
            allowed = ("x", "y") if self.task.is_of_photos and not has_sides else ()
        elif not set(allowed) <= set(self.spatial):
            raise self.fault(f"it takes the axes {self.axes}.", "a `mirroring` of only those")
        order = self.spatial.rjust(3)
        return tuple(sorted({order.index(axis) for axis in allowed}))

    @cached_property
    def steps(self) -> Preprocessing:
        """The preprocessing, but for the orientation."""
        card, channels = self.network.card, self._channel_order()
        if card.spacing and self.task.is_of_photos and not self.task.pixel_mm:
            raise self.fault("these images have no pixel size to resample from.", "no `spacing`")
        resampling = Resampling(order=1, smooths=bool(card.size))
        return Preprocessing(
            channel_order=channels,
            normalise_in_mask=(False,) * len(channels),
            scales=self._scales(channels),
            axis_order=tuple("xyz".index(axis) for axis in self.spatial.rjust(3, "z")),
            spacing_mm=self._of_three(card.spacing, OWN_SPACING, across=OWN_SPACING),
            input_resampling=resampling,
            output_resampling=resampling,
            size=self._of_three(card.size, 0, across=0),
            crops=card.crop,
        )

    def steps_for(self, crop: CroppedScans) -> Preprocessing:
        """The preprocessing of one sample."""
        if self.network.card.normalisation in (cards.OVER_255, cards.IMAGENET):
            largest = max(float(each.values().max(initial=0)) for each in crop.channels)
            if largest > _EIGHT_BITS + 1:
                cause = f"it expects values up to {_EIGHT_BITS}, and the image has {largest:g}."
                raise self.fault(cause, "a `normalisation` for such images, such as `window`")
        steps = self.steps.oriented(codes := self._orientation(crop))
        if len(self.spatial) == 2 and (flat := crop.grid.flat_axis) is not None:
            # A single slice is the image, in whichever plane it lies.
            kept = [axis for axis in turn_to(codes)[0] if axis != flat]
            order = kept if self.spatial == "xy" else kept[::-1]
            steps = replace(steps, axis_order=(flat, *order))
        return steps.for_sample(crop)

    def require_fitting(self, lengths: Sequence[int]) -> None:
        """Stop for a tile that an ONNX file's fixed input cannot take."""
        if shape := self.network.shape:
            fixed = [n for n, axis in zip(shape, self.axes, strict=True) if axis != "c"]
            if any(n and n != own for n, own in zip(fixed, lengths, strict=True)):
                wanted = [n or own for n, own in zip(fixed, lengths, strict=True)]
                cause = f"it takes only the size {wanted}, and would get {list(lengths)}."
                keys = f"`patch: {wanted}` to run on tiles, or `size: {wanted}` to resize"
                raise self.fault(
                    cause,
                    keys + f", or other `axes` than {self.axes}" * bool(self.network.card.axes),
                )

    def _orientation(self, crop: CroppedScans) -> str:
        declared = self.network.card.orientation
        stored = self.task.orientation or crop.grid.stored_codes or _LPS
        if self.task.is_of_photos:
            return _LPS
        if crop.grid.lacks_orientation and not self.task.orientation and declared != AS_STORED:
            cause = "the scans' header gives no orientation to turn them from."
            raise self.fault(cause, "`orientation: as stored`, if they lie as its training cases")
        if declared is None and stored != _LPS:
            cause = f"the scans are stored as {stored}, and it declares no orientation."
            keys = (
                "that of the volumes that it learnt from: `orientation: RAS`, `LPS` or another "
                "code, or `as stored` if it takes each file's axes as they are"
            )
            raise self.fault(cause, keys)
        return stored if declared in (None, AS_STORED) else str(declared)

    def _of_three(
        self, given: Sequence[Number] | None, default: Number, *, across: Number
    ) -> tuple[Number, ...]:
        return (across, *(given or [default] * len(self.spatial)))[-3:]

    def _channel_order(self) -> tuple[int, ...]:
        task, shape = self.task, self.network.shape
        known = {folded(each.name): at for at, each in enumerate(task.channels)}
        known |= {role: at for at, role in enumerate(task.roles)}
        names = ", ".join(each.name for each in task.channels)
        order = []
        for name in self.network.card.channels or task.roles:
            if (at := known.get(folded(name), known.get(channel_named(name) or ""))) is None:
                raise self.fault(f"the task has no channel {name!r}.", f"`channels` among {names}")
            order.append(at)
        if shape and (taken := shape[self.axes.index("c")]) not in (0, len(order)):
            cause = f"it takes {taken} channels, and would get {len(order)}."
            last = f"`axes: {self.spatial}c`, if its channels come last, or " * (shape[-1] < 5)
            raise self.fault(cause, f"{last}`channels`, which names each of them among {names}")
        return tuple(order)

    def _scales(self, channels: Sequence[int]) -> tuple[Scale | None, ...]:
        card, count = self.network.card, len(channels)
        low, high = card.window or (-math.inf, math.inf)
        quantiles = (each / 100 for each in card.percentiles or _USUAL_PERCENTILES)
        means, spreads = card.mean or (0,), card.std or (1,)
        match card.normalisation:
            case cards.ZSCORE:
                return (None,) * count
            case cards.ZSCORE_NONZERO:
                return (NonzeroScores(),) * count
            case cards.MIN_MAX:
                return (RangeScale(),) * count
            case cards.PERCENTILES:
                return (RangeScale(*quantiles),) * count
            case cards.OVER_255:
                spreads = (_EIGHT_BITS,)
            case cards.IMAGENET:
                colours = channels if self.task.is_in_colour else range(3)
                means, spreads = (tuple(_EIGHT_BITS * own[c] for c in colours) for own in _IMAGENET)
            case cards.WINDOW:
                means, spreads = (low,), (high - low,)
        if {len(means), len(spreads)} - {1, count}:
            cause = f"its normalisation does not fit {count} channels."
            keys = "`normalisation: fixed`, with a `mean` and a `std` for all channels or for each"
            raise self.fault(cause, keys)
        pairs = zip(means * (count // len(means)), spreads * (count // len(spreads)), strict=True)
        return tuple(FixedScale(low, high, mean, spread) for mean, spread in pairs)
