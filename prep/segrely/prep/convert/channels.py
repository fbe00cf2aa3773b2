"""Which of a task's channels a series may be, by its modality and by the channel's name."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from segrely.core.task.task import CT, MR, PET, TaskChannel
from segrely.prep.convert import roles
from segrely.prep.convert.dicom_files import FEWEST_VOXELS
from segrely.prep.convert.series import Series

MODALITIES = {CT: "CT", MR: "MR", PET: "PT"}
# Only these names are ever shown of a description, which may hold a patient's name.
_WORDS = {
    "locator": r"locali[sz]er|scout|survey|surview|topogram|scanogram",
    "report": r"dose.?(report|record|info)|screen.?save",
    "projection": r"(mip|minip)\b",
    "uncorrected": r"(nac|non?.?ac|no.?attn?)\b|uncorr|non?.?corr",
    "arterial": r"arteri(al|ell)|art\b",
    "venous": r"ven(ous|oes|ös)|portal|(pv|pvp|ven)\b",
    "delayed": r"delay|equilib|excret",
    "adc": r"adc\b|apparent.?diff",
    "exponential": r"exponential|e.?adc\b",
    "dwi": r"(dwi|hbv|tracew?)\b|diff",
}
_PHASES = {"arterial", "venous", "delayed"}
_SEQUENCES = {
    roles.T1: {"t1", "pre"},
    roles.CONTRAST_T1: {"t1", "post"},
    roles.T2: {"t2"},
    roles.FLAIR: {"flair"},
}
_OF_MR = {"t1", "t2", "flair", "adc", "dwi"}
_CONTRAST = {"pre", "post"}


class Fit(NamedTuple):
    """A channel that a series may be, or None, and why."""

    channel: TaskChannel | None
    reason: str
    # Whether the series says what the channel's name asks for.
    is_confirmed: bool = False


def words_of(description: str) -> list[str]:
    """List the known words of a description, such as `arterial`."""
    text = re.sub(r"[_\d]", " ", description.lower())
    own = [word for word, pattern in _WORDS.items() if re.search(f"(?<![a-z])({pattern})", text)]
    return [*dict.fromkeys([*roles.words_of(description), *own])]


def fit_of(series: Series, channels: Sequence[TaskChannel]) -> Fit:
    """Find the one channel that a series fits. A channel that asks for more comes first."""
    if not (alike := [each for each in channels if MODALITIES[each.kind] == series.modality]):
        return Fit(None, "of no modality of the task")
    if objection := _objection(series, words_of(series.identity.description)):
        return Fit(None, objection)
    traits = _traits(series)
    asked = {each: _asked_by(each) for each in alike}
    fitting = {each: len(own) for each, own in asked.items() if own and own <= traits}
    # A name such as DIXON_W, which no rule knows, may stand in the description.
    said = _spaced(series.identity.description)
    fitting |= {each: 1 for each in alike if not asked[each] and _spaced(each.name) in said}
    best = [each for each in fitting if fitting[each] == max(fitting.values())]
    if len(best) == 1 and (own := asked[best[0]]):
        return Fit(best[0], f"{series.modality}, known as {' '.join(sorted(own))}", True)
    if len(best) == 1 and len(alike) > 1:
        return Fit(best[0], f"{series.modality}, described by the channel's name", True)
    if len(alike) == 1 and not _contradicts(traits, asked[alike[0]]):
        return Fit(alike[0], f"the task has one channel of {series.modality}")
    return Fit(None, "nothing tells that it is one of the task's channels")


def _objection(series: Series, words: Sequence[str]) -> str:
    kinds, is_pet = set(series.image_type), series.modality == MODALITIES[PET]
    is_ct = series.modality == MODALITIES[CT]
    is_uncorrected = "ATTN" not in series.corrections if series.corrections else False
    objections = {
        "a localiser": "LOCALIZER" in kinds or "locator" in words,
        "a report or a screenshot": "report" in words or not (series.slices or series.damaged),
        "a projection": "projection" in words
        or any(re.search(r"MIP|MIN_?IP|PROJECTION", kind) for kind in kinds),
        "not corrected for attenuation": is_pet
        and (is_uncorrected or (not series.corrections and "uncorrected" in words)),
        "not in HU": is_ct and series.rescale_type not in ("", "HU", "US", "HOUNSFIELD UNITS"),
        "an exponential ADC": "exponential" in words or "EADC" in kinds,
        "text is burnt into its pixels": series.has_burnt_in_text,
        "a phase image": bool({"P", "PHASE"} & kinds) and not (is_pet or is_ct),
        "several images at one position": series.repeats_positions,
        f"fewer than {FEWEST_VOXELS} slices": series.slices < FEWEST_VOXELS and not series.damaged,
    }
    return next((objection for objection, applies in objections.items() if applies), "")


def _traits(series: Series) -> set[str]:
    words = set(words_of(series.identity.description))
    if series.modality != MODALITIES[MR]:
        has_contrast = series.has_agent or words & {"post", *_PHASES}
        return words & _PHASES | (
            {"pre"} if "pre" in words else {"post"} if has_contrast else set()
        )
    if "adc" in words or "ADC" in series.image_type:
        return {"adc"}
    if "dwi" in words or "DIFFUSION" in series.image_type:
        return {"dwi"}
    return set() if "EP" in series.technique else _SEQUENCES.get(roles.sequence_of(series), set())


def _asked_by(channel: TaskChannel) -> set[str]:
    words = set(words_of(channel.name))
    if channel.kind == CT:
        prefixed = {"cect": {"post"}, "ncct": {"pre"}}.get(channel.name.lower(), set())
        return words & _PHASES or ({"pre"} if "pre" in words else words & _CONTRAST | prefixed)
    if channel.kind == PET:
        return set()
    if "adc" in words or "flair" in words or channel.name.lower() == roles.FLAIR:
        return {"adc"} if "adc" in words else {"flair"}
    return _SEQUENCES.get(channel.name.lower()) or words & (_OF_MR | _CONTRAST)


def _contradicts(traits: set[str], asked: set[str]) -> bool:
    """A CT seldom names its phase, so only another phase speaks against it. MR must tell."""
    if asked & _OF_MR:
        return True
    if asked & _PHASES:
        return bool(traits & {"pre", *_PHASES})
    return bool(asked and traits & _CONTRAST - asked)


def _spaced(text: str) -> str:
    return " ".join(["", *re.findall(r"[^\W_]+", text.casefold()), ""])
