"""Damaging a file's bytes, or its JSON. Each function notes what it did in `log`."""

import json
import math

from formats import safetensors, safetensors_parts

NUMBERS = [0, 1, -1, 2, 3, 17, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, -(2**63)]
_NESTED = "<deeply nested>"
_VALUES = [
    *NUMBERS, 2**64, 10**400, 0.5, -0.5, 1e308, float("nan"), float("inf"), None, None, True, False,
    "", "x", "0", "\0", "\ud800", "float64", "__class__", [], [], [[]], [0], [None], ["x"], [1, 2],
    [2**31, 2**31], [1] * 40, {}, {}, {"x": 1}, {"type": "ReLU"}, {"type": "SGD"}, _NESTED,
]  # fmt: skip


def damaged(rng, log, content, pieces=()):
    """`pieces` are bytes that mean something in the format."""
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        # Headers and directories lie at the ends.
        near = min(int(rng.expovariate(1 / 50)), len(content))
        start = rng.choice([near, len(content) - near, *[rng.randint(0, len(content))] * 2])
        kind = rng.choice(["flip", "flip", "number", "number", "cut", "drop", "splice", "insert"])
        if pieces and rng.random() < 0.6:
            length, new = rng.choice([0, 0, 1, 3]), rng.choice(pieces)
        elif kind == "flip":
            length, new = 1, bytes(b ^ 1 << rng.randrange(8) for b in content[start : start + 1])
        elif kind == "number":
            length = rng.choice([1, 2, 4, 4, 8])
            number = rng.choice(NUMBERS) % 256**length
            new = number.to_bytes(length, rng.choice(["little", "big"]))
        elif kind in ("cut", "drop"):
            length, new = len(content) if kind == "cut" else rng.randint(1, 16), b""
        elif kind == "splice":
            source = rng.randint(0, len(content))
            length, new = rng.randint(0, 32), bytes(content[source : source + rng.randint(1, 32)])
        else:
            length, new = 0, rng.randbytes(rng.randint(1, 8))
        log.append(f"bytes[{start}:{start + length}] = {new!r:.100}")
        content[start : start + length] = new
    return bytes(content)


def damaged_json(rng, log, text):
    """JSON text with a value swapped, dropped or renamed. It enters JSON within strings too."""
    root = [json.loads(text)]
    parent, key, path = root, 0, ""
    while isinstance(inner := parent[key], dict | list) and inner and rng.random() < 0.97:
        keys = list(inner) if isinstance(inner, dict) else range(len(inner))
        weights = [min(len(repr(inner[each])), 400) ** 0.5 + 2 for each in keys]
        parent, (key,) = inner, rng.choices(keys, weights)
        path += f"[{key!r}]"
        if rng.random() < 0.1:
            break
    old, kind = parent[key], rng.random()
    if isinstance(old, str) and old.startswith('{"') and kind < 0.95:
        log.append(f"within {path}")
        parent[key] = damaged_json(rng, log, old)
    elif kind < 0.15 and parent is not root:
        log.append(f"del {path}")
        del parent[key]
    elif kind < 0.2 and isinstance(parent, dict):
        name = rng.choice(["", "x", "type", "_x", "training", "weight", "__class__"])
        log.append(f"{path} is copied to {name!r}")
        parent[name] = old
    else:
        siblings = list(parent.values() if isinstance(parent, dict) else parent)
        is_number = isinstance(old, int | float) and kind < 0.55
        parent[key] = rng.choice(siblings if kind < 0.3 else NUMBERS if is_number else _VALUES)
        log.append(f"{path} = {parent[key]!r:.100}")
    depth = rng.choice([70, 400, 5000])
    return json.dumps(root[0]).replace(json.dumps(_NESTED), "[" * depth + "]" * depth)


def damaged_model_file(rng, log, content, within=None):
    """`within` is the one entry of the description to damage."""
    text, body = safetensors_parts(content)
    kind = rng.random()
    if kind < 0.1:
        return damaged(rng, log, content)
    header = json.loads(text)
    notes = header["__metadata__"]
    if kind < 0.2:
        return safetensors(damaged_json(rng, log, text), body)
    if kind < 0.35:  # changes that safetensors itself has no quarrel with
        name = rng.choice([name for name in header if name != "__metadata__"])
        entry, change = header[name], rng.choice(["name", "shape", "dtype"])
        if change == "name":
            header[rng.choice([f"{name}x", f"x{name}", "checkpoint/x"])] = header.pop(name)
        elif change == "shape":
            size = math.prod(entry["shape"])
            entry["shape"] = rng.choice([[size], [1, size], [size, 1, 1], [size] + [1] * 70])
        else:
            entry["dtype"] = rng.choice(
                ["I32", "U32"] if "32" in entry["dtype"] else ["F64", "U64"]
            )
        log.append(f"the {change} of {name}: {entry}")
    elif within:
        description = json.loads(notes["cysinga"])
        description[within] = damaged_json(rng, log, description[within])
        notes["cysinga"] = json.dumps(description)
    else:
        notes["cysinga"] = damaged_json(rng, log, notes["cysinga"])
    return safetensors(json.dumps(header), body)
