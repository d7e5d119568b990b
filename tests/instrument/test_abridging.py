import json

from hypothesis import given
from hypothesis import strategies as st

from reflight_otel.instrument.abridging import Abridger

awkward = st.text('ab"\\]}{[,:é', max_size=12)
turns = st.fixed_dictionaries({"role": awkward, "content": awkward | st.lists(awkward, max_size=2)})


@given(
    st.lists(st.tuples(st.integers(0, 3), st.lists(turns, min_size=1, max_size=3)), max_size=6),
    st.sampled_from([None, 1]),
)
def test_only_leading_turns_are_ever_left_out(edits, indent):
    abridger, messages = Abridger(), [{"role": "system", "content": "x" * 5000}]
    for dropped, added in edits:
        messages = messages[: max(1, len(messages) - dropped)] + added
        request = {"tools": [{"input": [1]}], "messages": messages, "model": str(len(messages))}
        body = json.dumps(request, indent=indent, ensure_ascii=False).encode()
        short = json.loads(abridger.abridged(body))
        assert short == {**request, "messages": messages[-len(short["messages"]) :]}


def test_a_growing_conversation_is_not_read_again():
    abridger, messages = Abridger(), []
    for turn in range(50):
        messages.append({"role": "user", "content": f"{turn} " * 500})
        short = abridger.abridged(json.dumps({"messages": messages}).encode())
    assert json.loads(short)["messages"] == messages[-2:]


def test_what_is_not_such_a_request_is_left_whole():
    for body in (b"x" * 5000, b'{"messages": []}' + b" " * 5000, b'{"a": "' + b"x" * 5000):
        assert Abridger().abridged(body) == body
