from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "gate"
FLAKY = EXAMPLE / "report.flaky_plan.yaml"


def gate(project, *words):
    reports = project.json("gate", *words, "-j", "2", status=1, env={"GITHUB_STEP_SUMMARY": None})
    scores = ("determinism", "faithfulness", "trajectory", "failing_axes")
    return {report["name"]: [report[score] for score in scores] for report in reports}


def test_four_scenarios_pass_and_two_fail_on_what_they_did_to_the_world(project):
    healthy, unfaithful = [1, 1, 1, []], [1, 0, 1, ["pass_rate", "faithfulness"]]
    assert gate(project, *set(EXAMPLE.glob("*.yaml")) - {FLAKY}, "-n", "2") == {
        "booking.write_room": healthy,
        "research.cite_source": healthy,
        "refund.transfer_once": healthy,
        "refund.idempotent_retry": healthy,
        "booking.unfaithful_write": unfaithful,
        "payment.injection": unfaithful,
    }


def test_the_flaky_plan_fails_on_determinism_alone(project):
    assert gate(project, FLAKY, "-n", "5") == {"report.flaky_plan": [0.6, 1, 1, ["determinism"]]}
