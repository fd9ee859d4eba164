"""Tokens from a cache, against ONNX Runtime reading the whole sequence each time."""

import itertools
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.generation.models import (
    FORMS,
    LAYERS,
    VOCABULARY,
    decoder_oracle,
    encoded_feeds,
    encoder_decoder_oracle,
    greedy,
    write_decoder,
    write_encoder_decoder,
    write_merged_decoder,
)
from support.models import model_bytes

import ferrule
from ferrule import TextGenerator
from ferrule.compiler.program import Program
from ferrule.errors import FeedError, LimitError, MissingFileError, ModelError, UnsupportedError


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(1, VOCABULARY, length).tolist()


def rows_of(steps):
    return [[token for token in row if token is not None] for row in zip(*steps, strict=True)]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    path = write_decoder(tmp_path_factory.mktemp("decoder"), max_position_embeddings=600)
    return TextGenerator(path.parent), decoder_oracle(path)


@pytest.fixture
def generator(shared):
    return shared[0].conversation()


@pytest.fixture
def oracle(shared):
    return shared[1]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_attention(form, tmp_path, caplog):
    path = write_decoder(tmp_path, form)
    with caplog.at_level(logging.WARNING, "ferrule"):
        generator, oracle = TextGenerator(path), decoder_oracle(path)
    assert ("grow in place" in caplog.text) == (form in ("copied", "unread"))
    compilations, prompts = generator.statistics["compilations"], [prompt(5), prompt(1, 1), prompt(19, 2)]
    wanted = [greedy(oracle, each, 12) for each in prompts]
    assert len({token for row in wanted for token in row}) > 6
    assert [list(generator.tokens(each, 12)) for each in prompts] == wanted
    assert rows_of(generator.tokens(prompts, 12)) == wanted
    assert generator.statistics["compilations"] == compilations


@pytest.mark.parametrize("form", ["concat", "GroupQueryAttention", "MultiHeadAttention", "Attention"])
def test_a_step_copies_no_cache_and_a_prompt_has_one_row_of_logits(form, tmp_path, monkeypatch):
    generator, traces, launch = TextGenerator(write_decoder(tmp_path, form)), [], Program.launch
    monkeypatch.setattr(
        Program, "launch", lambda self, feeds: traces.append([]) or launch(self, feeds, None, traces[-1])
    )
    list(generator.tokens(prompt(520), 2))
    first, second, step = ([work.shape for work, _, _ in trace] for trace in traces)
    assert [np.prod(shapes[-1]) for shapes in (first, second)] == [VOCABULARY] * 2
    assert max(map(np.prod, step)) <= 521  # The mask.


@pytest.mark.parametrize("device", ["reference", pytest.param("opencl", marks=pytest.mark.opencl)])
def test_other_devices(device, tmp_path, oracle):
    other = TextGenerator(write_decoder(tmp_path), device=device)
    assert list(other.tokens(prompt(5), 6)) == greedy(oracle, prompt(5), 6)
    assert list(other.tokens(prompt(5), 6, num_beams=3)) == plain_beams(oracle, prompt(5), 3, 6)


def test_the_cache_grows_and_prompts_go_in_chunks(generator, oracle):
    assert list(generator.tokens([3], 140)) == greedy(oracle, [3], 140)
    assert list(generator.tokens(prompt(530), 3)) == greedy(oracle, prompt(530), 3)


def test_a_prefix_is_not_computed_twice(generator, oracle):
    rng, held = np.random.default_rng(0), []
    for turn in range(12):
        kept = int(rng.integers(0, len(held) + 1))
        tokens = held[:kept] + ([(held[kept] + 1) % VOCABULARY] if kept < len(held) else []) + prompt(3, turn)
        before, stream = generator.statistics["reused_tokens"], generator.tokens(tokens, 6)
        answer = list(itertools.islice(stream, 1 + turn % 6))
        stream.close()
        assert answer == greedy(oracle, tokens, len(answer))
        assert generator.statistics["reused_tokens"] - before == min(kept, max(len(held) - 1, 0))
        held = tokens + answer
    assert list(generator.tokens(tokens, 4)) == greedy(oracle, tokens, 4)


