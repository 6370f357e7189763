"""An index of bundles, and installs from it."""

import codecs
import json
import random
import re
import shutil
from pathlib import Path

import pytest

from modelkiln.shipping.release.choosing import version_order
from tests.formats.samples import write_model
from tests.store.servers import PASSWORD, USER, nginx, respond, scripted
from tests.support import INSTALLED_TREE, ROOT, Project, copy_tree, need
from tools.loopback import NGINX

TRUST = "--trusted-keys=key.pub"


@pytest.fixture
def catalog(cli, models):
    cli("keygen", "key")
    for version in ("1.9", "1.10", "1.10-rc1"):
        named = ("--name=drive", f"--version={version}", "--sign=key")
        cli("release", "build", f"catalog/all versions/{version}.tar", "models/net.pkl", *named)
    cli("release", "build", "catalog/warp.tar", "models/warp.pkl", "--sign=key")
    assert cli("release", "index", "catalog", "--sign=key").out.startswith("catalog/index.json: 4 bundles, signed\n")
    return Path("catalog")


def installed(cli):
    return json.loads(cli("release", "status", "device", "--json", TRUST).out)["release"]["version"]


def test_versions_are_in_their_natural_order():
    versions = [
        "",
        "0.9",
        "v1.0-alpha",
        "1.0-rc2",
        "1.0-RC10",
        "1.0",
        "1.0+fix",
        "1.0.post1",
        "1.0.1",
        "1.2",
        "1.10",
        "2027.01.02",
    ]
    assert sorted(random.Random(0).sample(versions, len(versions)), key=version_order) == versions


def test_the_latest_version_is_taken_once(cli, catalog):
    listed = json.loads((catalog / "index.json").read_bytes())["bundles"]
    assert {(each["name"], each["target"]) for each in listed} == {("drive", "cpu"), ("warp", "cpu")}
    assert len({each["compiler"] for each in listed}) == 1
    assert "installed drive 1.10," in cli("release", "install", "catalog", "Drive", "device", TRUST).out
    folder = Path("device").stat().st_ino
    assert "already has drive 1.10," in cli("release", "install", "catalog/index.json", "drive", "device", TRUST).out
    assert Path("device").stat().st_ino == folder
    Path("device/net.pkl").write_bytes(b"damaged")
    assert "installed drive 1.10," in cli("release", "install", "catalog", "drive", "device", TRUST).out
    cli("release", "install", "catalog", "drive", "device", "--version=1.9")
    assert installed(cli) == "1.9"


def test_each_refusal_says_why(cli, catalog, tmp_path):
    def refusal(*words):
        return cli("release", "install", "catalog", *words, fails=True).err

    assert 'lists no "driv". It has drive, warp.' in refusal("driv", "device")
    assert "versions are 1.10, 1.10-rc1, 1.9." in refusal("drive", "device", "--version=2")
    assert "INDEX NAME DIR" in refusal("device")
    assert "it is for CPU, not for QCOM" in refusal("drive", "device", "--target=qcom")
    assert "which the CPU arm64 cannot run" in refusal("drive", "device", "--cpu=arm64")
    assert "its compiler is not 0123456789" in refusal("drive", "device", "--compiler-id=0123456789")
    with open(helpers := copy_tree(tmp_path / "fork") / "tinygrad/helpers.py", "a") as file:
        file.write("FORK = 1\n")
    assert "in fork is another (tinygrad/helpers.py differs)" in refusal("warp", "device", "--compiler-tree=fork")
    shutil.copy(catalog / "all versions/1.9.tar", catalog / "all versions/1.10.tar")
    assert "is not the file that the index lists" in refusal("drive", "device")
    assert not Path("device").exists()
    assert "is drive 1.9 for cpu" in cli("release", "index", "catalog", "--sign=key", fails=True).err

    helpers.write_text(helpers.read_text().replace("FORK = 1", "# only a comment"))
    cli("release", "install", "catalog", "warp", "device", "--compiler-tree=fork")


def test_the_signature_covers_the_index_however_it_is_saved(cli, catalog):
    text = (index := catalog / "index.json").read_text()
    index.write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    cli("release", "install", "catalog", "warp", "device", TRUST)
    index.write_text(text.replace('"1.9"', '"9.9"'))
    assert (
        "changed since it was signed" in cli("release", "install", "catalog", "drive", "device", TRUST, fails=True).err
    )
    assert "is signed, and devices would refuse" in cli("release", "index", "catalog", fails=True).err
    cli("release", "index", "catalog", "--force")
    assert "not signed" in cli("release", "install", "catalog", "drive", "device", TRUST, fails=True).err

    cli("release", "build", "catalog/warp.tar", "models/warp.pkl")
    assert "warp.tar: is not signed" in cli("release", "index", "catalog", "--sign=key", fails=True).err
    assert "lies outside" in cli("release", "index", "models/i.json", "catalog/warp.tar", fails=True).err
    index.write_text('{"mine": 1}')
    assert "would be lost" in cli("release", "index", "catalog", fails=True).err


