"""Finding the case that a mask belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from segrely.core.cases.file_names import as_text
from segrely.prep.convert.series import SEG, Series

# Folders are also named after a sequence, or by a small number.
_NO_NAME = r"\d\d?|t[12]\w*|flair|seg\w*|labels?|masks?|brain|nii|gz|nifti|dicom"


class MaskOwners:
    """`cases` gives the case of each visit's code. `root` is the export's folder.

    `earlier` gives the names of each case that is converted, and is not among these scans.
    """

    def __init__(
        self,
        root: Path,
        scans: Iterable[Series],
        cases: Mapping[str, str],
        earlier: Mapping[str, Iterable[str]],
    ) -> None:
        self._root, self._cases = root, cases
        self._by_uid: dict[str, set[str]] = defaultdict(set)
        self._by_name: dict[tuple[str, ...], set[str]] = defaultdict(set)
        self._under: dict[Path, set[str]] = defaultdict(set)
        for scan in scans:
            case, who = cases[scan.visit_code], scan.identity
            self._by_uid[who.series_uid].add(case)
            folders = [at for at in (scan.source, *scan.source.parents) if at.is_relative_to(root)]
            for folder in folders:
                self._under[folder].add(case)
            names = [case, who.accession, who.patient_id.split("/")[-1]]
            names.append(who.study_uid.split("/")[-1])
            names += [folder.name for folder in folders[:-1] if folder.is_dir()]
            for name in names:
                self._by_name[_tokens(name)].add(case)
        taken = set(self._by_name)
        for case, own in earlier.items():
            for tokens in set(map(_tokens, own)) - taken:
                self._by_name[tokens].add(case)
        self._by_name.pop((), None)

    def case_of(self, mask: Series, tree: Path) -> str:
        """Empty unless just one case fits. `tree` is the folder in which the mask was found."""
        if mask.modality == SEG:
            drawn_on = {case for uid in mask.drawn_on_uids for case in self._by_uid.get(uid, ())}
            return _only(drawn_on) or self._cases.get(mask.visit_code, "")
        around = (at for at in mask.source.parents if at in self._under and tree == self._root)
        folder = next(around, None)
        below = mask.source.relative_to(folder or tree).as_posix()
        fitting = self._named_in(_tokens(below))
        # At the top, P7-seg.nii.gz is not the mask of the export's only case, unless that is P7.
        is_unknown = folder == self._root and not fitting and re.search(r"(?i)(?<!t)\d", below)
        if folder and not is_unknown:
            fitting.append(self._under[folder])
        return _only(set.intersection(*fitting)) if fitting else ""

    def _named_in(self, tokens: tuple[str, ...]) -> list[set[str]]:
        """For each of the longest names in a path, such as a patient's, the cases that fit."""
        spans = [
            (start, stop)
            for start in range(len(tokens))
            for stop in range(start + 1, len(tokens) + 1)
            if tokens[start:stop] in self._by_name
        ]
        return [
            self._by_name[tokens[start:stop]]
            for start, stop in spans
            if not any(a <= start and stop <= b and b - a > stop - start for a, b in spans)
            and not re.fullmatch(_NO_NAME, " ".join(tokens[start:stop]))
        ]


def _tokens(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", as_text(name).casefold()))


def _only(cases: set[str]) -> str:
    return next(iter(cases)) if len(cases) == 1 else ""
