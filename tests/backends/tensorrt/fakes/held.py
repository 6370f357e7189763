"""Holds a fake class to the class of the same name in NVIDIA's real bindings.

pybind11 writes each function's signatures into its docstring. A call must fit one of them, and an attribute that the
real class lacks cannot be read or set.
"""

import functools
import os
import re
import sys

PLAIN_TYPES = {"int": int, "SupportsInt": int, "bool": bool, "str": str, "tuple": tuple, "list": list}
SEQUENCES = ("Dims", "List", "Sequence")
BUFFERS = ("buffer", "Buffer")


def import_real(name):
    flags = sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_LAZY)
    try:
        return __import__(name)
    finally:
        sys.setdlopenflags(flags)


def fits(value, annotation):
    name = annotation.partition("[")[0].rpartition(".")[2]
    if name in PLAIN_TYPES:
        return type(value) is PLAIN_TYPES[name]
    if name in SEQUENCES:
        return isinstance(value, tuple | list) and all(type(item) is int for item in value)
    if name in BUFFERS:
        return isinstance(value, bytes | bytearray | memoryview)
    if value is None:  # pybind11 takes it for any pointer
        return name.startswith("I")
    return name in [kind.__name__ for kind in type(value).__mro__]


def check_call(function, arguments):
    signatures = re.findall(r"^(?:\d+\. )?\w*\((.*)\) -> ", function.__doc__, re.MULTILINE)
    for signature in signatures:
        parameters = re.findall(r"(?:^|, )\w+: ([\w.:\[\]]+)( = )?", signature)[1:]
        required = sum(not default for _, default in parameters)
        pairs = zip(arguments, parameters, strict=False)
        if required <= len(arguments) <= len(parameters) and all(fits(value, kind) for value, (kind, _) in pairs):
            return
    raise TypeError(f"{arguments!r} fits none of {signatures}")


def held_to(real):
    class Held:
        def __init_subclass__(cls):
            cls._real = getattr(real, cls.__name__, None)  # the lean bindings lack the builder's classes
            if cls._real is None:
                return
            if "__init__" in vars(cls) and "(self: " in (cls._real.__init__.__doc__ or ""):
                cls.__init__ = _checked(cls.__init__, cls._real.__init__)

        def __getattribute__(self, name):
            if name.startswith("_"):
                return object.__getattribute__(self, name)
            counterpart = getattr(self._real, name)
            value = object.__getattribute__(self, name)
            assert callable(value) == callable(counterpart), f"{name} is a method in one and a property in the other"
            return functools.partial(_checked(value.__func__, counterpart), self) if callable(value) else value

        def __setattr__(self, name, value):
            if not name.startswith("_"):
                check_call(getattr(self._real, name).fset, [value])
            object.__setattr__(self, name, value)

    return Held


def _checked(fake, real):
    def call(self, *arguments):
        check_call(real, arguments)
        return fake(self, *arguments)

    return call
