"""`modelkiln library`."""

import argparse
import os
from pathlib import Path

from modelkiln.app.library import OPTIONS, library_recipe
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import absolute
from modelkiln.frontends.cli import common


def _output(text: str) -> Path:
    if os.path.basename(text) in ("", ".", "..") or text.lower().endswith(".onnx"):
        raise KilnError("is no name for a library", "Give one such as out/net, for out/libnet.a and out/net.h.", text)
    return absolute(text)


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_source_and_output(parser, "FOLDER/NAME", _output)
    common.add_options(parser, OPTIONS)
    common.add_target_arguments(parser, is_for_any_device=False)


def run(args: argparse.Namespace) -> int:
    return common.build_and_report(args, OPTIONS, library_recipe, target=common.target_from)
