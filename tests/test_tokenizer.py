"""Our reading of a checkpoint's tokenizer files, against the libraries' own."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers
from huggingface_hub import snapshot_download
from llguidance import LLTokenizer
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from support import REAL_MODEL, chat_models
from support.reference import greedy, load
from tokenizers import decoders, models, normalizers, processors

from headrace.errors import UserError
from headrace.tokenizer import Tokenizer

TEXT = "Two  words,\n\n1. and 数据 🙂 <think>"


def configure(folder, **changes):
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    chat_models.make_tokenizer().save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def sentencepiece(tmp_path):
    """As Llama 2's files are: the class, and not the file, says where a leading space goes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abs<>", "▁a"]
    model = models.BPE({piece: token for token, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(pieces[:3])
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "legacy": false}')
    return tmp_path


def test_a_byte_level_tokenizer_keeps_its_spaces_whatever_its_class(folder):
    """DeepSeek-R1-Distill-Llama names a SentencePiece class."""
    configure(folder, tokenizer_class="LlamaTokenizerFast")
    tokenizer = Tokenizer(folder)
    tokens = tokenizer.encode(TEXT)
    assert tokenizer.decode(tokens) == "<s>" + TEXT
    assert tokenizer.for_transformers.encode(TEXT) == tokens


def test_a_sentencepiece_tokenizer_is_read_as_transformers_reads_it(sentencepiece):
    tokenizer = Tokenizer(sentencepiece)
    assert tokenizer.encode("a<s>a é") == transformers.AutoTokenizer.from_pretrained(sentencepiece).encode("a<s>a é")
    assert tokenizer.eos_token_id == 2
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode("a é</s>", False))) == " a é</s>".encode()


@pytest.mark.slow
def test_a_folder_with_only_tokenizer_model_gives_sentencepieces_tokens(tmp_path):
    SentencePieceTrainer.train(
        sentence_iterator=iter(["two words and two more"]),
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=280,
        byte_fallback=True,
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    expected = SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode("two words é")
    assert Tokenizer(tmp_path).encode("two words é", add_special_tokens=False) == expected


def test_a_cut_adds_no_space_to_sentencepieces_text(sentencepiece):
    tokenizer = Tokenizer(sentencepiece)
    tokens = tokenizer.encode_pieces(["a <s", "> b"])
    assert tokenizer.decode(tokens) == "a <s> b" and 1 not in tokens


@pytest.mark.parametrize("add_bos_token, in_file", [(True, False), (True, True), (False, False)])
def test_bos_that_only_the_config_asks_for_is_added_once(folder, add_bos_token, in_file):
    """DeepSeek's files are so."""
    if not in_file:
        backend = Tokenizer(folder).backend
        backend.post_processor = processors.ByteLevel()
        backend.save(str(folder / "tokenizer.json"))
    bos = {"__type": "AddedToken", "content": "<s>"}
    configure(folder, tokenizer_class="LlamaTokenizerFast", add_bos_token=add_bos_token, bos_token=bos)
    tokenizer = Tokenizer(folder)
    assert tokenizer.decode(tokenizer.encode("text")) == "<s>" * add_bos_token + "text"
    assert tokenizer.decode(tokenizer.encode("text", add_special_tokens=False)) == "text"
    assert tokenizer.for_transformers.encode("text") == tokenizer.encode("text")


def test_a_chats_reply_does_not_begin_with_sentencepieces_space(sentencepiece, tiny):
    shutil.copy(tiny("llama")[0] / "config.json", sentencepiece)
    config = json.loads((sentencepiece / "config.json").read_text()) | {"vocab_size": 300}
    (sentencepiece / "config.json").write_text(json.dumps(config))
    configure(sentencepiece, chat_template="{% for message in messages %}{{ message.content }}{% endfor %}")
    llm = load(sentencepiece, load_format="dummy", skip_tokenizer_init=False, kernels="torch")
    params = greedy(2, allowed_token_ids=llm.get_tokenizer().convert_tokens_to_ids(["▁a"]))
    assert llm.chat([{"role": "user", "content": "b"}], params)[0].outputs[0].text == "a a"
    assert llm.generate("b", params)[0].outputs[0].text == " a a"
    options = {"continue_final_message": True, "add_generation_prompt": False}
    assert llm.chat([{"role": "assistant", "content": "b"}], params, **options)[0].outputs[0].text == " a a"


def test_tokens_that_only_the_config_declares_are_added(folder):
    first = chat_models.NUM_TOKENS
    flags = {"lstrip": False, "rstrip": False, "single_word": False, "normalized": False, "special": False}
    configure(folder, added_tokens_decoder={first: {"content": "<new>", **flags}}, eos_token="<stop>")
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode("<new><stop>") == [chat_models.BOS, first, first + 1]
    assert tokenizer.encode("<new><stop>") == transformers.AutoTokenizer.from_pretrained(folder).encode("<new><stop>")
    assert tokenizer.eos_token_id == first + 1 and tokenizer.added_tokens[first + 1].special


def test_templates_are_found_in_each_place_that_transformers_keeps_them(folder):
    def check(expected):
        assert Tokenizer(folder).chat_template == expected
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == expected

    configure(folder, chat_template=[{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}])
    check(chat_models.TEMPLATE)
    (folder / "chat_template.jinja").unlink()
    check({"default": "a", "tool_use": "b"})
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "rag.jinja").write_text("c")
    (folder / "chat_template.jinja").write_text("d")
    check({"default": "d", "rag": "c"})


def test_a_template_set_on_transformers_object_is_used(folder):
    tokenizer = Tokenizer(folder)
    tokenizer.for_transformers.chat_template = "other"
    assert tokenizer.chat_template == "other"


def test_files_saved_on_windows_read_the_same(folder):
    before = Tokenizer(folder)
    for file in folder.iterdir():
        file.write_text(file.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    after = Tokenizer(folder)
    assert (after.encode(TEXT), after.chat_template) == (before.encode(TEXT), before.chat_template)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_broken_file_is_named(folder, name):
    (folder / name).write_bytes(b"{\xff")
    with pytest.raises(UserError, match=name):
        Tokenizer(folder)


@pytest.mark.slow
def test_every_real_tokens_bytes_are_those_that_grammars_see():
    tokenizer = Tokenizer(Path(snapshot_download(REAL_MODEL, allow_patterns="*.json")))
    vocabulary = LLTokenizer(tokenizer.backend.to_str(), eos_token=tokenizer.eos_token_id)
    for token in range(tokenizer.max_token_id + 1):
        assert tokenizer.token_bytes(token) == vocabulary.decode_bytes([token])


@pytest.mark.slow
def test_a_chat_imports_no_transformers(chat_model):
    script = (
        "import sys, headrace\n"
        "llm = headrace.LLM(sys.argv[1], kernels='torch')\n"
        "llm.chat([{'role': 'user', 'content': 'Hello'}], headrace.SamplingParams(max_tokens=2, logprobs=1))\n"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, chat_model[0]], check=True)
