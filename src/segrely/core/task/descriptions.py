"""A task as a document: nnU-Net's or the Decathlon's `dataset.json`, or the keys of a task file."""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from segrely.core.errors import InputError, listed
from segrely.core.image.photos import ENDINGS as PHOTO_ENDINGS
from segrely.core.task.brats import BRATS
from segrely.core.task.task import (
    CT,
    IGNORE,
    LARGEST_LABEL,
    MOST_CHANNELS,
    MOST_LABELS,
    MR,
    NONZERO,
    PET,
    PHOTO,
    SCAN_KINDS,
    STORED_IGNORE_LABEL,
    WHOLE_IMAGE,
    LesionRule,
    Task,
    TaskChannel,
)

TASK_KEYS = (
    "channels",
    "labels",
    "regions",
    "foreground",
    "penalty_mm",
    "lesions",
    "pixel_mm",
    "penalty_px",
    "orientation",
)
CHANNEL_KEYS = ("channels", "channel_names", "modality")
LONGEST_NAME = 60
# Tables have rows and columns of these names beside those of the regions.
_RESERVED = (
    *("all", "mean", "summary", "cases", "n"),
    *("fold", "metric", "predictor", "condition", "keeps_order"),
)
# nnU-Net takes these in place of a channel's name.
_NORMALISATIONS = ("zscore", "nonorm", "rescaleto01", "rgbto01")
# The first whose word a channel's name holds gives its kind. All others are MR.
_KIND_WORDS = {CT: r"(nc|ce|ld|hr|cb)?ct(a|pa|res)?", PET: r"pet|pt|suv(bw|lbm)?"}
_GIVE_A_TASK = (
    "Give `channels`, such as [T2], and `labels`, such as {liver: 1, tumour: 2}. docs/tasks.md has "
    "the rest."
)
_WITH_KIND = r"(?is)(.+)=(ct|mr|pet|photo)i?"
_UNNAMED = "label {}"
# In a task file, these channels are those of a photograph.
_OF_A_PHOTO = r"rgba?|colou?r|gr[ae]y(scale)?|r,g,b(,a)?|red,green,blue"
_IN_COLOUR = r"rgba?|colou?r"


def task_of(document: Any, source: Path | str) -> Task:
    """Build the task that a document describes. Any other key is passed over."""
    try:
        task = _task_of(document)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        why = error if isinstance(error, _Fault) else _Fault("its keys do not have the usual form")
        raise InputError(source, f"it describes no task, as {why}.", why.fix) from error
    # In a `dataset.json`, the key would be another tool's.
    return oriented(task, document.get("orientation"), source) if "channels" in document else task


def as_photos(task: Task) -> Task:
    """The task for cases that are 2-D image files, whatever it calls their channels."""
    if task.is_of_photos or task.is_brats:
        return task
    channels = _photo_channels(task.channels)
    return replace(task, channels=channels, foreground=WHOLE_IMAGE, orientation=None)


def oriented(task: Task, orientation: object, source: Path | str) -> Task:
    """The task whose models get scans in that orientation, or `as stored`. None keeps its own."""
    if orientation is None:
        return task
    code = None if folded(str(orientation)) == "asstored" else str(orientation).upper()
    if code is not None and sorted(code.translate(str.maketrans("RAI", "LPS"))) != [*"LPS"]:
        cause = f"{str(orientation)[:LONGEST_NAME]!r} is no orientation."
        raise InputError(source, cause, "Give LPS, RAS, another such code, or `as stored`.")
    if code != task.orientation and (task.is_brats or task.is_of_photos):
        cause = "BraTS is always in LPS." if task.is_brats else "photographs have no orientation."
        raise InputError(source, cause, "Leave the orientation out.")
    return task if code == task.orientation else replace(task, orientation=code)


def orientation_in_words(task: Task) -> str:
    """How its models get the scans."""
    return f"in the orientation {task.orientation}" if task.orientation else "as each is stored"


def document_of(task: Task) -> dict[str, Any]:
    """What `task_of` reads back. It has lists, since MedPerf's database sorts a mapping."""
    regions = task.region_labels
    document = {
        "channels": [f"{channel.name}={channel.kind}" for channel in task.channels],
        "labels": [f"{name}={v}" for v, name in task.labels.items() if regions.get(name) != (v,)],
        "regions": [f"{name}={'+'.join(map(str, values))}" for name, values in regions.items()],
        "foreground": task.foreground,
        "penalty_mm": task.penalty_mm,
        "lesions": next(
            (task.units.keyed(vars(rule)) for rule in task.lesion_rules.values()), None
        ),
        "pixel_mm": task.pixel_mm,
        "orientation": task.needs_document and task.orientation,
    }
    return {key: value for key, value in task.units.keyed(document).items() if value}


