"""Seeded damage to the files and arguments that meshpass reads."""

import copy
import json

from meshpass.passes.options import options_of
from meshpass.proto.schema import program_class
from meshpass.registry import BUILT_IN, pass_class

NUMBERS = [0, 0, 1, 1, 2, 3, 4, 5, 7, -1, -1, -2, 8, 22, 64, 256, 257, 2**20, 2**31 - 1, -(2**31)]
FLOATS = [0.0, 1.0, -1.0, 1e-30, 1e30, float("inf"), float("nan")]
TEXTS = [b"", b"@EMPTY@", b"a,b", b"a=b", b"[", b"\xff\xfe", "层".encode(), b"\x1b[31m\n", b"NHWC"]
WORDS = [
    *("", "0", "1", "-1", "2", "3", "1000", "2147483647", "1e308", "1e-320", "nan", "true", "FP16", "bf16", "o2", "*"),
    *("[", "+", "1+1", "0+0", "-1+8", "2147483647+2147483647+8", "1 KB", "1TiB", "\udcff", "层", "mean", "matmul_v2"),
]
JSON_VALUES = [None, True, 0, 1, 2, -1, 2**31 - 1, 2**70, 0.5, "", "x", "../x", "\ud800", [], [0], [[0]], [[]], {}]


def damaged_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, size = rng.randrange(len(data) or 1), rng.choice([1, 2, 16])
        choices = [rng.randbytes(size), bytes([rng.randrange(32)]) * size, b"", data[at : at + size] * 2]
        data[at : at + size] = rng.choices(choices, [4, 4, 1, 1])[0]
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.05 else data)


def damaged_program(rng, data):
    """It still fits the schema: fields are changed, and entries are dropped, doubled, swapped or borrowed."""
    program = program_class().FromString(data)
    for _ in range(rng.choice([1, 1, 2, 3])):
        places = {}
        for message, field in _fields(program):
            places.setdefault(field.full_name, []).append((message, field))
        if not places:
            break
        (alike,) = rng.choices(list(places.values()), [len(found) ** 0.5 for found in places.values()])
        (message, field), (donor, _) = rng.choice(alike), rng.choice(alike)
        _change(rng, message, field, getattr(donor, field.name))
    return program.SerializePartialToString()


def _fields(message):
    if getattr(message, "name", b"") in (b"op_callstack", b"op_device", b"op_namescope", b"with_quant_attr"):
        return  # they are many, and would draw most of the damage
    for field, value in message.ListFields():
        if field.name not in ("version", "op_version_map", "idx"):
            yield message, field
            if field.message_type:
                for inner in value if hasattr(value, "extend") else [value]:
                    yield from _fields(inner)


def _change(rng, message, field, borrowed):
    value = getattr(message, field.name)
    if hasattr(value, "extend"):
        items = [copy.deepcopy(item) for item in value]
        at, other = rng.randrange(len(items)), copy.deepcopy(rng.choice(borrowed))
        new = other if field.message_type else _scalar(rng, field, other)
        items[at : at + 1] = rng.choice([[], [], [new], [new], [items[at], new]])
        if items and rng.random() < 0.15:
            items.insert(rng.randrange(len(items)), items.pop())
        del value[:]
        value.extend(items)
    elif field.message_type:
        value.CopyFrom(copy.deepcopy(borrowed))
    else:
        setattr(message, field.name, _scalar(rng, field, borrowed))


def _scalar(rng, field, borrowed):
    if field.enum_type:
        return rng.choice([borrowed, rng.choice(field.enum_type.values).number])
    if isinstance(borrowed, bool):
        return rng.random() < 0.5
    return rng.choice([borrowed, rng.choice({int: NUMBERS, float: FLOATS, bytes: TEXTS}[type(borrowed)])])


def damaged_json(rng, data):
    root = parent = json.loads(data)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (parent[key] and isinstance(parent[key], dict | list) and rng.random() < 0.8):
            break
        parent = parent[key]
    action = rng.random()
    if action < 0.6:
        parent[key] = rng.choice(JSON_VALUES)
    elif action < 0.8 and isinstance(parent, dict):
        parent[rng.choice(["", "7", "x", "../x", "\ud800"])] = parent.pop(key)
    else:
        del parent[key]
    return json.dumps(root).encode()


def damaged_pir(rng, data):
    """Most of the damage is within one op, since that is where a program has its content."""
    action, root = rng.random(), json.loads(data)
    if action < 0.15:
        return rng.choice([damaged_bytes, damaged_json])(rng, data)
    ops = root["program"]["regions"][0]["blocks"][0]["ops"]
    at = rng.randrange(len(ops))
    if action < 0.6:
        ops[at] = json.loads(damaged_json(rng, json.dumps(ops[at])))
    elif action < 0.8 and ops[at].get("I"):
        rng.choice(ops[at]["I"])["%"] = rng.randrange(at + 1)
    else:
        key = rng.choice(["#", "#", "A", "I"])
        ops[at][key] = rng.choice(ops).get(key, [])
    return json.dumps(root).encode()


def drawn_spec(rng, names):
    """A pass with odd values for real options. `names` are those of the program's variables."""
    name = rng.choice(BUILT_IN)
    options = [option.name for option in options_of(pass_class(name))] or ["x"]
    chosen = rng.sample(options, min(len(options), rng.choice([1, 1, 2])))
    spec = f"{name}:" + ",".join(f"{key}={rng.choice(names if rng.random() < 0.25 else WORDS)}" for key in chosen)
    return (
        damaged_bytes(rng, spec.encode("utf-8", "surrogateescape")).decode("utf-8", "surrogateescape")
        if rng.random() < 0.1
        else spec
    )
