"""An audit's answers and verdict, in words."""

from collections.abc import Sequence

from segrely.core.errors import listed
from segrely.metrics.summaries.audit import (
    FEWEST_TO_CALIBRATE,
    Audit,
    NoBaseline,
    is_empty,
    least_stable,
    mean_stability,
)
from segrely.report.audit.history import drift_finding, has_power
from segrely.report.common.rendering import Finding
from segrely.report.common.wording import (
    condition_in_words,
    counted,
    number,
    p_value,
    predictor_name,
)
from segrely.schemas.cohort.conversion import StoppedCase
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.calibration import Calibration, StabilitySummary
from segrely.schemas.results.history import BEFORE_CHANGE, OF_CALIBRATION
from segrely.schemas.results.run_records import SiteTest

# What of the calibration's baseline an audit shares, or why nothing.
Shared = Sequence[StabilitySummary] | NoBaseline

NO_ACCURACY = (
    "Accuracy was not measured. A model can be stable, confident and wrong, and only labelled "
    "cases can show that."
)
_FLAGS = "Which cases look suspect?"


def findings_of(audit: Audit, calibration: Calibration | None, shared: Shared) -> list[Finding]:
    """The audit's three cards: drift, the masks' stability, and suspect cases."""
    has_signals = bool(calibration and calibration.signals)
    why = "That needs a calibration from one site's probabilities." if calibration else _lack(audit)
    return [
        drift_finding(audit.period),
        _stability(audit, mismatch_of(calibration, shared)),
        _flags(audit) if has_signals else Finding(_FLAGS, "Not tested", why),
    ]


def verdict_of(
    audit: Audit, findings: Sequence[Finding], note: str = "", stopped: Sequence[StoppedCase] = ()
) -> str:
    """The verdict in a paragraph. `note` says why the calibration may not be of this model."""
    alarms, empty = [each.sign for each in findings if each.sign], sum(map(is_empty, audit.cases))
    if signs := alarms + [f"the model finds nothing in {counted(empty, 'case')}"] * bool(empty):
        said = [f"There are warning signs: {'; '.join(signs)}."]
    elif has_power(audit.period) or (audit.stability_test and audit.stability_test.has_power):
        said = ["The tests that could be made found no warning sign for the cohort as a whole."]
    else:
        said = ["No test of the cohort could be made, so this is no all-clear."]
    if alarms:
        said.append(_false_signs(audit))
    if (
        audit.baseline is None
        and not audit.stability_test
        and any(least_stable(case)[1] for case in audit.cases)
    ):
        said.append("Stability is described and not judged, as no calibration gives it a baseline.")
    unjudged = {
        "flagged": audit.has_signals and audit.flagged is None,
        "called unstable": audit.baseline and audit.unstable is None,
    }
    if any(unjudged.values()):
        said.append(
            f"No case could be {' or '.join(word for word, holds in unjudged.items() if holds)}, "
            f"as the calibration has no threshold for {_share(audit.false_alarms)} false alarms."
        )
    said += [f"There is {note}."] if note else []
    if stopped:
        patients = counted(len({each.patient for each in stopped}), "patient")
        said.append(
            f"The audit lacks {counted(len(stopped), 'case')} of {patients}, which `convert` "
            f"stopped: {listed([each.case for each in stopped])}."
        )
    return " ".join([*said, NO_ACCURACY, _next_step(audit)])


def _false_signs(audit: Audit) -> str:
    rate, said = audit.period.false_alarms, "Where nothing changes, the chance of ever getting"
    if audit.stability_test is None:
        return f"{said} a false alarm of drift is at most {_share(rate)}."
    return (
        f"{said} a false sign is at most {_share(min(2 * rate, 1))}: {_share(rate)} for drift, and "
        f"{_share(rate)} for stability."
    )


def mismatch_of(calibration: Calibration | None, shared: Shared) -> str:
    """Why a site's calibration gives this audit no baseline, and what to do. Empty otherwise."""
    again = "run `segrely study` on its patients again, with these corruptions, and fit it anew"
    if shared is NoBaseline.NOT_RECORDED:
        return f"The calibration has no baseline. For one, {again}."
    if calibration and shared is NoBaseline.OTHER_PREDICTOR:
        of = predictor_name(calibration.predictor)
        return f"The calibration's baseline is of the {of}. For one of these masks, {again}."
    if calibration and (own := calibration.stability) and shared is NoBaseline.OTHER_CORRUPTIONS:
        seed = "" if own.seed is None else f" and seed {own.seed}"
        return (
            "The calibration's baseline is of other corruptions: "
            f"{listed(own.summaries[0].conditions)}, with corruptions_version "
            f"{own.corruptions_version}{seed}. Give a `--study` with those, or {again}."
        )
    return ""


def too_few_to_calibrate(audit: Audit) -> str:
    """Why the random sample is not for a calibration."""
    if audit.new_patients >= FEWEST_TO_CALIBRATE:
        return f"A calibration needs {FEWEST_TO_CALIBRATE} patients: for one, raise `--sample`."
    return f"This cohort is too small for its own calibration, which needs {FEWEST_TO_CALIBRATE}."


