"""SCons nodes among a script's arguments."""


def test_a_node_in_a_subfolders_sconscript_is_built_first_and_named_from_anywhere(project):
    project.write("sub/repeat.py", "import sys\nopen(sys.argv[2], 'w').write(open(sys.argv[1]).read())")
    project.write(
        "sub/SConscript",
        """
        Import("env")
        env.Tool("textfile")
        env.TinygradScript("out", "repeat.py", [env.Textfile("made.txt", "words"), "$TARGET"])
        """,
    )
    project.sconstruct("SConscript('sub/SConscript', exports='env')")
    project.scons("sub/out")
    assert (project / "sub/out").read_text().strip() == "words"
