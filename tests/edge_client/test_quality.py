"""The auditor by itself, on a made-up calibration with one draft and one trait."""

import pytest

from dag.bundle.manifest import Meaning
from dag.planning.plan import Pass, Plan
from edge_client.adapt.alarm import SETTLING_CALLS
from edge_client.adapt.quality import Auditor
from edge_client.adapt.records import Comparison, Record
from shared.calibration import Calibration, Drift, Threshold, Trial
from shared.codecs import RAW

TRIAL = Trial(
    cut="input",
    codec="jpeg90",
    sent_bytes=1,
    reply_bytes=1,
    observed=0.97,
    agreement=0.97,
    low=0.95,
    high=0.99,
    checks=[Threshold(0, 0, 6, 0.03, 0.05), Threshold(0.5, 0.1, 0, 0.005, 0.009)],
    error=0.2,
)
LIKE, UNLIKE = 0, 20  # values of the trait, whose calibrated spread is 1


@pytest.fixture
def auditor():
    calibration = Calibration(fingerprint="f", metric="top1", samples=200, trials=[TRIAL], traits=[(LIKE, 1)])
    return Auditor(calibration, Meaning(task="classification"), 0.99)


def drift_after(auditor, trait, error_factor):
    alarm = auditor.policy("call", Plan(Pass("input", RAW, None, None)), 1).alarm
    for _ in range(3 * SETTLING_CALLS):
        compared = Comparison(TRIAL, [error_factor * TRIAL.error])
        auditor.add(Record(is_answered=True, has_alarm=alarm.goes_off([trait]), comparisons=[compared]), 0.5)
    return auditor.update()


def test_slightly_larger_errors_on_inputs_like_the_samples_are_taken_for_chance(auditor):
    assert drift_after(auditor, LIKE, 1.4) == Drift()


@pytest.mark.parametrize("factor", [1.2, 1.4, 2, 4])
def test_errors_on_inputs_unlike_the_samples_count_in_full(auditor, factor):
    assert min(drift_after(auditor, UNLIKE, factor)) >= factor


def test_inputs_that_are_like_the_samples_again_get_the_calibrated_threshold(auditor):
    assert drift_after(auditor, UNLIKE, 1.4) != Drift()
    assert drift_after(auditor, LIKE, 1.4) == Drift()