def _next_step(audit: Audit) -> str:
    if audit.period.alarm_at:
        lacking = max(audit.needed - len(audit.sample), 0)
        which = [f"the sample of {counted(len(audit.sample), 'case')}"] * bool(audit.sample)
        which += [f"at least the next {counted(lacking, 'new patient')}"] * bool(lacking)
        return f"For a guarantee, label {' and '.join(which)}, and calibrate on them alone."
    roles = {entry.role for entry in audit.period.entries}
    if audit.is_guaranteed:
        said = (
            f"The guarantees {'are back' if BEFORE_CHANGE in roles else 'apply'} for new patients "
            "like the calibration's, and need no more labelling."
        )
        if audit.sample:
            return f"{said} If you want to measure accuracy, label the optional random sample."
        if OF_CALIBRATION in roles:
            return f"{said} Its own patients are not tested, so audit again as new ones come."
        return f"{said} Audit again as new ones come."
    if not audit.sample:
        return "The model was trained on all these patients, so audit others."
    patients = counted(len(audit.sample), "patient")
    if audit.can_calibrate:
        return f"Label the random sample of {patients} before you rely on these masks."
    return (
        f"Label the random sample of {patients}, and score the model on it with `segrely study`, "
        f"before you rely on these masks. {too_few_to_calibrate(audit)}"
    )


def _lack(audit: Audit, what: str = "That needs a calibration") -> str:
    """The advice to make a calibration, or why this cohort is too small for one."""
    if audit.new_patients >= FEWEST_TO_CALIBRATE:
        # Against their own calibration, patients would pass every test.
        return (
            f"{what}. Make one as told under “Which cases to label”, for audits of other patients."
        )
    return (
        f"{what}, which takes at least {FEWEST_TO_CALIBRATE} labelled patients who are new to the "
        f"model. This cohort has {audit.new_patients or 'none'} to label."
    )


def _stability(audit: Audit, mismatch: str) -> Finding:
    question, cases = "Are the masks less stable than the calibration's?", audit.cases
    if sign := audit.period.less_stable:
        detail = f"Their stability was found lower {_evidence(sign)} That stays for this baseline."
        detail += f" {_unstable_cases(audit)}" if audit.baseline else ""
        return Finding(
            question, "Yes", detail, sign="the masks are less stable than the calibration's"
        )
    means = {c: mean_stability(cases, c) for c in cases[0].overlaps if c != CLEAN.name}
    if not (measured := [condition for condition, mean in means.items() if mean.patients]):
        why = "Every mask is empty." if means else "The study has no corruption."
        return Finding(question, "Not measured", why)
    if audit.baseline is None:
        worst = min(measured, key=lambda condition: means[condition].value)
        detail = (
            f"They move most under {condition_in_words(worst)}, to a mean Dice of "
            f"{number(means[worst].value, 3)} with the clean mask. Good masks move too, so only a "
            "baseline can tell if that is unusual. "
        )
        lack = mismatch or _lack(audit, "A baseline needs a site's own calibration")
        return Finding(question, "Not judged", detail + lack)
    test, of_cases = audit.stability_test, _unstable_cases(audit)
    if test is None or not test.has_power:
        return Finding(question, "Not tested", f"{_untested(test)} {of_cases}")
    detail = f"Their stability is not clearly lower {_evidence(test)} {of_cases}"
    return Finding(question, "Not clearly", detail)


def _unstable_cases(audit: Audit) -> str:
    if audit.unstable is None:
        return "No single case is judged, as the baseline has no threshold for this rate."
    return (
        f"Unstable cases: {audit.unstable} of {len(audit.cases)}. Cohorts like the calibration's "
        f"have up to {_share(audit.false_alarms)} on average, and by chance sometimes more."
    )


def _flags(audit: Audit) -> Finding:
    if (flagged := audit.flagged) is None:
        why = "The calibration has no threshold for this rate of false alarms."
        return Finding(_FLAGS, "Not tested", why)
    detail = (
        f"Of good cases like the calibration's, at most {_share(audit.false_alarms)} are flagged "
        "on average, and by chance sometimes more. A case that is not flagged can still be wrong."
    )
    detail += " After the alarm, flags may tell only of the change." * bool(audit.period.alarm_at)
    return Finding(_FLAGS, f"{flagged} of {len(audit.cases)}", detail)


def _untested(test: SiteTest | None) -> str:
    if test is None:
        return "The test needs masks of patients who are new to the model and the calibration."
    return f"No alarm is possible with only {_counts(test)}."


def _counts(test: SiteTest) -> str:
    return f"{counted(test.patients, 'patient')} against {test.calibration_patients}"


def _evidence(test: SiteTest) -> str:
    return (
        f"({_counts(test)}, p {'' if test.p < 0.001 else '= '}{p_value(test.p)}; an alarm needs "
        f"{test.false_alarms:.3g} or less)."
    )


def _share(rate: float) -> str:
    return f"{100 * rate:g}%"