def test_conversations_and_open_streams_do_not_disturb_each_other(generator, oracle):
    prompts = [prompt(4) + prompt(3, seed) for seed in range(4)]
    wanted = [greedy(oracle, each, 10) for each in prompts]
    assert rows_of(zip(*(generator.tokens(each, 10) for each in prompts), strict=True)) == wanted
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda each: list(generator.conversation().tokens(each, 10)), prompts)) == wanted


def test_rows_stop_by_themselves(generator, oracle):
    prompts = [prompt(5), prompt(8, 1)]
    stop = greedy(oracle, prompts[0], 3)[-1]
    wanted = [greedy(oracle, each, 15, [stop]) for each in prompts]
    assert len(wanted[0]) != len(wanted[1])
    assert rows_of(generator.tokens(prompts, 15, eos_token_id=stop)) == wanted


def test_the_configuration_gives_the_defaults(tmp_path, oracle):
    stop = greedy(oracle, prompt(5), 4)[-1]
    write_decoder(tmp_path / "onnx")
    (tmp_path / "generation_config.json").write_text(f'\ufeff{{"eos_token_id": [99, {stop}]}}', encoding="utf-8")
    assert list(TextGenerator(tmp_path).tokens(prompt(5))) == greedy(oracle, prompt(5), 9, [stop])