def task_field(task: Task) -> dict[str, Any]:
    """Give the value of a stored file's key `task`, which is empty for the default task."""
    return document_of(task) if task.needs_document else {}


def task_in_field(stored: Any, source: Path | str) -> Task:
    """Read back what `task_field` gave."""
    return task_of(stored, source) if stored else BRATS


def in_words(task: Task) -> str:
    """Spell out all of a task that a model must agree with."""
    document = document_of(task)
    names = [*document.get("labels", ()), *document["regions"]]
    return f"the channels [{', '.join(document['channels'])}] and labels [{listed(names, 12)}]"


def conflicts(task: Task, other: Task) -> Iterator[str]:
    """Where the same name stands for different things, so that one is certainly misread."""
    if len(task.channels) != len(other.channels):
        yield "the number of channels"
    places = [[folded(channel.name) for channel in each.channels] for each in (task, other)]
    for name, channel in zip(places[0], other.channels, strict=False):
        if name in places[1] and name != folded(channel.name):
            yield "the order of the channels"
    ours, theirs = _names_by_labels(task), _names_by_labels(other)
    # A name may stand for a label and for a region, such as an organ with its tumour.
    agreed = {name for labels, own in ours.items() for name in own & theirs.get(labels, set())}
    for name in dict.fromkeys(name for own in ours.values() for name in own):
        if name not in agreed and any(name in own for own in theirs.values()):
            yield f"the label {name!r}"


def differences(task: Task, other: Task) -> Iterator[str]:
    """`conflicts`, and wherever the two give different names to one channel or label."""
    yield from conflicts(task, other)
    for ours, theirs in zip(task.channels, other.channels, strict=False):
        names = {folded(ours.name), folded(theirs.name)}
        # nnU-Net normalises CT as such only under that name. MR's names tell its sequence.
        is_same_kind = ours.kind == theirs.kind != MR
        if len(names) > 1 and names.isdisjoint(_NORMALISATIONS) and not is_same_kind:
            yield f"the channel {ours.name!r}"
    names_of = [_names_by_labels(each) for each in (task, other)]
    for labels in names_of[0].keys() & names_of[1].keys():
        if names_of[0][labels].isdisjoint(names_of[1][labels]):
            yield f"the name of the label {'+'.join(map(str, labels))}"
    if task.labels.keys() != other.labels.keys():
        yield f"the label {min(task.labels.keys() ^ other.labels.keys())}"


def channels_line(channels: Iterable[TaskChannel]) -> str:
    """Spell the channels as the line of a task file."""
    items = [f"{channel.name}={channel.kind}" for channel in channels]
    quoted = (i if re.fullmatch(r"\w[-\w =.]*", i) else json.dumps(i) for i in items)
    return f"`channels: [{', '.join(quoted)}]`"


def folded(name: str) -> str:
    """A name without letter case or separators, for comparing."""
    return re.sub(r"[-_\s]", "", name).casefold()


class _Fault(ValueError):
    """Why a document describes no task, and the fix."""

    def __init__(self, why: str, fix: str = _GIVE_A_TASK) -> None:
        super().__init__(why)
        self.fix = fix


