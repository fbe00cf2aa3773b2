"""Matching the names of structures to a task's labels.

A name matches whole or not at all, so a margin, a helper or a part of an organ, such as
`SpinalCord_PRV`, `Liver-PTV`, `z_Bladder` or `Lung~`, is never taken for the organ.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from segrely.core.errors import InputError

_SIDES = {"left": ("l", "lt", "left"), "right": ("r", "rt", "right")}
_WORDS = {
    **{word: side for side, words in _SIDES.items() for word in words},
    **{"glnd": "gland", "nrv": "nerve", "oesophagus": "esophagus", "tumor": "tumour"},
    **{"femoral": "femur", "submand": "submandibular"},
}
# Each line is one structure. Without a side, it holds for either side too.
_SYNONYMS = (
    ("bladder", "urinary bladder"),
    ("small bowel", "small intestine"),
    ("large bowel", "large intestine"),
    ("mandible", "bone mandible"),
    ("aorta", "a aorta"),
    ("inferior vena cava", "ivc", "v venacava i"),
    ("chiasm", "optic chiasm"),
    ("parotid", "parotid gland"),
    ("submandibular", "submandibular gland"),
    ("thyroid", "thyroid gland"),
    ("adrenal", "adrenal gland"),
    ("pituitary", "pituitary gland"),
    ("lacrimal", "lacrimal gland"),
    ("lung lul", "lung upper lobe left"),
    ("lung lll", "lung lower lobe left"),
    ("lung rul", "lung upper lobe right"),
    ("lung rml", "lung middle lobe right"),
    ("lung rll", "lung lower lobe right"),
)
# In a spelling, it joins the structures that together make a label.
_AND = " + "

Words = tuple[str, ...]


def _words(name: str) -> Words:
    plain = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    plain = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", plain.strip()).casefold()
    # TG-263 subtracts with a hyphen, and starts a helper with an underscore.
    plain = re.sub(r"(?<=\w)\s*-\s*(?=[gcip]tv)", " minus ", re.sub(r"^_", "helper ", plain))
    return tuple(_WORDS.get(word, word) for word in re.findall(r"[^\W_]+|[~+!?*]", plain))


def _forms(words: Words) -> set[str]:
    """Spell a name in every way that counts as the same: in any order, or without separators."""
    forms = {" ".join(sorted(words)), "".join(words)}
    if len(sides := [word for word in words if word in _SIDES]) == 1:
        organ = "".join(word for word in words if word not in _SIDES)
        forms |= {form for side in _SIDES[sides[0]] for form in (organ + side, side + organ)}
    return forms


def _forms_of(name: str) -> set[str]:
    # The second keeps letters together that only their case would part, as in PTVn.
    return _forms(_words(name)) | _forms(_words(name.lower()))


def _synonyms(name: str) -> set[str]:
    words, found = _words(name), set[str]()
    side = tuple(word for word in words if word in _SIDES)
    for names in _SYNONYMS:
        for added in {(), side}:
            if any(_forms((*_words(each), *added)) & _forms(words) for each in names):
                found.update(*(_forms((*_words(each), *added)) for each in names))
    return found


def _sides(name: str) -> set[str]:
    return _SIDES.keys() & set(_words(name))


class AmbiguousNames(LookupError):
    """Several structures of a set have the name of one label."""

    def __init__(self, label: int, numbers: Sequence[int]) -> None:
        super().__init__(label, numbers)
        self.label, self.numbers = label, numbers


class Spellings:
    """The names under which a task's labels are sought. `source` is the task's file."""

    def __init__(
        self, labels: Mapping[int, str], given: Mapping[int, Sequence[str]], source: Path
    ) -> None:
        self._labels: dict[str, int] = {}
        self._unions: dict[int, list[list[set[str]]]] = defaultdict(list)
        own = [(label, name) for label, name in labels.items()]
        for label, name in (*own, *((v, n) for v, names in given.items() for n in names)):
            if _sides(name) and _sides(labels[label]) and _sides(name) != _sides(labels[label]):
                cause = f"it gives {labels[label]} the spelling {name!r}, of the other side."
                raise InputError(source, cause, "Move that spelling to its own label.")
            if _AND in name:
                parts = name.split(_AND)
                self._unions[label].append([_forms_of(part) | _synonyms(part) for part in parts])
            for form in _forms_of(name):
                if (other := self._labels.setdefault(form, label)) != label:
                    cause = f"the name {name!r} could be {labels[other]} or {labels[label]}."
                    raise InputError(source, cause, "Keep each name for one label.")
        for label, name in own:
            self._labels = dict.fromkeys(_synonyms(name), label) | self._labels

    def label_of(self, name: str) -> int | None:
        """The label that a structure of this name is, alone."""
        found = {self._labels[form] for form in _forms_of(name) if form in self._labels}
        return found.pop() if len(found) == 1 else None

    def labels_in(self, names: Iterable[str]) -> set[int]:
        """The labels of which any of these structures is the whole or a part."""
        names = list(names)
        forms = {form for name in names for form in _forms_of(name)}
        joined = (v for v, own in self._unions.items() if any(p & forms for u in own for p in u))
        return {*filter(None, map(self.label_of, names)), *joined}

    def matched(self, names: Mapping[int, str], *, is_strict: bool) -> dict[int, tuple[int, ...]]:
        """Give each label the numbers of its structures. Raises `AmbiguousNames`.

        One structure comes before a union. With `is_strict`, a union needs all its parts.
        """
        alone: dict[int, list[int]] = defaultdict(list)
        for number, name in names.items():
            if label := self.label_of(name):
                alone[label].append(number)
        found = {label: [numbers] for label, numbers in alone.items()}
        forms = {number: _forms_of(name) for number, name in names.items()}
        for label in self._unions.keys() - found.keys():
            unions = [
                [[number for number in forms if forms[number] & part] for part in union]
                for union in self._unions[label]
            ]
            parts = max(unions, key=lambda union: (all(union), sum(map(bool, union))))
            if all(parts) or (any(parts) and not is_strict):
                found[label] = [part for part in parts if part]
        for label, parts in sorted(found.items()):
            if several := next((part for part in parts if part[1:]), None):
                raise AmbiguousNames(label, several)
        return {label: tuple(part[0] for part in found[label]) for label in sorted(found)}
