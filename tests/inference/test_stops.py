from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpo.config.settings import Config
from grpo.errors import UserError
from grpo.inference.padded import PaddedRunner
from grpo.inference.runner import PagedRunner
from grpo.models.stops import StopStrings, StopWatcher, split_stops
from grpo.run.self_test import choose_path
from grpo.trainer.logprobs import sampler_gap
from tiny import BOS, EOS, load_tiny, sample, tiny_model, tiny_tokenizer

PROMPTS = [(BOS, 4, 5), (BOS, 6, 7, 8)]  # "12" and "345"


def tokenizer_of(pieces, decoder):
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(["</s>", *pieces])}, []))
    backend.decoder = decoder
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


[(EURO, _)] = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str("€")  # 3 bytes
# name -> (tokenizer, the runs of pieces that texts are made of)
STYLES = {
    name: (tokenizer_of(sorted({piece for run in runs for piece in run}), decoder), runs)
    for name, decoder, runs in [
        (
            "byte-level",
            decoders.ByteLevel(),
            [["a"], ["ab"], ["Ġa"], ["bĊĊa"], ["Ċ"], [*EURO], ["Ċ" + EURO[0], EURO[1:]], [EURO[0]]],
        ),
        (
            "byte-fallback",
            decoders.Sequence(
                [
                    decoders.Replace("▁", " "),
                    decoders.ByteFallback(),
                    decoders.Fuse(),
                    decoders.Strip(" ", 1),
                ]
            ),
            [["a"], ["▁"], ["▁a"], ["b"], ["<0x0A>"], ["<0xE2>", "<0x82>", "<0xAC>"] * 5],
        ),
        ("word-piece", decoders.WordPiece(cleanup=False), [["a"], ["##a"], ["b"], ["##b"]]),
    ]
}


@pytest.mark.parametrize("style", STYLES)
@given(data=st.data(), stop=st.sampled_from(["\n", "\n\n", " a", "a b", "€\n", "ba", "  ", "##"]))
def test_an_answer_stops_where_its_whole_text_first_holds_the_string(style, data, stop):
    tokenizer, runs = STYLES[style]
    drawn = data.draw(st.lists(st.sampled_from([*runs, ["</s>"] * 12]), min_size=12, max_size=30))
    tokens = tokenizer.convert_tokens_to_ids([piece for run in drawn for piece in run])
    watcher = StopWatcher(StopStrings([stop], tokenizer))
    for length, token in enumerate(tokens, start=1):
        expected = stop in tokenizer.decode(tokens[:length], skip_special_tokens=True)
        assert watcher.completes(token) == expected
        if expected:
            break


def test_the_work_for_a_token_does_not_grow_with_the_answer(monkeypatch):
    stops, decoded = StopStrings(["12"], tiny_tokenizer()), []
    decode = stops.decode
    monkeypatch.setattr(stops, "decode", lambda ids: decoded.append(len(ids)) or decode(ids))
    watcher = StopWatcher(stops)
    assert not any(watcher.completes(4) for _ in range(200))
    assert max(decoded) == stops.window == 10
    assert len(decoded) == 201


@pytest.mark.parametrize("runner", [PagedRunner, PaddedRunner])
@pytest.mark.parametrize("end_ids", [(EOS,), (EOS, 9), ()])
def test_stopped_answers_are_the_unstopped_ones_cut_after_the_string(runner, end_ids):
    tokenizer = tiny_tokenizer()
    # The first prompt ends in "12". The end token 9 reads "6", but is no part of the text.
    strings = ["12", "6", "e", *(f"2{character}" for character in "0345789abcd")]
    policy, params = replace(load_tiny(tiny_model()), end_ids=end_ids), {"temperature": 3.0}
    free = sample(PagedRunner(policy), PROMPTS, 40, 8, **params)
    episodes = sample(
        runner(policy), PROMPTS, 40, 8, **params, stop=(*strings,), tokenizer=tokenizer
    )
    for got, whole in zip(episodes, free, strict=True):
        ids = whole.turns[0].text_ids
        texts = [tokenizer.decode(ids[:n], skip_special_tokens=True) for n in range(len(ids) + 1)]
        end = next((n for n, text in enumerate(texts) if any(s in text for s in strings)), None)
        assert got.sampled_ids == whole.sampled_ids[:end]
        assert got.turns[0].text_ids == ids[:end]
        ending = whole.turns[0].finish_reason if end is None else "stop_string"
        assert got.turns[0].finish_reason == ending
    assert {e.turns[0].finish_reason for e in episodes if e.length == 8} > {"stop_string"}
    path, reason = choose_path(policy, longest=20)
    assert reason is None
    assert sampler_gap(path.logprobs(policy)(episodes).logp, episodes).max() < 2e-4


@pytest.mark.parametrize("runner", [PagedRunner, PaddedRunner])
def test_sampling_ends_once_every_answer_has_stopped(runner):
    policy, calls = load_tiny(tiny_model()), []
    policy.model.model.register_forward_hook(lambda *_: calls.append(1))
    stops = {"stop": (*"0123456789abcdefgh +?:",), "tokenizer": tiny_tokenizer()}
    episodes = sample(runner(policy), PROMPTS, 4, 50, temperature=0.7, **stops)
    assert len(calls) == max(episode.length for episode in episodes) < 5


@pytest.mark.parametrize("stop", ["", "a" * 1001, "<unk></s>", "a</s>"])
def test_a_string_that_could_not_work_is_refused(stop):
    with pytest.raises(UserError, match="stop string"):
        split_stops(["</s>", stop], tiny_tokenizer())


def test_a_special_token_as_a_stop_string_is_an_end_token():
    assert split_stops(["</s>", "<unk>"], tiny_tokenizer()) == ({EOS, 2}, ())


def test_one_string_is_not_read_as_its_characters():
    assert Config(stop="ab").stop == ["ab"]
