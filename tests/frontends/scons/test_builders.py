def test_a_builder_copies_its_options_so_that_later_changes_to_them_do_not_count(project):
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
