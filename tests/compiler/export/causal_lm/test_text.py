import json

import pytest
import tokenizers
import transformers

from tensorsmith.decoder import CHAT_TEMPLATE, TOKENIZER
from tensorsmith.errors import ModelError
from tests import decoders
from tests.decoders import make_tokenizer, open_decoder, save_decoder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_tokenizer_alone_gives_the_ids_of_transformers(tmp_path):
    save_decoder(folder := tmp_path / "model")
    saved = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER))
    saved.enable_truncation(4)
    saved.enable_padding(length=300)
    saved.save(str(folder / TOKENIZER))
    source = open_decoder(tmp_path)
    alone = tokenizers.Tokenizer.from_buffer(source.text_files[TOKENIZER])
    text = "The naïve miller</s> counted 水 , twice ."
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text)["input_ids"]
    assert alone.encode(text).ids == ids
    assert alone.decode(ids, skip_special_tokens=False) == f"<s>{text}"
    assert source.text_files[CHAT_TEMPLATE].decode() == decoders.CHAT_TEMPLATE
    assert source.decoder.special_tokens == {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    names = {name.rpartition("/")[2] for name in source.hashes}
    assert {TOKENIZER, CHAT_TEMPLATE, "generation_config.json", "tokenizer_config.json"} <= names


def test_stop_tokens_come_from_every_file_that_names_one(tmp_path):
    save_decoder(tmp_path / "model", eos_token_id=9, bos_token_id=None)
    edit(tmp_path / "model/generation_config.json", eos_token_id=[7, 5000, 9])
    record = open_decoder(tmp_path).decoder
    assert (record.stop_tokens, record.start_token) == ([7, 9, 2], 1)
    (tmp_path / "model/generation_config.json").write_text('{"eos_token_id": [7')
    with pytest.raises(ModelError, match=r"generation_config\.json"):
        open_decoder(tmp_path)


def test_a_model_without_a_tokenizer_takes_ids(tmp_path):
    save_decoder(tmp_path / "model", tokenizer=False, eos_token_id=None, bos_token_id=None)
    source = open_decoder(tmp_path)
    assert (source.decoder.text_files, source.decoder.stop_tokens, source.decoder.start_token) == (
        [],
        [],
        None,
    )
    assert "token ids" in source.notes[0]


@pytest.mark.parametrize("as_files", [True, False])
def test_the_default_of_several_chat_templates_is_kept(tmp_path, as_files):
    save_decoder(folder := tmp_path / "model", tokenizer=False)
    tokenizer, templates = make_tokenizer(), {"tool_use": "tools", "default": "plain"}
    tokenizer.chat_template = templates if as_files else None
    tokenizer.save_pretrained(folder)
    if not as_files:
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        edit(folder / "tokenizer_config.json", chat_template=listed)
    source = open_decoder(tmp_path)
    assert source.text_files[CHAT_TEMPLATE] == b"plain"
    assert "tool_use" in source.notes[0]


def test_a_tokenizer_that_would_give_other_ids_is_left_out(tmp_path):
    save_decoder(tmp_path / "model")
    edit(tmp_path / "model/tokenizer_config.json", split_special_tokens=True)
    source = open_decoder(tmp_path)
    assert not source.text_files
    assert "token ids" in source.notes[0]
