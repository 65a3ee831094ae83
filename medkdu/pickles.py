"""Gets the data out of a pickle without unpickling it.

CIFAR and GLoRIA are published as pickles, and unpickling runs whatever code a file names. Here the
opcodes are only read: nothing is imported or called, and each object stays a `Call` that says how it
would have been made.
"""

import pickletools
from dataclasses import dataclass, field
from typing import Any, BinaryIO

_LITERALS = {
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE",
    "STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8",
    "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8",
}  # fmt: skip
_NEW_VALUES: dict[str, Any] = {
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_DICT": dict,
    "EMPTY_LIST": list,
    "EMPTY_SET": list,
}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(eq=False)
class Call:
    """An object that unpickling would have made, by calling `name` with `args`.

    `name` is a dotted one such as numpy.dtype, or "stored" for what the file keeps outside the pickle.
    """

    name: str
    args: Any = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)


def parse_pickle(file: BinaryIO) -> Any:
    """Return the data of the next pickle in `file`, or raise ValueError. Python 2's strings become Latin-1 text."""
    stack: list[Any] = []
    below: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    try:
        for opcode, argument, _ in pickletools.genops(file):
            name = opcode.name
            marked = []
            if pickletools.markobject in opcode.stack_before:
                marked = stack
                stack = below.pop()
            if name == "MARK":
                below.append(stack)
                stack = []
            elif name in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name in ("GET", "BINGET", "LONG_BINGET"):
                stack.append(memo[argument])
            elif name not in ("PROTO", "FRAME", "STOP", "POP_MARK", "READONLY_BUFFER"):
                _apply(name, argument, stack, marked)
        return stack[-1]
    except (IndexError, KeyError, TypeError, AttributeError, MemoryError, OverflowError) as error:
        raise ValueError(f"the pickle is malformed: {error!r}") from error


def _apply(name: str, argument: Any, stack: list[Any], marked: list[Any]) -> None:
    """Do to `stack` what the opcode `name` would. `marked` are the values that it takes from above the last mark."""

    def pop(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    if name in _LITERALS:
        stack.append(argument)
    elif name in _NEW_VALUES:
        stack.append(_NEW_VALUES[name]())
    elif name in _TUPLES or name in ("TUPLE", "FROZENSET"):
        stack.append(tuple(marked + pop(_TUPLES.get(name, 0))))
    elif name in ("GLOBAL", "STACK_GLOBAL"):
        stack.append(Call(".".join(argument.split() if argument else pop(2))))
    elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
        maker, args, *_ = pop(3 if name == "NEWOBJ_EX" else 2)
        is_bytes = maker.name == "_codecs.encode"  # how Python 3 writes bytes in protocol 2
        stack.append(args[0].encode("latin-1") if is_bytes else Call(maker.name, args))
    elif name == "BINPERSID":
        stack.append(Call("stored", stack.pop()))
    elif name == "BUILD":
        state = stack.pop()
        stack[-1].state = state
    elif name in ("APPEND", "APPENDS", "ADDITEMS", "LIST"):
        values = pop(1) if name == "APPEND" else marked
        if name == "LIST":
            stack.append([])
        if isinstance(stack[-1], list):
            stack[-1].extend(values)
    elif name in ("SETITEM", "SETITEMS", "DICT"):
        values = pop(2) if name == "SETITEM" else marked
        if name == "DICT":
            stack.append({})
        for key, value in zip(values[::2], values[1::2], strict=True):
            # Other keys are wrapped, since hashing a deeply nested tuple can exhaust the stack.
            is_simple = isinstance(key, str | bytes | int)
            mapping(stack[-1])[key if is_simple else Call("key", key)] = value
    elif name == "POP":
        stack.pop()
    else:
        raise ValueError(f"the pickle uses {name}, which no data file needs")


def mapping(value: Any) -> dict[Any, Any]:
    """Return the items of a dict, or of an object such as an OrderedDict."""
    if isinstance(value, Call):
        return value.items
    return value if isinstance(value, dict) else {}
