"""The key: which pseudonym stands for which patient, visit and series.

A cohort whose key has no secret holds digests, which anyone can compute from a guessed path or ID.
They are replaced with codes, while its cases stay finished and a person's edits stay as they are.
"""

import hmac
import json
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, KeysView, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from secrets import randbelow, token_hex

from segrely.core.cases.case_files import as_text
from segrely.core.errors import InputError, listed
from segrely.core.runtime.files import parse_json, read_text, write_atomically
from segrely.core.runtime.resuming import Receipt, fingerprint
from segrely.prep.convert.series import CODE, Identity, Series, digest_of
from segrely.schemas.cohort.conversion import CONVERSION_FILE, Conversion
from segrely.schemas.tables import read_table, write_table

# The codes are hashes of the identifiers, which a spreadsheet cannot shorten as it does numbers.
_NEEDED = ("case", "series", "source", "patient_code", "visit_code")
_COLUMNS = (
    *("case", "series", *(each.name for each in fields(Identity)), *_NEEDED[2:]),
    *("content", "digest", "secret"),
)
# Where a series has joined another case, the pseudonym that its own study keeps.
_JOINED_FROM = "joined_from"
_CASE = re.compile(r"(P\d{4}-(\d{4,}))_visit(\d+)")
_GROUP_AND_OTHERS = 0o077


# In a receipt: the keyed form of a seal that was made from digests.
_FORMER_SEAL = "former_seal"

log = logging.getLogger(__name__)


def key_path(raw: Path, given: Path | None) -> Path:
    """Locate the key. By default it is beside the cohort, so that no copy of that carries it."""
    folder = raw.resolve()
    return given or folder.with_name(f"{folder.name}-key.csv")


def patient_of(case: str) -> str:
    """Give the patient's part of a case's pseudonym."""
    return case.partition("_")[0]


