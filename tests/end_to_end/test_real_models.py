"""Public models, downloaded by pin."""

import numpy as np
import pytest

import modelkiln
from modelkiln.core.receipt import read_receipt
from tests.onnx_models import oracle
from tests.support import need

PIPER = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
# "A cat sat on the mat", "A kitten is on the rug" and "Stock prices fell", as BERT's word pieces.
SENTENCES = [
    [101, 1037, 4937, 2938, 2006, 1996, 13523, 102],
    [101, 1037, 18401, 2003, 2006, 1996, 20452, 102],
    [101, 4518, 7597, 3062, 102],
]


def downloaded(repo, file, revision):
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repo, file, revision=revision)
    except OSError as error:
        need(False, f"{repo} cannot be downloaded: {error}")


def tokens(sentence):
    ids = np.pad(np.array([sentence]), [(0, 0), (0, 128 - len(sentence))])
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": ids * 0}


def direction(hidden, sentence):
    pooled = hidden["last_hidden_state"][0, : len(sentence)].mean(0)
    return pooled / np.linalg.norm(pooled)


@pytest.mark.slow
@pytest.mark.parametrize(("file", "least_cosine"), [("model.onnx", 0.99999), ("model_quantized.onnx", 0.98)])
def test_minilm_embeds_sentences_as_onnxruntime_does(file, least_cosine, cli, tmp_path):
    source = downloaded("Xenova/all-MiniLM-L6-v2", f"onnx/{file}", "751bff37182d3f1213fa05d7196b954e230abad9")
    cli("model", source, "m.pkl", "--shape=batch_size=1", "--shape=sequence_length=128")
    assert [check.status for check in read_receipt(tmp_path / "m.pkl").checks] == ["passed"]
    cat, kitten, stocks = (direction(modelkiln.run(tmp_path / "m.pkl", **tokens(s)), s) for s in SENTENCES)
    assert cat @ direction(oracle(source, tokens(SENTENCES[0])), SENTENCES[0]) > least_cosine
    assert cat @ kitten > 0.4 > cat @ stocks


def test_a_voice_that_predicts_its_own_length_is_refused_with_every_cause(cli):
    source = downloaded(*PIPER, "787e2bde51f316fdd6727dbe37b765f37c766413")
    error = cli("model", source, "m.pkl", "--shape=input=1x32", fails=True).err
    assert all(cause in error for cause in ("RandomNormalLike", "a size that the model predicts"))
