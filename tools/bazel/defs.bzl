"""Rules that compile ONNX models and camera warps, and bundle them. docs/bazel.md lists their attributes.

`modelkiln_cc_library` is in cc.bzl.
"""

load("//tools/bazel/private:action.bzl", _ModelkilnInfo = "ModelkilnInfo")
load("//tools/bazel/private:commands.bzl", _modelkiln_test = "modelkiln_test")
load("//tools/bazel/private:release.bzl", _release_bundle = "release_bundle")
load("//tools/bazel/private:tensorrt.bzl", _tensorrt_plan = "tensorrt_plan")
load("//tools/bazel/private:tinygrad.bzl", _expected_outputs = "expected_outputs", _tinygrad_capture = "tinygrad_capture", _tinygrad_model = "tinygrad_model", _tinygrad_script = "tinygrad_script", _tinygrad_warp = "tinygrad_warp")
load("//tools/bazel/private:toolchain.bzl", _modelkiln_toolchain = "modelkiln_toolchain")
load("//tools/bazel/private:values.bzl", "artifact_label")

ModelkilnInfo = _ModelkilnInfo
expected_outputs = _expected_outputs
modelkiln_test = _modelkiln_test
modelkiln_toolchain = _modelkiln_toolchain
release_bundle = _release_bundle

def _labelled(macro, extension):
    def declare(name, *arguments, **attributes):
        macro(name, *arguments, **attributes)
        artifact_label(name, extension, attributes)

    return declare

tensorrt_plan = _labelled(_tensorrt_plan, ".plan")
tinygrad_capture = _labelled(_tinygrad_capture, ".pkl")
tinygrad_model = _labelled(_tinygrad_model, ".pkl")
tinygrad_script = _labelled(_tinygrad_script, ".pkl")
tinygrad_warp = _labelled(_tinygrad_warp, ".pkl")
