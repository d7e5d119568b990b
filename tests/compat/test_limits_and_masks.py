import openai
import pytest

from reflight_otel import compat as reflight
from tests.compat.programs import Scripted, ask_openai, loop, record_a_sum


def test_the_dollar_cap_stops_openai_and_the_kill_replays(run_dir, server):
    def program(session):
        client = session.wrap_openai(openai.OpenAI)
        with pytest.raises(reflight.GovernorKill, match="the cap is"):
            for turn in range(9):
                ask_openai(client, str(turn))

    program(reflight.record(run_dir, governor=reflight.Governor(max_cost_usd=0.00003)))
    *_, error, end = reflight.read_events(run_dir)
    assert (error["error_type"], end["status"]) == ("GovernorKill", "killed")
    with reflight.replay(run_dir) as session:
        program(session)
    assert session.replayed_status == "killed"
    assert len(server.requests) == 2


def test_an_unpriced_model_is_not_free(run_dir, server):
    session = reflight.record(run_dir, governor=reflight.Governor(max_cost_usd=1))
    with pytest.raises(reflight.GovernorKill, match="no known price"):
        ask_openai(session.wrap_openai(openai.OpenAI()), model="home-made")


def test_the_cache_keeps_no_error_and_the_loop_breaker_kills(run_dir):
    outcomes = [1, 0]
    governor = reflight.Governor(loop_breaker=3, cache_tool_calls=True)
    session = reflight.record(run_dir, tools={"f": lambda: 1 / outcomes.pop()}, governor=governor)
    assert [session.execute("f", {}, "x")[1] for _ in range(3)] == [True, False, False]
    with pytest.raises(reflight.GovernorKill):
        session.execute("f", {}, "x")
    assert (governor.stats()["cache_hits"], governor.cache_misses) == (1, 2)
    calls = [event for event in reflight.read_events(run_dir) if event["type"] == "tool_call"]
    assert [event.get("cached") for event in calls] == [None, None, True]


def test_a_masked_result_replays_without_the_rule(run_dir, tmp_path):
    secrets = "CUST-4816 ann@example.com 078-05-1120"
    record_a_sum(run_dir, lambda a, b: secrets, redact=reflight.redact_common(r"CUST-\d+"))
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*.jsonl"))
    assert not [secret for secret in secrets.split() if secret.encode() in written]
    assert loop(reflight.replay(run_dir), "add") == "3"


def test_a_masked_prompt_needs_the_rule_again(run_dir):
    rule = reflight.redact_patterns(r"CUST-\d+")
    record_a_sum(run_dir, task="for CUST-4816", redact=rule)
    with pytest.raises(reflight.ReplayDivergence, match="the same redact="):
        loop(reflight.replay(run_dir), "for CUST-4816")
    assert loop(reflight.replay(run_dir, redact=rule), "for CUST-4816") == "3"
    with pytest.raises(reflight.ReflightError, match="rules that were not given"):
        reflight.fork(run_dir, 2, Scripted())


def test_a_function_of_events_is_refused(run_dir):
    with pytest.raises(reflight.ReflightError, match="function of events"):
        reflight.record(run_dir, redact=lambda event: event)
    assert not run_dir.exists()