def _task_of(document: Mapping[str, Any]) -> Task:
    channels = _channels(next((document[key] for key in CHANNEL_KEYS if document.get(key)), None))
    if _is_of_photos(document, channels):
        channels = _photo_channels(channels)
    entries = _label_entries(document.get("labels") or {})
    named = {name: _values(given, {}) for name, given in entries if name.lower() != IGNORE}
    labels = {values[0]: name for name, values in reversed(named.items()) if len(values) == 1}
    regions = named
    if document.get("regions"):
        by_name = {folded(name): values for name, values in named.items()}
        regions = {name: _values(given, by_name) for name, given in _entries(document["regions"])}
        known = {value for own in named.values() for value in own}
        # In the lists that segrely writes, a label may stand among the regions alone.
        stray = {value for own in regions.values() for value in own} - known
        if known and stray and isinstance(document["regions"], Mapping):
            raise _Fault(f"a region has the value {min(stray)}, which is no label")
    if len(set(named.values())) < len(named):
        raise _Fault("two of its labels have the same value")
    values = sorted({value for each in (named, regions) for own in each.values() for value in own})
    if not values:
        raise _Fault("it has no label but the background")
    if max(len(values), len(regions)) > MOST_LABELS:
        raise _Fault(f"it is over the limit of {MOST_LABELS} labels or regions")
    regions = {f"{n} (region)" if n in _RESERVED else n: own for n, own in regions.items()}
    labels = {v: f"{n} (region)" if n in _RESERVED else n for v, n in labels.items()}
    labels = {own[0]: name for name, own in reversed(regions.items()) if len(own) == 1} | labels
    if not document.get("regions") and all(len(own) == 1 for own in regions.values()):
        regions = dict(sorted(regions.items(), key=lambda region: region[1]))
    usual = WHOLE_IMAGE if any(channel.kind in (CT, PHOTO) for channel in channels) else NONZERO
    if (foreground := str(document.get("foreground", usual)).lower()) not in (NONZERO, WHOLE_IMAGE):
        raise _Fault(f"its foreground is neither {NONZERO} nor {WHOLE_IMAGE}")
    pixel = document.get("pixel_mm")
    if pixel is not None and not 0 < (pixel := _number(pixel)) < math.inf:
        raise _Fault("its pixel_mm is no distance")
    units = Task(channels, {}, {}, pixel_mm=pixel).units
    penalty = document.get(key := units.column("penalty_mm"))
    if other := next((k for k in ("penalty_mm", "penalty_px") if k != key and k in document), ""):
        raise _Fault(f"it has {other}, but its lengths are in {units.length}", f"Give {key}.")
    if penalty is not None and not 0 < (penalty := _number(penalty)) < math.inf:
        raise _Fault(f"its {key} is no distance")
    named_labels = {value: labels.get(value, _UNNAMED.format(value)) for value in values}
    rules = _lesion_rules(document.get("lesions"), units.column("ignored_up_to_mm3"))
    ignored = _ignore_label(entries, values)
    return Task(channels, named_labels, regions, foreground, penalty, rules, pixel, ignored)


def in_channel_order(names: Mapping[Any, Any]) -> list[Any]:
    """List numbered channels. As in nnU-Net, only the order of the numbers counts."""
    return [names[key] for key in sorted(names, key=int)]


def _channels(given: Any) -> tuple[TaskChannel, ...]:
    if isinstance(given, Mapping):
        is_numbered = all(str(key).isdecimal() for key in given)
        given = in_channel_order(given) if is_numbered else [{n: k} for n, k in given.items()]
    names = given.split(",") if isinstance(given, str) else given or []
    if not 1 <= len(names) <= MOST_CHANNELS:
        raise _Fault(f"it has {len(names)} channels, and not 1 to {MOST_CHANNELS}")
    return tuple(TaskChannel(f"{n:04d}", *_name_and_kind(each)) for n, each in enumerate(names))


def _is_of_photos(document: Mapping[str, Any], channels: Sequence[TaskChannel]) -> bool:
    typed = str(document.get("channels", ""))
    kinds = {kind.lower() for kind in re.findall(r"(?i)(?:=|: ')(ct|mr|pet|photo)i?(?!\w)", typed)}
    if kinds > {PHOTO}:
        fix = "Make all channels those of a 2-D image, or none."
        raise _Fault("it mixes photographs with other kinds of scan", fix)
    names = ",".join(folded(channel.name) for channel in channels)
    is_named = typed and not kinds and re.fullmatch(_OF_A_PHOTO, names)
    is_declared = str(document.get("file_ending")).lower() in PHOTO_ENDINGS
    has_photo = any(channel.kind == PHOTO for channel in channels)
    return bool(has_photo or is_named or is_declared or document.get("pixel_mm"))


def _photo_channels(channels: Sequence[TaskChannel]) -> tuple[TaskChannel, ...]:
    names = [channel.name for channel in channels]
    if len(names) == 1 and re.fullmatch(_IN_COLOUR, names[0].lower()):
        names = [*"RGBA"[: 3 + (names[0].lower() == "rgba")]]
    return tuple(TaskChannel(f"{n:04d}", name, PHOTO) for n, name in enumerate(names))


def _name_and_kind(given: Any) -> tuple[str, str]:
    if isinstance(given, Mapping) and len(given) == 1:
        ((name, kind),) = given.items()
        if not re.fullmatch(_WITH_KIND, given := f"{name}={kind}"):
            raise _Fault(f"the kind of the channel {given!r} is none of {', '.join(SCAN_KINDS)}")
    if isinstance(given, Mapping | list):
        raise _Fault("a channel is neither a name nor `name: kind`")
    if stated := re.fullmatch(_WITH_KIND, str(given)):
        return _name(stated[1]), stated[2].lower()
    words = re.findall(r"[a-z0-9]+", str(given).lower())
    kinds = (k for k, own in _KIND_WORDS.items() if any(re.fullmatch(own, w) for w in words))
    return _name(given), next(kinds, MR)


