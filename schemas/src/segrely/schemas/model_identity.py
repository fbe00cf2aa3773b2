"""Whether two runs are of one model, by their `inference`.

At a site it holds the weights' hashes. What leaves a site holds a short check of them.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

from segrely.schemas.predictors import ENSEMBLE, kind_of

WEIGHT_HASHES, WEIGHTS_CHECK = "weight_hashes", "weights_check"
# Enough to notice a mix-up, and too few to carry a patient's data.
WEIGHTS_CHECK_BITS = 16
# In a pooled calibration: how many of its sites sent no check.
UNCHECKED_SITES = "unchecked_sites"
# The difference of two runs, one of which does not say how it was made.
UNKNOWN = "unknown"

# None for predictions without a manifest.
Settings = Mapping[str, Any] | None


def weights_check(inference: Settings, predictor: str) -> int | None:
    """A short hash of the weights behind a predictor. None where they are unnamed."""
    if not (hashes := _hashes_behind(inference, predictor)):
        sent: int | None = (inference or {}).get(WEIGHTS_CHECK)
        return sent
    digest = hashlib.sha256(" ".join(hashes).encode()).hexdigest()
    return int(digest, 16) % (1 << WEIGHTS_CHECK_BITS)


def names_weights(inference: Settings) -> bool:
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
    """An ensemble uses all members in any order, and so do the folds of a cross-validation.

    Those run one member at a time. Every other predictor uses the first member alone.
    """
    own = inference or {}
    hashes = list(own.get(WEIGHT_HASHES) or ())
    uses_all = kind_of(predictor) == ENSEMBLE or len(hashes) != own.get("members")
    return sorted(hashes) if uses_all else hashes[:1]
