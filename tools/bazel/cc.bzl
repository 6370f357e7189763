"""The rule that compiles an ONNX model into a C library. It is apart from defs.bzl, so that only its users load rules_cc."""

load("//tools/bazel/private:library.bzl", _modelkiln_cc_library = "modelkiln_cc_library")

modelkiln_cc_library = _modelkiln_cc_library
