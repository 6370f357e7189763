"""The header's way back from a model's input to the frame."""

import shutil
import subprocess

import numpy as np
import pytest

from modelkiln.backends.c.frames import declarations
from modelkiln.oracles.camera import picture_of
from tests.cameras import support
from tests.support import need

CASES = {"plain": ("crop", None), **{model: ("letterbox", model) for model in support.COEFFICIENTS}}
POINTS = [(20, 17), (32, 32), (45, 40)]


@pytest.mark.parametrize(("compiler", "language", "standard"), [("gcc", "c", "c99"), ("clang++", "c++", "c++11")])
def test_a_pixels_centre_maps_to_where_that_pixel_was_sampled(tmp_path, compiler, language, standard):
    need(shutil.which(compiler), f"{compiler} is missing")
    # Each pixel's red is twice its column, and its green four times its row.
    ramps = np.dstack([*np.meshgrid(2 * np.arange(120), 4 * np.arange(60)), np.zeros((60, 120))]).astype(np.uint8)
    text, calls, wanted = "#include <math.h>\n#include <stdio.h>\n", "", []
    for name, (fit, model) in CASES.items():
        camera = support.camera(tmp_path, (120, 60, "rgb8"), (64, 64, 3), fit=fit, model=model)
        text += declarations(f"net_{name}", camera.described())
        for x, y in ((x, y + 3) for x, y in POINTS):
            calls += f'x = {x}.5f, y = {y}.5f, net_{name}_to_frame(&x, &y), printf("%f %f\\n", x, y);\n'
            wanted.append(picture_of(camera, ramps.ravel())[y, x, :2] / (2, 4) + 0.5)
    sizes = 'printf("%d %d %d\\n", NET_PLAIN_WIDTH, NET_PLAIN_HEIGHT, NET_PLAIN_STRIDE);'
    text += f"int main(void) {{ float x, y;\n{sizes}\n{calls}return 0; }}\n"
    flags = [f"-std={standard}", "-Wall", "-Wextra", "-pedantic", "-Wconversion", "-Werror", "-x", language]
    subprocess.run([compiler, *flags, "-", "-o", tmp_path / "map", "-lm"], input=text, text=True, check=True)
    first, *lines = subprocess.check_output([tmp_path / "map"], text=True).splitlines()
    assert first == "120 60 360"
    assert (np.abs(np.loadtxt(lines) - wanted) <= (0.26, 0.135)).all()
