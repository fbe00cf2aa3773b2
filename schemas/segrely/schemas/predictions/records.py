"""What a model hands to the metrics, and how the records of two runs show one model or two."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol

import numpy as np
from annotated_types import Ge, Le, MaxLen
from typing_extensions import TypedDict

from segrely.core.image.boxes import Crop
from segrely.core.image.foreground import CroppedScans, MaskedChannel
from segrely.core.image.many_maps import OnDemand
from segrely.schemas.predictors import ENSEMBLE, Predictor, Seed, kind_of
from segrely.schemas.records import Count, Record, Sha256, one_of

MAX_MEMBERS = 100
# What an ensemble averages.
AVERAGES = PROBABILITIES, LOGITS = "probabilities", "logits"
AUTO = "auto"
# The ways to run a network, from the plainest on. `auto` asks for the fastest.
VARIANTS = FLOAT32, EAGER, BFLOAT16, LEAN = "float32", "eager", "bfloat16", "lean"
# Further ways on a GPU that stored files name. `lean` beats them all.
STORED_VARIANTS = ("graphs", "compiled", "compiled-channels-last")
RECORDED_VARIANTS = (*VARIANTS, *STORED_VARIANTS, "stock", None)
# A file that names one of these has a later format version.
LATER_VARIANTS = (AUTO, FLOAT32, BFLOAT16)
# Maps are summed in whole multiples of this: sums are exact in any order, and equal means tie.
SUMMED_UNIT = 2.0**-32
# At a site, a run's record holds the weights' hashes. What leaves holds a short check of them.
WEIGHT_HASHES, WEIGHTS_CHECK = "weight_hashes", "weights_check"
# Enough to notice a mix-up, and too few to carry a patient's data.
WEIGHTS_CHECK_BITS = 16
# In a pooled calibration: how many of its sites sent no check.
UNCHECKED_SITES = "unchecked_sites"
# The difference of two runs, one of which does not say how it was made.
UNKNOWN = "unknown"
# An `Inference` as a document. None for predictions without a manifest.
Settings = Mapping[str, Any] | None


class Maps(NamedTuple):
    """A prediction's maps of each kind, by region."""

    probabilities: Mapping[str, Crop]
    disagreement_sd: Mapping[str, Crop]
    sqrt_mutual_information: Mapping[str, Crop]


@dataclass(frozen=True, eq=False)
class Prediction:
    """One predictor's output for one sample, as crops of one box in LPS order.

    Maps are per region, in any form of `core.image.probability_codes`.
    """

    labels: Crop
    probabilities: Mapping[str, Crop] | None = None
    # The members' standard deviation.
    disagreement_sd: Mapping[str, Crop] | None = None
    # The square root of the mutual information in bits.
    sqrt_mutual_information: Mapping[str, Crop] | None = None

    @property
    def maps(self) -> Maps:
        """The three kinds of map, each empty if it is lacking."""
        kinds = self.probabilities, self.disagreement_sd, self.sqrt_mutual_information
        return Maps(*(kind or {} for kind in kinds))

    def within(self, field_of_view: Crop) -> "Prediction":
        """The prediction with sure background outside a photograph's field of view."""

        def cut(crop: Crop) -> Crop:
            values = np.where(field_of_view.within(crop.box), crop.values, crop.fill)
            return replace(crop, values=np.asfortranarray(values))

        def cut_map(maps: Mapping[str, Crop], region: str) -> Crop:
            return cut(maps[region])

        kinds = (OnDemand({r: partial(cut_map, kind, r) for r in kind}) for kind in self.maps)
        return Prediction(cut(self.labels), *(kind or None for kind in kinds))


@dataclass(frozen=True, eq=False)
class SampleOutput:
    """A sample's predictions by predictor, and the Dice of each pair of members by region."""

    predictions: Mapping[str, Prediction]
    member_dice: Mapping[str, list[float]]

    def in_view_of(self, scans: CroppedScans) -> "SampleOutput":
        """The output cut to the field of view, if the scans were read with one."""
        if not isinstance(first := scans.channels[0], MaskedChannel):
            return self
        cut = {name: each.within(first.field_of_view) for name, each in self.predictions.items()}
        return replace(self, predictions=cut)


