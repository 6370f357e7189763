"""Small things that programs written against the first release count on."""

import json

from tests.support import INSTALLED_TREE

WARP = ("warp", "--frame", "64x48", "--warp-to", "32x16", "--output")


def test_a_builder_keeps_the_options_that_it_was_given(project):
    project.write("m.onnx", "")
    project.sconstruct("""
        kept, rates = {"Softmax"}, [1]
        plan = env.TensorRTPlan("m.plan", "m.onnx", precision="fp16", keep_fp32=kept, pins=())
        python = modelkiln.Target("cpu", python="/opt/python")
        calls = env.ExpectedOutputs("m.npz", "m.onnx", constants={"c": (rates,)}, MODELKILN_TARGET=python)
        kept.clear(); rates.clear()
        plan, calls = (nodes[0].attributes.modelkiln.make_recipe() for nodes in (plan, calls))
        print(plan.settings.keep_fp32, calls.constants, calls.python)
        Exit(0)
    """)
    assert project.scons().out == "('Softmax',) {'c': ((1,),)} /opt/python\n"


def test_a_bundle_takes_any_name_and_its_check_reports_receipts(cli):
    assert "chunk size is 0" in cli(*WARP, "w.pkl", "--chunk-size", "0", fails=True).err
    cli(*WARP, "a:b.pkl")
    cli("release", "build", "r.tar", "a:b.pkl")
    report = json.loads(cli("release", "check", "r.tar", "--json", "--compiler-tree", INSTALLED_TREE).out)
    assert [artifact["has_receipt"] for artifact in report["artifacts"]] == [True]
    assert "modelkiln release check . --target qcom" in cli("release", "check", "--help").out
