"""A PET's unit, and the factor that turns its values into body-weight SUV."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from pydicom import Dataset

SUV = "SUV (body weight)"
_UNITS = {"BQML": "Bq/mL", "CNTS": "counts", "CPS": "counts/s", "PROPCNTS": "proportional counts"}
_UNKNOWN = "an unknown unit"
_PHILIPS_FACTOR, _GE_SCAN_TIME = (0x7053, 0x1000), (0x0009, 0x100D)
# Outside these, a tag was typed in grams or in MBq.
_WEIGHT_KG, _DOSE_BQ = (0.5, 400), (1e5, 1e11)
_MOST_HALF_LIVES = 10
# With a longer half-life, the time of day alone does not tell the day of the injection.
_SHORT_LIFE_S = 3 * 3600


@dataclass(frozen=True)
class Scale:
    """The unit in which a PET is stored, and how to make SUV of it."""

    stored_unit: str
    # None if the tags do not allow it. `obstacle` then says why.
    to_suv: float | None
    obstacle: str = ""


class _Obstacle(Exception):
    """Why there is no SUV."""


def scale_of(headers: Sequence[Dataset]) -> Scale:
    """Work out a series' scale from all its headers."""
    header, units = headers[0], {str(each.get("Units") or "").upper() for each in headers}
    unit = units.pop() if len(units) == 1 else ""
    if unit == "GML" and str(header.get("SUVType") or "BW") == "BW":
        return Scale(SUV, 1.0)
    stored = _UNITS.get(unit, _UNKNOWN)
    if unit == "CNTS" and (factor := _number(_private(header, _PHILIPS_FACTOR, "philips"))):
        return Scale(stored, factor)
    try:
        if unit != "BQML":
            raise _Obstacle("its values are no activity in Bq/mL")
        return Scale(stored, _factor(headers))
    except _Obstacle as obstacle:
        return Scale(stored, None, str(obstacle))


def _factor(headers: Sequence[Dataset]) -> float:
    header = headers[0]
    (drug, *_) = header.get("RadiopharmaceuticalInformationSequence") or [Dataset()]
    weight_kg, dose = (
        _number(header.get("PatientWeight")),
        _number(drug.get("RadionuclideTotalDose")),
    )
    if not _WEIGHT_KG[0] <= weight_kg <= _WEIGHT_KG[1]:
        raise _Obstacle("it has no patient's weight in kg")
    if not _DOSE_BQ[0] <= dose <= _DOSE_BQ[1]:
        raise _Obstacle("it has no injected dose in Bq")
    if (corrected_to := header.get("DecayCorrection")) == "ADMIN":
        return 1000 * weight_kg / dose
    if corrected_to != "START":
        raise _Obstacle("it is not corrected for decay")
    if not (half_life_s := _number(drug.get("RadionuclideHalfLife"))):
        raise _Obstacle("it has no half-life")
    start = _start(headers)
    injections = [_moment(drug.get("RadiopharmaceuticalStartDateTime"))]
    # Anonymisers shift some dates and not others, so the time of day is the second choice.
    clock = drug.get("RadiopharmaceuticalStartTime") or (
        injections[0] and f"{injections[0]:%H%M%S}"
    )
    if half_life_s < _SHORT_LIFE_S and (today := _moment(f"{start:%Y%m%d}{clock or ''}")):
        injections += [today, today - timedelta(days=1)]
    for injection in filter(None, injections):
        if (
            0
            <= (half_lives := (start - injection).total_seconds() / half_life_s)
            < _MOST_HALF_LIVES
        ):
            return float(1000 * weight_kg / (dose * 2**-half_lives))
    raise _Obstacle("it has no time of injection before the scan")


def _start(headers: Sequence[Dataset]) -> datetime:
    """The moment to which the values are corrected."""

    def moment(header: Dataset, of: str) -> datetime | None:
        return _moment(f"{header.get(f'{of}Date') or ''}{header.get(f'{of}Time') or ''}")

    series = moment(headers[0], "Series")
    acquired = [each for header in headers if (each := moment(header, "Acquisition"))]
    if series and series <= min(acquired, default=series):
        return series
    # A series that was reconstructed again has the time of that.
    if scanned := _moment(_private(headers[0], _GE_SCAN_TIME, "ge")):
        return scanned
    raise _Obstacle("its series' time is missing, or later than its acquisition")


def _private(header: Dataset, tag: tuple[int, int], maker: str) -> object:
    if tag not in header or not str(header.get("Manufacturer")).lower().startswith(maker):
        return None
    value = header[tag].value
    return value.decode("ascii", "replace").strip("\0 ") if isinstance(value, bytes) else value


def _moment(text: object) -> datetime | None:
    """Read a date with at least its hour and minute. All times of a scanner share one zone."""
    found = re.match(r"\d{12}(\d\d)?", str(text).replace(":", "").strip())
    try:
        return datetime.strptime(found[0].ljust(14, "0"), "%Y%m%d%H%M%S") if found else None
    except ValueError:
        return None


def _number(value: object) -> float:
    """0 for anything but a positive number."""
    try:
        number = float(str(value))
    except ValueError:
        return 0.0
    return number if 0 < number < math.inf else 0.0