@pytest.mark.parametrize(("obeys_ranges", "gives_length"), [(True, True), (False, True), (True, False)])
def test_a_connection_that_keeps_breaking_still_gives_the_bundle(cli, catalog, obeys_ranges, gives_length):
    asked = []

    def answer(handler):
        data = (catalog / handler.path[1:].replace("%20", " ")).read_bytes()
        start = int(re.sub(r"\D", "", handler.headers["Range"] or "0")) * obeys_ranges
        asked.append(start)
        ranged = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
        share = len(data) // 3 * (1 if obeys_ranges else len(asked))
        length = {"Content-Length": len(data) - start if gives_length or handler.path.endswith(".json") else None}
        respond(handler, 206 if start else 200, data[start:][:share], **length, **ranged)

    with scripted(answer) as (url, _):
        assert "no key is trusted" in cli("release", "install", url, "drive", "device", fails=True).err and not asked
        cli("release", "install", url, "drive", "device", TRUST)
    assert installed(cli) == "1.10" and any(asked) == obeys_ranges


def test_a_later_command_resumes_a_download_from_a_real_server(cli, catalog, tmp_path):
    need(NGINX, "nginx is not installed: run .ci/setup.d/nginx.sh")
    data = (catalog / "all versions/1.10.tar").read_bytes()

    def dies_halfway(handler):
        if handler.path.endswith(".json"):
            return respond(handler, 200, (catalog / "index.json").read_bytes())
        if handler.headers["Range"]:
            return respond(handler, 403)
        return respond(handler, 200, data[:5000], **{"Content-Length": len(data)})

    def break_a_download():
        shutil.rmtree("device", ignore_errors=True)
        with scripted(dies_halfway) as (url, _):
            assert "it goes on from there" in cli("release", "install", url, "drive", "device", TRUST, fails=True).err
        return next(tmp_path.glob(".device.*.part"))

    with nginx(tmp_path / "nginx") as server:
        shutil.copytree(catalog, server.folder / "data/private")
        url = server.url("private").replace("//", f"//{USER}:{PASSWORD}@")
        assert break_a_download().read_bytes() == data[:5000]
        ran = cli("release", "install", f"{url}/index.json", "drive", "device", TRUST)
        assert "from 4.9 KiB on" in ran.out and PASSWORD not in ran.text and installed(cli) == "1.10"
        break_a_download().write_bytes(bytes(5000))  # as a power cut may leave it
        cli("release", "install", url, "drive", "device", TRUST)
        cli("release", "install", url, "drive", "device", TRUST)
    statuses = [line.split()[-1] for line in server.requests() if ".tar" in line]
    assert statuses == ["206", "206", "200"] and not list(tmp_path.glob(".device.*"))


@pytest.mark.slow
def test_the_example_builds_each_model_for_each_pin(cli, session, tmp_path):
    project = Project(tmp_path / "fleet", session.variables["MODELKILN_CACHE"])
    shutil.copy(ROOT / "examples/catalog/SConstruct", project.folder)
    for seed, name in enumerate(("calm", "sporty")):
        write_model(project / f"models/{name}.onnx", seed=seed)
    (project / "pins/stable").mkdir(parents=True)
    (project / "pins/stable/tinygrad").symlink_to(INSTALLED_TREE / "tinygrad")
    with open(copy_tree(project / "pins/next") / "tinygrad/helpers.py", "a") as file:
        file.write("FORK = 1\n")
    cli("keygen", project / "release.key")
    assert "catalog/index.json: 4 bundles, signed" in project.scons("-j2", "version=1.4.0").out
    assert "is up to date" in project.scons("version=1.4.0").out
    assert "8 bundles" in project.scons("version=1.3.9").out

    for pin in ("stable", "next"):
        words = ("release", "install", "catalog", "sporty", "car", "--trusted-keys=release.key.pub")
        assert "installed sporty 1.4.0" in project.modelkiln(*words, env={"MODELKILN_COMPILER_TREE": f"pins/{pin}"}).out
        project.modelkiln("release", "check", "car", f"--compiler-tree=pins/{pin}")
        assert (project / "car/model.pkl").read_bytes() == (project / f"build/{pin}/sporty/model.pkl").read_bytes()
