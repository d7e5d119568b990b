"""Flipped bytes seldom give valid JSON of the wrong shape, so these change whole values."""

import json

ODD = [None, True, -1, 2**63, 10**400, 1e308, float("nan"), "", "\ud800", "1", [], [[]], {}]


def places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


def _changed(text, chance):
    document = json.loads(text)
    found = list(places(document))
    (node, key), (other, its_key) = chance.choice(found), chance.choice(found)
    if isinstance(node[key], str) and node[key].startswith(("{", "[")) and chance.random() < 0.8:
        node[key] = _changed(node[key], chance)
    elif chance.random() < 0.2:
        del node[key]
    else:
        node[key] = json.loads(json.dumps(chance.choice([*ODD, *[other[its_key]] * 5])))
    return json.dumps(document)


def with_a_value_changed(data, chance):
    """None if the line that was picked holds no JSON."""
    lines = data.split(b"\n")
    at = chance.choice([n for n, line in enumerate(lines) if b"{" in line] or [0])
    head, brace, rest = (b"", b"", lines[at]) if data[:1] == b"[" else lines[at].partition(b"{")
    try:
        lines[at] = head + _changed(brace + rest, chance).encode()
    except (ValueError, IndexError, RecursionError):
        return None
    return b"\n".join(lines)
