"""Seeded damage. Random bytes rarely get past a parser, so most of it keeps the file's outer form."""

import contextlib
import functools
import itertools
import json
import pickle
import pickletools
import tarfile
from random import Random

from modelkiln.base.files import sha256_bytes

EXTREMES = [0, 1, 255, 2**15, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, 2**63, 2**64 - 1]
ODD_TEXTS = ["", ".", "..", "/", "a/b", "\0", "a\nb", "\ud800", "é" * 300, "-1", "0" * 64, "compiler tinygrad/\0"]
ODD_VALUES = [None, True, 0, -1, 2**70, 10**400, 1.5, float("inf"), float("nan"), [], [[]], {}, {"": {}}, *ODD_TEXTS]
ODD_PUSHES = [
    pickletools.optimize(pickle.dumps(value, 3))[2:-1] for value in (*ODD_VALUES, (), (1, 2, 3), b"x", "x" * 2000)
]


def mutated(name: str, data: bytes, random: Random) -> bytes:
    shaped = {"json": in_json, "sig": in_json, "pkl": in_pickle, "tar": in_tar}.get(name.rpartition(".")[2])
    return shaped(data, random) if shaped and random.random() < 0.75 else in_bytes(data, random)


def in_bytes(data: bytes, random: Random) -> bytes:
    for _ in range(random.choice((1, 1, 2, 8))):
        at = random.randrange(min(len(data), random.choice((24, len(data), len(data)))) + 1)
        other, length = random.randrange(len(data) + 1), random.choice((1, 2, 4, 8, 200))
        extreme = random.choice(EXTREMES).to_bytes(8, "little")[:length]
        new, dropped = random.choice(
            [
                (random.randbytes(1), 1),
                (extreme, len(extreme)),
                (data[other : other + length], random.choice((0, length))),
                (b"", random.choice((length, len(data)))),
            ]
        )
        data = data[:at] + new + data[at + dropped :]
    return data


def in_json(data: bytes, random: Random) -> bytes:
    document = _changed(json.loads(data), random)
    with contextlib.suppress(TypeError, KeyError, AttributeError, UnicodeError):
        document["key"] = sha256_bytes(document["key_text"].encode())  # or no edited key would be read
    return json.dumps(document).encode()


def _changed(value, random):
    if isinstance(value, str) and value.startswith("{") and random.random() < 0.9:
        return in_json(value.encode(), random).decode()
    if isinstance(value, str) and random.random() < 0.3:
        return in_bytes(value.encode(), random).decode(errors="replace")
    if not (value and isinstance(value, dict | list)) or random.random() < 0.1:
        return random.choice(ODD_VALUES)
    place = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if random.random() < 0.8:
        value[place] = _changed(value[place], random)
    elif (item := value.pop(place)) and isinstance(value, dict) and random.random() < 0.5:
        value[random.choice(ODD_TEXTS)] = item
    return value


def in_pickle(data: bytes, random: Random) -> bytes:
    """A value gives way to another, or an opcode moves, and the container's length is put right."""
    steps, pushes, rest = _steps(data)
    steps = list(steps)
    for _ in range(random.choice((1, 2, 16))):
        if random.random() < 0.9:
            steps[random.choice(pushes)] = random.choice(random.choice((ODD_PUSHES, [steps[random.choice(pushes)]])))
        else:
            steps[random.randrange(1, len(steps))] = random.choice((b"", random.choice(steps)))
    opcodes = b"".join(steps)
    return opcodes if rest is None else len(opcodes).to_bytes(8, "little") + opcodes + rest


@functools.cache
def _steps(data):
    """Each opcode's bytes, which of them push a value and take none, and what follows in a container."""
    start = 8 if data[5:8] == bytes(3) and data[8] == 0x80 else 0
    found = list(pickletools.genops(data[start:]))
    edges = [start + at for _, _, at in found] + [start + found[-1][2] + 1]
    pushes = [i for i, (op, _, _) in enumerate(found) if op.stack_after and not op.stack_before and op.name != "MARK"]
    return [data[a:b] for a, b in itertools.pairwise(edges)], pushes, data[edges[-1] :] if start else None


def in_tar(data: bytes, random: Random) -> bytes:
    """One header changes, and its checksum is put right."""
    at = random.choice([at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"])
    header = tarfile.TarInfo.frombuf(data[at : at + 512], "utf-8", "surrogateescape")
    if random.random() < 0.7:
        header.type = bytes([random.choice(b"01234567LKSxgX")])
    if random.random() < 0.5:
        header.size = random.choice((*EXTREMES, -1, -512))
    if random.random() < 0.2:
        header.name = random.choice(ODD_TEXTS)
    return data[:at] + header.tobuf(tarfile.GNU_FORMAT, "utf-8", "replace") + data[at + 512 :]
