import json

from hypothesis import given
from hypothesis import strategies as st

from reflight_otel.providers.apis import API_BY_ID
from reflight_otel.providers.repeats import Requests
from reflight_otel.schemas.payload import Payload, Splitter
from tests.analysis.agents import TOOLS

CHAT = API_BY_ID["openai.chat"]
_WORDS = st.sampled_from(["é😀", '"}]', "\\", "long " * 900])
_TURNS = st.builds(lambda text: {"role": "user", "content": [{"text": text}] * 2}, _WORDS)
_EDITS = st.tuples(st.integers(0, 8), st.lists(_TURNS, max_size=3), st.integers(1, 3))


@given(st.lists(_EDITS, max_size=6), st.booleans(), st.sampled_from([None, 1]), st.booleans())
def test_skipping_what_repeats_reads_the_same_as_parsing_it_all(edits, tools_first, indent, cut):
    requests, splitter, turns = Requests(), Splitter(), []
    for kept, added, tools in edits:
        turns = turns[:kept] + added
        members = [("messages", turns), ("tools", TOOLS[:tools])]
        document = dict(members[::-1] if tools_first else members)
        data = json.dumps(document, indent=indent, ensure_ascii=False).encode()
        body = requests.read(CHAT, splitter.split(data) if cut else Payload.of(data))
        assert (body.turns, body.document["tools"]) == (turns, TOOLS[:tools])


def test_only_new_turns_are_parsed():
    requests, turns = Requests(), []
    for number in range(20):
        turns.append({"role": "user", "content": f"{number} " * 3000})
        data = json.dumps({"messages": turns, "model": "m"}).encode()
        assert requests.read(CHAT, Payload.of(data)).document["messages"] == turns[-1:]