def _label_entries(labels: Any) -> list[tuple[str, Any]]:
    """The Decathlon maps each value to a name, and nnU-Net each name to one value or several."""
    if isinstance(labels, Mapping) and all(str(key).isdecimal() for key in labels):
        is_reversed = any(not isinstance(name, int | list) for name in labels.values())
        labels = [f"{name}={value}" for value, name in labels.items()] if is_reversed else labels
    return [(n, v) for n, v in _entries(labels) if not _is_background(n, v)]


def _ignore_label(entries: Iterable[tuple[str, Any]], labels: Sequence[int]) -> int | None:
    ignored = [v for name, given in entries if name.lower() == IGNORE for v in _values(given, {})]
    if ignored and (len(ignored) > 1 or {ignored[0], STORED_IGNORE_LABEL} & {*labels}):
        below = f"beside labels below {STORED_IGNORE_LABEL}"
        raise _Fault(f"its ignore label is not one value of its own, {below}")
    return ignored[0] if ignored else None


def _is_background(name: str, value: Any) -> bool:
    is_zero = re.fullmatch(r"\[?0+(\.0)?\]?", str(value))
    return bool(is_zero and re.fullmatch(r"(?i)back.?ground.*|bg|clear label|none|other|0", name))


def _entries(given: Any) -> list[tuple[str, Any]]:
    is_mapping = isinstance(given, Mapping)
    if not is_mapping and not all("=" in text for text in given):
        raise _Fault("its labels and regions are not each a name with its value, as in {liver: 1}")
    pairs = given.items() if is_mapping else (text.rpartition("=")[::2] for text in given)
    entries = [(_name(name), values) for name, values in pairs]
    for name, count in Counter(name for name, _ in entries).items():
        if count > 1:
            raise _Fault(f"the name {name!r} is given twice")
    return entries


def _values(given: Any, by_name: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    if isinstance(given, str) and re.fullmatch(r"[\d+,\s]+", given):
        given = re.findall(r"\d+", given)
    values: set[int] = set()
    for text in map(str, given if isinstance(given, list) else [given]):
        if re.fullmatch(r"\d{1,9}(\.0)?", text):
            values.add(int(float(text)))
        elif folded(text) in by_name:
            values.update(by_name[folded(text)])
        else:
            raise _Fault(f"{text[:LONGEST_NAME]!r} is no label")
    if not values or not 1 <= min(values) <= max(values) <= LARGEST_LABEL:
        raise _Fault(
            f"the values {sorted(values)[:8]} do not lie from 1 to {LARGEST_LABEL}",
            "Number the labels anew, in the references too. 0 is the background.",
        )
    return tuple(sorted(values))


def _name(given: Any) -> str:
    name = " ".join(unicodedata.normalize("NFC", str(given)).split())
    # YAML reads an unquoted no or null as no text.
    if given is None or isinstance(given, bool):
        raise _Fault("a name such as no, on or null lacks its quotes")
    if not 0 < len(name) <= LONGEST_NAME or not name.isprintable():
        raise _Fault(f"{name[:LONGEST_NAME]!r} is no name of 1 to {LONGEST_NAME} letters")
    return name


def _lesion_rules(given: Any, size: str) -> dict[str, LesionRule]:
    if not given:
        return {}
    rule = {"dilation": 1, size: 0} | ({} if given is True else given)
    dilation, ignored_mm3 = rule["dilation"], _number(rule[size])
    if len(rule) > 2 or dilation not in range(1, 11) or not ignored_mm3 < math.inf:
        raise _Fault(f"its lesions are not given by a dilation of 1 to 10 and {size}")
    return {"": LesionRule(int(dilation), ignored_mm3)}


def _number(given: Any) -> float:
    """NaN for anything else. YAML reads 1e2 as text."""
    return float(given) if re.fullmatch(r"\d+\.?\d*([eE][-+]?\d+)?", str(given)) else math.nan


def _names_by_labels(task: Task) -> dict[tuple[int, ...], set[str]]:
    names: dict[tuple[int, ...], set[str]] = {}
    for name, values in (*task.region_labels.items(), *((n, (v,)) for v, n in task.labels.items())):
        if name != _UNNAMED.format(values[0]):
            names.setdefault(values, set()).add(folded(name))
    return names
