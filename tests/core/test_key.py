import random

import pytest

from modelkiln.base.blob_cache import BlobCache
from modelkiln.core.code_digest import code_digest
from modelkiln.core.key import UNREAD, Key
from modelkiln.core.receipt import Blob, Receipt

A, B = "a" * 64, "b" * 64


def test_any_facts_survive_the_text_and_differ_in_digest():
    rng = random.Random(1)

    def word():
        return "".join(rng.choices(["a", " ", ":", ": ", "\n", "\r", "%", "%000a", "é", "\udcff"], k=rng.randint(1, 4)))

    seen = {}
    for _ in range(2000):
        key = Key({word(): word() for _ in range(rng.randint(1, 3))})
        assert Key.parse(key.text).facts == key.facts
        assert seen.setdefault(key.digest, key.facts) == key.facts


@pytest.mark.parametrize(
    ("name", "before", "after", "words"),
    [
        ("compiler tinygrad/codegen/x.py", A, B, "tinygrad/codegen/x.py changed"),
        ("toolchain LLVM", f"18.1.8 {A}", f"19.1.7 {B}", "LLVM 18.1.8 -> 19.1.7"),
        ("toolchain LLVM", f"19.1.7 {A}", f"19.1.7 {B}", "LLVM changed"),
        ("compiler tinygrad/new.py", None, UNREAD, "tinygrad/new.py added"),
        ("compiler tinygrad/old.py", A, None, "tinygrad/old.py removed"),
        ("setting FLOAT16", None, "1", "FLOAT16 set to 1"),
        ("modelkiln core/recipe.py", A, B, "modelkiln/core/recipe.py changed"),
    ],
)
def test_changes_are_named(name, before, after, words):
    assert Key({name: before} if before else {}).changes_to(Key({name: after} if after else {})) == [words]


def test_two_facts_about_one_file_are_one_change():
    before, after = (Key({"source onnx": digest, "source reference": digest}) for digest in (A, B))
    assert before.changes_to(after, dict.fromkeys(before.facts, "net.onnx")) == ["net.onnx changed"]


def digest(text):
    return code_digest(text.encode(), BlobCache(None))


@pytest.mark.parametrize(
    "same",
    [
        "# note\n\ndef f(a):  # why\n\n\treturn (a +\n 16), 'x'\n",
        '\ufeffdef f(a):\r\n  return a + 0x10, "x"\r\n',
        "def f(a): return a + 16, u'x'",
    ],
)
def test_comments_and_layout_do_not_count(same):
    assert digest(same) == digest("def f(a):\n    return a + 16, 'x'\n")


def test_all_that_can_change_behaviour_counts():
    programs = [
        *(f"x = {value}" for value in ("0", "0.0", "-0.0", "False", "None", "''", "b''", "'# a'", "'# b'", "()", "[]")),
        *(f"match x:\n case {value}: pass" for value in ("None", "False", "True", "0")),
        *("from a import b", "from .a import b", "x[1:]", "x[:1]", "x[::1]", "f(a)", "f(*a)", "f(**a)"),
        *("f'{a}'", "f'{a!r}'", "f'{a=}'", "f'{a = }'", "if a:\n b\n c", "if a:\n b\nc", "'doc'", "'other doc'"),
        *("def f(a, /): 0", "def f(a): 0", "def f(*, a): 0", "def f(*, a=None): 0", "def (", "def ( # broken"),
    ]
    assert len({digest(program) for program in programs}) == len(programs)


def test_the_target_the_tree_and_the_model_come_first():
    def key(digest, target):
        files = {f"compiler tinygrad/{n}.py": digest for n in range(9)}
        return Key({**files, "library numpy": digest, "source onnx": digest, "target name": target})

    changes = key(A, "cpu").changes_to(key(B, "cuda"))
    assert changes[:3] == ["target cpu -> cuda", "the compiler tree differs in 9 files", "onnx changed"]
    assert changes[3:5] == ["numpy changed", "tinygrad/0.py changed"]


def test_a_tensors_name_that_looks_like_the_home_folder_is_stored_as_it_is(monkeypatch):
    monkeypatch.setenv("HOME", "/root")
    details = {"state": {"h": "/root/Add_output_0"}}
    receipt = Receipt("model", "tinygrad", Key({"a b": "c"}), "0" * 64, {}, Blob("0" * 64, 1), (), details)
    assert Receipt.from_bytes(receipt.to_bytes(), "receipt").details == details
