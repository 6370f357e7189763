"""Real plugins in the real builder."""

import shutil
import site
import venv
from pathlib import Path

import pytest

from modelkiln.base.files import sha256_file
from tests.backends.tensorrt import models
from tests.backends.tensorrt.models import receipt, statuses
from tests.support import edit_in_place

SCALE = Path(__file__).with_name("scale_plugin.py")


def test_a_python_plugin_is_loaded_keyed_and_listed(plan, cli, tmp_path):
    onnx = models.scaled(tmp_path / "m.onnx")
    assert "(Scale): no such operator" in plan(onnx, "m.plan", fails=True).err
    Path("plugins").mkdir()
    (plugin := Path("plugins/scale.py")).write_text("import tuning\n" + SCALE.read_text())
    Path("plugins/tuning.py").write_text("BLOCK = 1\n")
    assert plan(onnx, "m.plan", "--plugin", plugin).compiled
    listed = {"name": "scale.py", "kind": "python", "sha256": sha256_file(plugin), "creators": ["Scale version 1"]}
    assert receipt("m.plan")["details"]["plugins"] == [listed]
    assert statuses("m.plan")["plugins"] == "passed"
    assert plan(onnx.rename("moved.onnx"), "again.plan", "--plugin", plugin).cached

    edit_in_place(Path("plugins/tuning.py"), b"1", b"2")
    assert "tuning.py changed" in cli("why", "again.plan").out
    plugin.write_text(plugin.read_text() + "EDITED = True\n")
    assert "plugins/scale.py changed" in cli("why", "again.plan").out
    assert "plugins/scale.py has changed since the build" in cli("verify", "m.plan", fails=True).err
    plugin.unlink()
    assert "will not load here: the plugin plugins/scale.py is missing" in cli("verify", "m.plan", fails=True).err


def test_an_installed_module_is_a_plugin(plan, cli, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    (packages / "base.pth").write_text("\n".join(site.getsitepackages()))
    (packages / "ops").mkdir()
    (packages / "ops" / "__init__.py").write_text("BLOCK = 1\n")
    shutil.copy(SCALE, packages / "ops" / "scale.py")
    plan(models.scaled(tmp_path / "m.onnx"), "m.plan", "--plugin", "ops.scale", "--python", "env/bin/python")
    (listed,) = receipt("m.plan")["details"]["plugins"]
    assert (listed["name"], listed["kind"], listed["creators"]) == ("ops.scale", "module", ["Scale version 1"])
    edit_in_place(packages / "ops" / "__init__.py", b"1", b"2")
    assert "plugin ops.scale changed" in cli("why", "m.plan").out
    assert "the plugin ops.scale has changed" in cli("verify", "m.plan", fails=True).err


def test_a_shared_library_is_loaded_in_the_build_and_again_in_the_check(plan, cli, shared_library, tmp_path):
    source = """
        #include <stdio.h>
        #include <unistd.h>
        void setLoggerFinder(void *finder) {}
        void *getCreators(int *count) {
            FILE *log = fopen("loads", "a");
            fprintf(log, "%d\\n", getpid());
            fclose(log);
            *count = 0;
            return 0;
        }
    """
    library = shared_library(tmp_path / "libops.so.1", source)
    plan(models.dense(tmp_path / "m.onnx"), "m.plan", "--plugin", library)
    assert len(set(Path("loads").read_text().split())) == 2
    assert receipt("m.plan")["details"]["plugins"][0]["sha256"] == sha256_file(library)
    shared_library(library, source + "int more;")
    assert "libops.so.1 changed" in cli("why", "m.plan").out


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("bad.py", "plugin bad.py fails on import: ZeroDivisionError"),
        ("bad.so", "plugin bad.so does not load"),
        ("bad.dll", "plugin bad.dll is no Python file (.py), shared library (.so) or installed module"),
    ],
)
def test_a_broken_plugin_is_named(plan, tmp_path, name, error):
    Path(name).write_text("1 / 0\n")
    assert error in plan(models.dense(tmp_path / "m.onnx"), "m.plan", "--plugin", name, fails=True).err