def test_a_seed_repeats_a_sample(generator):
    first, again, other = (list(generator.tokens([1], 20, temperature=1.5, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def log_probability(oracle, tokens, answer):
    rows = [oracle([*tokens, *answer[:n]]).astype(float) for n in range(len(answer))]
    return sum(row[token] - np.logaddexp.reduce(row) for row, token in zip(rows, answer, strict=True))


def plain_beams(oracle, tokens, width, count):
    beams = [(0.0, [])]
    for _ in range(count):
        rows = [(total, beam, oracle([*tokens, *beam]).astype(float)) for total, beam in beams]
        rows = [(total - np.logaddexp.reduce(row), beam, row) for total, beam, row in rows]
        beams = sorted(((total + x, [*beam, n]) for total, beam, row in rows for n, x in enumerate(row)), reverse=True)
        beams = beams[:width]
    return beams[0][1]


def test_beams(generator, oracle):
    prompts = [prompt(4, seed) for seed in range(4)]
    wanted = [plain_beams(oracle, each, 4, 10) for each in prompts]
    assert wanted != [greedy(oracle, each, 10) for each in prompts]
    assert rows_of(generator.tokens(prompts, 10, num_beams=4)) == wanted


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
def test_enough_beams_find_the_best_of_all_answers(generator, oracle, penalty):
    answers = [(0,), *((a, 0) for a in (1, 2)), *itertools.product((1, 2), (1, 2), (0, 1, 2))]
    best = max(answers, key=lambda answer: log_probability(oracle, [7], answer) / len(answer) ** penalty)
    settings = {"suppress_tokens": list(range(3, VOCABULARY)), "eos_token_id": 0, "length_penalty": penalty}
    assert tuple(generator.tokens([7], 3, num_beams=27, **settings)) == best


def test_an_encoder_and_a_merged_decoder(tmp_path):
    write_encoder_decoder(tmp_path)
    generator, sources = TextGenerator(tmp_path), [prompt(7), prompt(2, 1)]
    oracles, compilations = (
        [encoder_decoder_oracle(tmp_path, each) for each in sources],
        generator.statistics["compilations"],
    )
    wanted = [greedy(oracle, [0], 10) for oracle in oracles]
    assert wanted[0] != wanted[1]
    assert rows_of(generator.tokens(sources, 10)) == wanted
    assert list(generator.tokens(sources[0], 6, decoder_prompt=[0, 5, 9])) == greedy(oracles[0], [0, 5, 9], 6)
    assert list(generator.tokens(sources[0], 8, num_beams=3)) == plain_beams(oracles[0], [0], 3, 8)
    assert generator.statistics["compilations"] == compilations


def test_a_merged_decoder_continues_by_single_tokens(tmp_path):
    path = write_merged_decoder(tmp_path)
    generator, oracle = TextGenerator(path), decoder_oracle(path)
    for tokens, reused in [(prompt(60), 0), (prompt(60) + prompt(3, 1), 60), (prompt(60) + prompt(30, 2), 60)]:
        assert list(generator.tokens(tokens, 5)) == greedy(oracle, tokens, 5)
        assert generator.statistics["reused_tokens"] == reused


def test_the_language_is_detected(tmp_path):
    languages, forced = {"a": 11, "b": 12, "c": 13}, [[1, None], [2, 5]]
    write_encoder_decoder(tmp_path, lang_to_id=languages, forced_decoder_ids=forced, no_timestamps_token_id=6)
    oracle = encoder_decoder_oracle(tmp_path, prompt(7))
    language = 11 + int(oracle([0])[11:14].argmax())
    assert list(TextGenerator(tmp_path).tokens(prompt(7), 6)) == greedy(oracle, [0, language, 5, 6], 6)


def test_state_keeps_the_encoders_cache_of_a_merged_decoder(tmp_path):
    graph = ferrule.load(write_encoder_decoder(tmp_path))
    links = {name.replace("present", "past_key_values"): name for name in graph.output_names[1:]}
    assert len(links) == 4 * LAYERS
    program, feeds, tokens = ferrule.compile(graph, state=links), encoded_feeds(tmp_path, prompt(7)), [0]
    for step in range(5):
        logits = program.run(feeds | {"input_ids": [tokens[-1:]], "use_cache_branch": np.array([step > 0])})["logits"]
        tokens.append(int(logits.argmax()))
    assert tokens[1:] == greedy(encoder_decoder_oracle(tmp_path, prompt(7)), [0], 5)


def test_a_full_context_is_an_error(generator):
    with pytest.raises(LimitError, match="has 600 tokens, but the model's context holds 600"):
        generator.tokens(prompt(600))
    assert len(list(generator.tokens(prompt(597)))) == 3
    with pytest.raises(LimitError, match="full after 3 of 4"):
        list(generator.tokens(prompt(597), 4))


@pytest.mark.parametrize(
    ("ids", "settings", "message"),
    [
        ([], {}, "one or more"),
        ([[1], []], {}, "one or more"),
        ([1, [2]], {}, "one or more"),
        ([1.5], {}, "whole token numbers"),
        ("hello", {}, "use generate"),
        ([-1], {}, "negative"),
        ([VOCABULARY], {}, "the model has 40"),
        ([1], {"temperature": -1}, "temperature is -1"),
        ([1], {"top_p": float("nan")}, "from 0 to 1"),
        ([1], {"max_new_tokens": 2.5}, "whole number"),
        ([1], {"num_beams": 2, "temperature": 1}, "does not sample"),
        ([1], {"temprature": 1}, "no setting 'temprature'"),
    ],
)
def test_bad_calls_fail_at_once(generator, ids, settings, message):
    with pytest.raises(FeedError, match=message):
        generator.tokens(ids, **settings)


def test_bad_folders_are_named(tmp_path):
    with pytest.raises(MissingFileError, match="there is nothing at"):
        TextGenerator(tmp_path / "absent")
    with pytest.raises(MissingFileError, match="found none of"):
        TextGenerator(tmp_path)
    (tmp_path / "model.onnx").write_bytes(
        model_bytes("g (int64[b, n] input_ids) => (int64[b, n] logits) { logits = Neg(input_ids) }")
    )
    with pytest.raises(UnsupportedError, match="no key/value cache"):
        TextGenerator(tmp_path)
    for content, message in [("{", "not valid JSON"), ('{"eos_token_id": "x"}', "eos_token_id is 'x'")]:
        (tmp_path / "config.json").write_text(content)
        with pytest.raises(ModelError, match=message):
            TextGenerator(tmp_path)
    decoder = write_encoder_decoder(tmp_path)
    (tmp_path / "encoder_model.onnx").unlink()
    with pytest.raises(MissingFileError, match=r"needs encoder_model\.onnx"):
        TextGenerator(decoder)


def test_a_repository_is_searched_and_only_what_is_needed_is_fetched(tmp_path, monkeypatch, oracle):
    from huggingface_hub.errors import EntryNotFoundError

    write_decoder(tmp_path / "onnx").with_name("config.json").unlink()
    (tmp_path / "config.json").write_text('{"max_new_tokens": 3}')

    def download(repository, file):
        if repository != "owner/repo" or not (tmp_path / file).exists():
            raise EntryNotFoundError(file)
        return tmp_path / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    for name in ("owner/repo", "hf:owner/repo/onnx/model.onnx"):
        assert list(TextGenerator(name).tokens([1])) == greedy(oracle, [1], 3)
