import json

import pytest

from jaxsocial.errors import UserError
from jaxsocial.sources.films.embedder import load_tokenizer


def test_a_long_text_is_cut_and_keeps_its_end_mark(tmp_path):
    vocabulary = {"<start>": 0, "<end>": 1, "red": 2, "fox": 3, "?": 4}
    description = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["<start>", 0], "sep": ["<end>", 1]},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    (file := tmp_path / "tokenizer.json").write_text(json.dumps(description))
    tokenize = load_tokenizer(file, max_tokens=5)
    assert tokenize("") == [0, 1]
    assert tokenize("red fox red") == tokenize("red fox red fox fox") == [0, 2, 3, 2, 1]


def test_a_broken_or_missing_tokenizer_is_named(tmp_path):
    (tmp_path / "broken.json").write_text("{")
    for name in ("broken.json", "missing.json"):
        with pytest.raises(UserError, match=name):
            load_tokenizer(tmp_path / name, 77)
