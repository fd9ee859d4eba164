"""Text, chat templates and the command."""

import io

import pytest
from support.generation.models import TEMPLATE, decoder_oracle, greedy, write_decoder, write_tokenizer

from ferrule import TextGenerator
from ferrule.cli.commands import app
from ferrule.errors import FeedError, MissingFileError, ModelError, UnsupportedError
from ferrule.generation.folder import Folder
from ferrule.generation.text import Tokenizer

HELLO = [{"role": "user", "content": "w11 w12"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    path = write_decoder(folder, suppress_tokens=[1, 2, 3, 7], eos_token_id=0)
    oracle, words = decoder_oracle(path), write_tokenizer(folder, TEMPLATE)

    def allowed(tokens):
        (logits := oracle(tokens))[[1, 2, 3, 7]] = -1e9
        return logits

    return folder, lambda ids, count: "".join(words[n] for n in greedy(allowed, ids, count, [0])).removeprefix(" ")


def test_text_and_chat(model):
    folder, answer = model
    generator = TextGenerator(folder)
    assert "".join(generator.generate("w11 w12", 6)) == " " + answer([11, 12], 6)
    assert "".join(generator.chat(HELLO, 6)) == answer([4, 11, 12, 0, 5], 6) != ""


def test_a_character_comes_whole(tmp_path):
    write_tokenizer(tmp_path)
    tokenizer = Tokenizer(Folder(str(tmp_path)))
    assert list(tokenizer.stream([9, 1, 2, 3, 0, 10])) == ["w9", "€", " w10"]
    assert list(tokenizer.stream([9, 99, 1], after=[1, 2, 3] * 4)) == [" w9", "\ufffd"]


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        (None, UnsupportedError, "no chat template"),
        ("{{ messages.__class__.__mro__ }}", ModelError, "SecurityError"),
        ("{{ messages.append(1) }}", ModelError, "SecurityError"),
        ("{% for", ModelError, "TemplateSyntaxError"),
        ("{{ raise_exception('roles must alternate') }}", FeedError, "roles must alternate"),
    ],
)
def test_templates_run_in_a_sandbox(tmp_path, template, error, message):
    write_tokenizer(tmp_path, template)
    with pytest.raises(error, match=message):
        Tokenizer(Folder(str(tmp_path))).render(HELLO)


def test_a_message_is_not_a_template(tmp_path):
    write_tokenizer(tmp_path, TEMPLATE)
    found = Tokenizer(Folder(str(tmp_path))).render([{"role": "user", "content": "{{ 7 * 7 }}"}])
    assert found == "user {{ 7 * 7 }}</s>assistant"


def test_a_missing_tokenizer_is_named(tmp_path):
    with pytest.raises(MissingFileError, match=r"no tokenizer\.json"):
        Tokenizer(Folder(str(tmp_path)))


def command(*arguments):
    app(["generate", *map(str, arguments)], standalone_mode=False)


def test_the_command_holds_a_conversation(model, capsys, monkeypatch):
    folder, answer = model
    monkeypatch.setattr("sys.stdin", io.StringIO("w11 w12\r\n\nw13\n"))
    command(folder, "--max-new-tokens", 4)
    first = answer([4, 11, 12, 0, 5], 4)
    said = Tokenizer(Folder(str(folder))).encode(first)
    shown = capsys.readouterr()
    assert shown.out.splitlines() == [first, answer([4, 11, 12, 0, 5, *said, 0, 4, 13, 0, 5], 4)]
    assert shown.err.count("\n") == 2 and "tokens a second" in shown.err


def test_the_command_prints_no_control_codes(tmp_path, capsys):
    write_decoder(tmp_path, forced_eos_token_id=7)
    write_tokenizer(tmp_path)
    command(tmp_path, "w11", "--max-new-tokens", 1)
    assert capsys.readouterr().out == " \\x1b[2J\n"
