import codecs

import pytest

from modelkiln import KilnError
from modelkiln.backends.tinygrad.recipes.tuning_file import MAX_BYTES, Section, read_tuning, save_section

VERSION_1 = """modelkiln tuning 1

[cpu x86-64-v3] searched 60 s
0123456789ab ROWS=5 UNROLL=4  # conv: 20 us, from 30
ba9876543210 default

[cuda sm_90] searched 9 s
0123456789ab TC:0:-1,2,1 UPCAST:1:4
"""
CHOICES = {
    "cpu x86-64-v3": {"0123456789ab": "ROWS=5 UNROLL=4", "ba9876543210": "default"},
    "cuda sm_90": {"0123456789ab": "TC:0:-1,2,1 UPCAST:1:4"},
}


@pytest.mark.parametrize(
    "data",
    [
        VERSION_1.encode(),
        codecs.BOM_UTF8 + VERSION_1.replace("\n", "\r\n").encode(),
        VERSION_1.encode("utf-16"),
        VERSION_1.upper().encode(),
        VERSION_1.lower().replace(" ", "\t").rstrip().encode(),
        f"# tuned on the bench\n{VERSION_1}".encode(),
    ],
    ids=["clean", "BOM and CRLF", "UTF-16", "upper case", "tabs", "comment"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    (path := tmp_path / "m.tuning").write_bytes(data)
    assert {device: section.choices for device, section in read_tuning(path).items()} == CHOICES


def test_saving_one_device_leaves_the_others(tmp_path):
    (path := tmp_path / "m.tuning").write_text(VERSION_1)
    save_section(path, "qcom", Section(3.5, {"aaaaaaaaaaaa": "none"}))
    assert path.read_text() == VERSION_1 + "\n[qcom] searched 3 s\naaaaaaaaaaaa none\n"


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("", "is no tuning file"),
        (VERSION_1.replace("tuning 1", "tuning 2"), "Upgrade modelkiln"),
        (VERSION_1 + "<<<<<<< HEAD\n", "line 9 is neither"),
        (VERSION_1 + "aaaaaaaaaaaa ROWS=1;system()\n", "line 9 is neither"),
        (VERSION_1 + "0123456789ab none\n", "line 9 gives kernel 0123456789ab a second choice"),
        (VERSION_1 + "#" * MAX_BYTES, "over 4 MiB"),
    ],
    ids=["empty", "newer", "conflict", "code", "twice", "huge"],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, text, error):
    (path := tmp_path / "m.tuning").write_text(text)
    with pytest.raises(KilnError, match=rf"m\.tuning: .*{error}"):
        read_tuning(path)
