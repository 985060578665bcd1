"""Writes one value in each pickle protocol. Run it in this directory."""

import argparse
import collections
import pickle
import signal

loop: list[object] = []
loop.append(loop)
shared = {"n": 1}
default: dict[str, object] = collections.defaultdict(dict, x=1)
value = {
    "scalars": [None, True, False, -1.5, "größe", ""],
    "ints": [0, 255, 256, 65536, -1, 2**31, -(2**31) - 1, 2**63 - 1, -(2**63)],
    "big": [2**63, -(2**70)],
    "tuples": ((), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4)),
    "long": list(range(1001)),
    "keys": {1: "int", (2, 3): "tuple"},
    "ordered": collections.OrderedDict(b=1, a=2),
    "default": default,
    "args": argparse.Namespace(num_layers=4, exit_signal=signal.SIGTERM),
    "other": [
        b"\x00\xff",
        bytearray(b"ab"),
        {1},
        frozenset([2]),
        collections.deque([3]),
    ],
    "loop": loop,
    "shared": [shared, shared],
}
for protocol in range(2, 6):
    with open(f"protocol{protocol}.pkl", "wb") as file:
        pickle.dump(value, file, protocol)
