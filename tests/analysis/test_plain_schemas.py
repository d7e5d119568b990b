from typing import Literal

import pydantic
from hypothesis import given, settings
from hypothesis import strategies as st

from reflight_otel.analysis.rules.plain_schemas import surely_fits
from reflight_otel.analysis.rules.schema_check import violations

SCALARS = [None, True, False, 0, 1, 1.0, 2.5, "", "a"]
VALUES = [*SCALARS, [], [1], [True], ["a", 0], {}, {"a": 1}, {"a": True}, {"b": "a", "a": [1]}]
TYPES = st.sampled_from(["string", "integer", "number", "boolean", "null", "array", "object"])
NAMES = st.sampled_from(["a", "b"])
LIMITS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"]
SIZES = ["minLength", "maxLength", "minItems", "maxItems"]


def keywords(names, arguments):
    return st.tuples(st.sampled_from(names), arguments)


LEAVES = st.one_of(
    keywords(["type"], TYPES | st.lists(TYPES, max_size=2)),
    keywords([*LIMITS, *SIZES], st.integers(1, 2)),
    keywords(["const"], st.sampled_from(VALUES)),
    keywords(["enum"], st.lists(st.sampled_from(VALUES), max_size=3)),
    keywords(["required"], st.lists(NAMES, max_size=2)),
    keywords(["$ref"], st.just("#/$defs/a")),
)
SCHEMAS = st.recursive(
    st.lists(LEAVES, min_size=1, max_size=2).map(dict),
    lambda inner: st.lists(
        LEAVES
        | keywords(["items", "additionalProperties", "not"], inner | st.booleans())
        | keywords(["anyOf", "allOf", "oneOf", "prefixItems"], st.lists(inner, max_size=2))
        | keywords(["properties", "patternProperties"], st.dictionaries(NAMES, inner)),
        max_size=2,
    ).map(dict),
    max_leaves=4,
)


@settings(max_examples=200)
@given(SCHEMAS)
def test_the_glance_passes_nothing_that_jsonschema_refuses(schema):
    schema = {"$defs": {"a": {"type": "integer"}}, **schema}
    for value in VALUES:
        assert not (surely_fits(schema, value) and violations(schema, value)), value


def test_a_pydantic_models_schema_needs_only_a_glance():
    class Item(pydantic.BaseModel, extra="forbid"):
        size: Literal["s", "m"]
        count: int = pydantic.Field(gt=0)

    class Order(pydantic.BaseModel):
        items: list[Item]
        note: str | None = None

    schema = Order.model_json_schema()
    assert surely_fits(schema, {"items": [{"size": "s", "count": 1}], "note": None})
    assert not surely_fits(schema, {"items": [{"size": "s", "count": 0}]})