class Key:
    """The table of pseudonyms. It only grows, so that none ever passes to another patient.

    All that the cohort holds of an identifier is made with its random secret.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        table = read_table(path, _NEEDED) if path.exists() else []
        secrets = (row["secret"] for row in table if row.get("secret"))
        self._secret = next(secrets, f"k{token_hex(16)}")
        # A key without a secret called each series by its digest.
        self.has_unkeyed_series = not all(row.get("digest") for row in table)
        for row in (row for row in table if not row.get("digest")):
            row |= {"digest": row["series"], "series": self._new_code(row["series"])}
        self._rows = {row["series"]: row for row in table}
        # By digest.
        self.codes = {row["digest"]: row["series"] for row in table}
        self._contents: dict[str, str] = {}
        own = (row for row in table if row["visit_code"])
        self._cases = {row["visit_code"]: row.get(_JOINED_FROM) or row["case"] for row in own}
        # The pseudonyms of all who have one `patient_code`, and of one ID, name and date of birth.
        self._by_code: dict[str, dict[str, Identity]] = defaultdict(dict)
        self._by_person: dict[tuple[str, ...], str] = {}
        for row in (row for row in table if row["visit_code"]):
            who = Identity(**{each.name: row.get(each.name, "") for each in fields(Identity)})
            self._meet(patient_of(row["case"]), row["patient_code"], who)
        if not all(map(_CASE.fullmatch, self._cases.values())):
            cause = "one of its cases is no pseudonym that `convert` gives."
            raise InputError(path, cause, "Restore the key as `convert` wrote it.")

    @property
    def series(self) -> KeysView[str]:
        """The codes of all known series."""
        return self._rows.keys()

    def keyed(self, text: str) -> str:
        """Hash a text with the secret."""
        return hmac.new(self._secret.encode(), text.encode(), "sha256").hexdigest()

    @property
    def makers(self) -> dict[str, str]:
        """By structure set, the code of the maker and model that wrote it."""
        return {code: row["maker"] for code, row in self._rows.items() if row.get("maker")}

    def maker_code(self, writer: str) -> str:
        """Give a maker and model a code, since they are free text."""
        return f"program-{self.keyed(writer)[:6]}"

    def add_maker(self, series: str, writer: str) -> None:
        """Enter who wrote a structure set that has been added."""
        self._rows[series] |= {"maker": self.maker_code(writer), "maker_name": writer}

    def _new_code(self, digest: str) -> str:
        return f"s{self.keyed(digest)[:12]}"

    def with_code(self, series: Series) -> Series:
        """Give a series the code that the cohort calls it by."""
        return replace(series, code=self.codes.get(series.digest) or self._new_code(series.digest))

    def code_in(self, record: Conversion, role: str) -> str:
        """Give the code of a record's scan. A stored record may have a digest in its place."""
        return self.codes.get(series := record.scans[role].series, series)

    def source_of(self, series: str) -> Path:
        """Tell where a series lay when it was last converted."""
        return Path(self._rows[series]["source"])

    def is_dicom(self, series: str) -> bool:
        """Whether a series came as DICOM."""
        return bool(self._rows[series].get("series_uid"))

    def names_of(self, cases: Collection[str]) -> dict[str, set[str]]:
        """List, by case, what its mask may be named after."""
        names, sources = {case: {case} for case in cases}, defaultdict(list)
        for row in (row for row in self._rows.values() if row["case"] in names):
            ids = (row.get(column, "") for column in ("patient_id", "accession", "study_uid"))
            if row["visit_code"]:
                names[row["case"]] |= {each.split("/")[-1] for each in ids}
                sources[row["case"]].append(Path(row["source"]).absolute())
        for case, own in sources.items():
            names[case].add(Path(os.path.commonpath(own)).name)
        return names

    def is_new(self, series: Series, case: str) -> bool:
        """Whether no earlier run had it as it is now, and for a mask, as one of this case's."""
        if not (row := self._rows.get(series.code)) or (series.is_mask and row["case"] != case):
            return True
        return row.get("content", "") not in ("", self._content_of(series))

    def _content_of(self, series: Series) -> str:
        """Hash a file that may be replaced under the same code. Empty for any other series."""
        if series.code not in self._contents and (series.is_mask or not series.is_dicom):
            with suppress(InputError):  # It stops its own case later.
                self._contents[series.code] = digest_of("c", fingerprint([series.source]))
        return self._contents.get(series.code, "")

    def name_visits(self, scans: Sequence[Series]) -> dict[str, str]:
        """Give each visit's code its case. The numbers of patients tell nothing of their IDs."""
        self._require_same_files(scans)
        numbers = [found for case in self._cases.values() if (found := _CASE.fullmatch(case))]
        last_patient = max((int(found[2]) for found in numbers), default=0)
        last_visit: Counter[str] = Counter()
        for found in numbers:
            last_visit[found[1]] = max(last_visit[found[1]], int(found[3]))

        def order(series: Series) -> tuple[str, ...]:
            who = series.identity
            return self.keyed(who.patient_id or series.patient_code), who.study_date, who.study_uid

        # So that another site's patients are not taken for these, as by a model trained here.
        cohort = numbers[0][1][:5] if numbers else f"P{randbelow(10_000):04d}"
        for series in sorted(scans, key=order):
            if series.visit_code in self._cases:
                continue
            if not (patient := self._known_patient(series)):
                last_patient += 1
                patient = f"{cohort}-{last_patient:04d}"
            self._meet(patient, series.patient_code, series.identity)
            last_visit[patient] += 1
            self._cases[series.visit_code] = f"{patient}_visit{last_visit[patient]}"
        self._review_shared_ids(scans)
        return dict(self._cases)

    def _meet(self, patient: str, code: str, who: Identity) -> None:
        self._by_code[code].setdefault(patient, who)
        if who.patient_id and all(who.person):
            self._by_person.setdefault((who.patient_id, *who.person), patient)

    def _known_patient(self, series: Series) -> str | None:
        """Two people may have one ID, and one person may have it from two issuers."""
        who, alike = series.identity, self._by_code[series.patient_code]
        by_code = (patient for patient, known in alike.items() if not who.is_other_person(known))
        return self._by_person.get((who.patient_id, *who.person)) or next(by_code, None)

    def _require_same_files(self, scans: Iterable[Series]) -> None:
        """Only its path names a NIfTI scan, and another patient's may come to lie there."""
        earlier, now = defaultdict(set), defaultdict(list)
        for row in (row for row in self._rows.values() if row.get("content")):
            earlier[row["visit_code"]].add(row["content"])
        for series in (each for each in scans if not each.is_dicom):
            now[series.visit_code].append(series)
        for visit, own in now.items():
            if earlier[visit] and earlier[visit].isdisjoint(map(self._content_of, own)):
                case = self._cases[visit]
                raise InputError(
                    own[0].source.parent,
                    f"its scans would replace {case}, and none is one of that case's.",
                    "For another patient, put them in a folder of a new name, and convert the "
                    "folder above it. For the same patient, choose a new --out.",
                )

    def _review_shared_ids(self, scans: Iterable[Series]) -> None:
        people, pseudonyms = defaultdict(set), defaultdict(set)
        for series in scans:
            who, patient = series.identity.person, patient_of(self._cases[series.visit_code])
            people[patient].add(who)
            if series.identity.patient_id:
                pseudonyms[series.identity.patient_id, who].add(patient)
        for alike in (each for each in pseudonyms.values() if len(each) > 1):
            log.warning(
                "%s have one ID, name and date of birth, from different issuers. If they are one "
                "person, give them one `patient` in cohort.csv.",
                listed(sorted(alike)),
            )
        if shared := sorted(patient for patient, known in people.items() if len(known) > 1):
            log.warning(
                "The series of %s have one patient ID, but differ in name or date of birth. If "
                "they are of different people, correct `patient` in cohort.csv.",
                listed(shared),
            )

    def add(self, series: Iterable[Series], cases: Mapping[str, str]) -> None:
        """Enter the series. `cases` gives, by series, the case where it may not be its visit's."""
        for each in series:
            is_own = not each.is_mask and each.visit_code in self._cases
            own = self._cases[each.visit_code] if is_own else ""
            self.codes[each.digest] = each.code
            self._rows.setdefault(each.code, {}).update(
                asdict(each.identity),
                case=cases.get(each.code, own),
                series=each.code,
                source=as_text(str(each.source.absolute())),
                patient_code=each.patient_code if is_own else "",
                visit_code=each.visit_code if is_own else "",
                content=self._content_of(each),
                digest=each.digest,
            )
            (row := self._rows[each.code]).pop(_JOINED_FROM, None)
            if is_own and row["case"] != own:
                row[_JOINED_FROM] = own

    def write(self) -> None:
        """Save the key for its owner's eyes alone, with the columns that a person has added."""
        rows = sorted(self._rows.values(), key=lambda row: (row["case"], row["series"]))
        empty = dict.fromkeys([*_COLUMNS, *(name for row in rows for name in row if name)], "")
        table = (empty | row | {"secret": self._secret} for row in rows)
        # From its first byte on, since a kill leaves the unfinished file.
        usual = os.umask(_GROUP_AND_OTHERS)
        try:
            write_table(self.path, list(empty), table)
        finally:
            os.umask(usual)
        with suppress(OSError):  # A default ACL outranks the mask. A Windows share has no modes.
            self.path.chmod(0o600)