@dataclass(frozen=True)
class Inference(Record):
    """How the predictions were made. Numbers and listed values only."""

    LATER: ClassVar[tuple[str, ...]] = ("postprocessed",)

    members: Annotated[int, Ge(1), Le(MAX_MEMBERS)]
    # Per predictor, the forward passes that each tile costs.
    passes: Mapping[Predictor, Annotated[int, Ge(1), Le(8 * MAX_MEMBERS)]]
    # None where the model is a function whose insides are not known.
    mirroring: bool | None
    device: Annotated[str | None, one_of("cpu", "cuda", None)]
    average: Annotated[str, one_of(*AVERAGES)] = PROBABILITIES
    # The one that really ran. None unless all members are nnU-Nets.
    variant: Annotated[str | None, one_of(*RECORDED_VARIANTS)] = None
    # Of the draws of `tta` and `dropout`; None without them.
    seed: Seed | None = None
    weight_hashes: Annotated[tuple[Sha256, ...], MaxLen(MAX_MEMBERS)] = ()
    # Whether the masks lost components that the probabilities still show.
    postprocessed: bool = False

    def as_document(self) -> dict[str, Any]:
        """The record as JSON, of version 3 only if its variant needs that."""
        is_later = self.variant in LATER_VARIANTS
        return super().as_document() | ({"format_version": 3} if is_later else {})


class SampleRecord(TypedDict):
    """What the manifest keeps of one sample."""

    checksum: Count
    member_dice: Mapping[str, list[Annotated[float, Ge(0), Le(1)]]]


@dataclass(frozen=True, kw_only=True)
class Manifest(Inference):
    """maps/manifest.json."""

    FORMAT = "manifest"
    LATER = (*Inference.LATER, "seen_in_training", "not_seen_in_training", "task", "log_odds")
    samples: Mapping[str, SampleRecord]
    # Of the samples in neither, it is unknown. The second is of version 3.
    seen_in_training: tuple[str, ...] = ()
    not_seen_in_training: tuple[str, ...] = ()
    # Whether the maps are log-odds. Those of version 1 are counts of 1/65535.
    log_odds: bool = False
    # Empty for BraTS.
    task: Mapping[str, Any] = field(default_factory=dict)

    def as_document(self) -> dict[str, Any]:
        """The manifest as JSON, of version 3 only if it needs that."""
        return super().as_document() | ({"format_version": 3} if self.not_seen_in_training else {})


class Model(Protocol):
    """The engine. `predict` may be called from several threads."""

    samples_at_once: int
    # Of all that its predictions depend on. None where that is not known.
    fingerprint: str | None
    # The same, where for unknown weights the output on the run's first case stands in.
    trial: str

    @property
    def inference(self) -> Inference:
        """How it makes its predictions."""

    def predict(self, scans: CroppedScans, name: str) -> SampleOutput:
        """Run every predictor on one sample. `name` is for error messages."""


def weights_check(inference: Settings, predictor: str) -> int | None:
    """A short hash of the weights behind a predictor. None where they are unnamed."""
    if not (hashes := _hashes_behind(inference, predictor)):
        sent: int | None = (inference or {}).get(WEIGHTS_CHECK)
        return sent
    digest = hashlib.sha256(" ".join(hashes).encode()).hexdigest()
    return int(digest, 16) % (1 << WEIGHTS_CHECK_BITS)


def names_weights(inference: Settings) -> bool:
    """Whether a run's record tells which weights it used."""
    own = inference or {}
    has_check = own.get(WEIGHTS_CHECK) is not None and not own.get(UNCHECKED_SITES)
    return has_check or bool(own.get(WEIGHT_HASHES))


def differences(first: Settings, second: Settings, predictor: str) -> list[str]:
    """What makes two runs of a predictor two models. Weights count where both name them."""
    if first is None or second is None:
        return [UNKNOWN]

    def marks(own: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "members": own.get("members"),
            "passes": (own.get("passes") or {}).get(predictor),
            "mirroring": own.get("mirroring"),
            "average": own.get("average"),
            "postprocessed": bool(own.get("postprocessed")),
        }

    ours, theirs = marks(first), marks(second)
    found = [name for name in ours if ours[name] != theirs[name]]
    hashes = [_hashes_behind(each, predictor) for each in (first, second)]
    if all(hashes):
        return found + [WEIGHT_HASHES] * (hashes[0] != hashes[1])
    checks = {weights_check(each, predictor) for each in (first, second)} - {None}
    return found + [WEIGHTS_CHECK] * (len(checks) > 1)


def _hashes_behind(inference: Settings, predictor: str) -> list[str]:
    """The hashes of the weights that a predictor uses.

    An ensemble uses all members in any order, and so do the folds of a cross-validation, which run
    one member at a time. Every other predictor uses the first member alone.
    """
    own = inference or {}
    hashes = list(own.get(WEIGHT_HASHES) or ())
    uses_all = kind_of(predictor) == ENSEMBLE or len(hashes) != own.get("members")
    return sorted(hashes) if uses_all else hashes[:1]