def replace_digests(texts: Iterable[Path], receipts: Iterable[Path], key: Key) -> None:
    """Put codes for digests in `texts`, and in each receipt and its record. It can resume."""
    for receipt in receipts:
        record = receipt.with_name(CONVERSION_FILE)
        if (text := _translated(record, key.codes)) is None:
            continue
        # Without a readable receipt, the case is converted again.
        with suppress(InputError, KeyError, TypeError):
            seal = key.keyed(parse_json(receipt, fix="")["seal"])
            write_atomically(receipt, json.dumps({"format_version": 1, _FORMER_SEAL: seal}))
        write_atomically(record, text)
    for path in texts:
        if (text := _translated(path, key.codes)) is not None:
            write_atomically(path, text)


def was_finished(receipt: Receipt, unkeyed_inputs: str, key: Key, scratch: Path) -> bool:
    """Whether a receipt's former seal holds, which covers the record with its digests."""
    (record,) = (path for path in receipt.outputs if path.name == CONVERSION_FILE)
    try:
        former = parse_json(receipt.path, fix="")[_FORMER_SEAL]
    except (InputError, KeyError, TypeError):
        return False
    digests = {code: digest for digest, code in key.codes.items()}
    write_atomically(as_it_was := scratch / record.name, _translated(record, digests) or "")
    outputs = [as_it_was if path == record else path for path in receipt.outputs]
    return bool(former == key.keyed(fingerprint(outputs, unkeyed_inputs, record.parent.name)))


def _translated(path: Path, codes: Mapping[str, str]) -> str | None:
    """Read a file with `codes` replaced. None if it holds none of them."""
    text = read_text(path) if path.is_file() else ""
    changed = re.sub(CODE, lambda found: codes.get(found[0].lower(), found[0]), text, flags=re.I)
    return None if changed == text else changed
