"""An export is its starting folder with new weights: file by file, key by key, tensor by tensor."""

import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

import grpo
from commands import invoke
from tiny import BOS, EOS, FAMILIES, MULTIMODAL, TEMPLATE, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = torch.tensor([[BOS, *range(3, 24)]])
UNLOADED = "mtp.fc.weight"  # a head for speculative decoding
OTHER_FILES = {
    "tokenizer.model.v3": b"\x00pieces",
    "LICENSE": b"Apache",
    ".gitattributes": b"*.safetensors filter=lfs",
    "original/params.json": b'{"dim": 32}',
    "value_head.bin": b"\x00",
}
NOT_WANTED = ("consolidated.safetensors", "onnx/model.onnx", "optimizer.pt", ".env")
NOT_WANTED += ("global_step5/zero_pp_rank_0_optim_states.pt", "optimizer_0/__0_0.distcp")
MODELS = [(family, False) for family in FAMILIES] + [
    (family, True) for family in MULTIMODAL if family != "qwen3-vl"
]
# Each model comes in both forms, and is trained in both ways. The files' layouts take turns.
LAYOUTS = itertools.cycle(["one file", "shards", "pickled", "one file", "shards"])
CASES = [
    (*model, form, next(LAYOUTS), model[0] != "mamba" and bool((place + place // 4 + turn) % 2))
    for place, model in enumerate(MODELS)
    for turn, form in enumerate(["old", "new"])
]


def name_of(case):
    family, multimodal, form, layout, adapts = case
    words = family, multimodal and "multimodal", form, layout, "adapter" if adapts else "whole"
    return "-".join(filter(None, words))


def read(path):
    return json.loads(Path(path).read_text())


def write(path, content):
    Path(path).write_text(json.dumps(content, indent=1))


def in_old_form(config):
    """As transformers 4 wrote it, and as most published models have it."""
    config = {key: in_old_form(v) if key.endswith("_config") else v for key, v in config.items()}
    if "dtype" in config:
        config["torch_dtype"] = config.pop("dtype")
    if config.get("model_type") == "qwen3_moe":
        config["num_experts"] = config.pop("num_local_experts")
    if config.get("model_type") == "granitemoehybrid":
        config["layer_types"] = [kind.removeprefix("full_") for kind in config["layer_types"]]
    if rope := config.pop("rope_parameters", None):
        if config["model_type"] == "gemma3_text":
            config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope.get("full_attention", rope)
        # Unlike any default, so that a reader which misses the key computes something else.
        # The two versions read OLMo 3's alike only at its default.
        key = "rotary_emb_base" if config["model_type"] == "gpt_neox" else "rope_theta"
        config[key] = rope.pop("rope_theta") * (1 if config["model_type"] == "olmo3" else 0.03)
        if share := rope.pop("partial_rotary_factor", None):
            config["rotary_pct" if key == "rotary_emb_base" else "partial_rotary_factor"] = share
        config["rope_scaling"] = None if rope == {"rope_type": "default"} else rope
    return config | {"transformers_version": "4.45.0"}


def publish(folder, family="llama", multimodal=False, form="old", layout="one file"):
    size = {"max_shard_size": "20KB"} if layout == "shards" else {}
    # The two versions take Idefics3's tying from different parts of its config.
    untied = {"tie_word_embeddings": False} if multimodal and family == "llama" else {}
    tiny_model(family, multimodal, **untied).bfloat16().save_pretrained(folder, **size)
    tiny_tokenizer().save_pretrained(folder)
    last = max(folder.glob("*.safetensors"))
    tensors = load_file(last) | {UNLOADED: torch.rand(3, 3)}
    if family == "gpt2" and layout != "shards":
        tensors = {name.removeprefix("transformer."): t for name, t in tensors.items()}
    if family == "llama" and layout == "pickled" and not multimodal:  # both of two tied layers
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    last.unlink()
    if layout == "pickled":
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, last, {"format": "pt"})
    for index in folder.glob("*.index.json"):
        write(
            index, read(index) | {"weight_map": read(index)["weight_map"] | {UNLOADED: last.name}}
        )

    config = read(folder / "config.json") | {"publishers_note": {"a": [1]}}
    write(folder / "config.json", in_old_form(config) if form == "old" else config)
    write(folder / "generation_config.json", {"eos_token_id": EOS, "temperature": 0.6, "own": 1})
    if form == "old":
        (folder / "chat_template.jinja").unlink()
        special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
        added = {t.pop("id"): t for t in read(folder / "tokenizer.json")["added_tokens"]}
        old = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": added}
        write(folder / "tokenizer_config.json", special | old | {"chat_template": TEMPLATE})
        write(folder / "special_tokens_map.json", special)
    if multimodal:
        write(folder / "preprocessor_config.json", {"do_resize": False})
    for name, content in (OTHER_FILES | dict.fromkeys(NOT_WANTED, b"old")).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n# Theirs\n")
    return folder


def varied(completion_ids):
    return [float(sum(ids) % 5) for ids in completion_ids]


def train(model, run, **settings):
    data = {"data": [{"prompt": "1?"}], "eval_data": [{"prompt": "2?"}], "reward": varied}
    small = {"steps": 1, "prompts_per_step": 1, "max_new_tokens": 2, "temperature": 5.0}
    how = {"lr": 1e-2, "beta": 0.0, "device": "cpu", "precision": "float32"}
    return grpo.train(model=model, out=str(run), **data | small | how | settings).model


def export(run, **settings):
    result = invoke("export", str(run), to=run.with_name("out"), **settings)
    assert result.exit_code == 0, result.stderr
    return run.with_name("out")


def exported(case, place):
    """(the starting folder, the trained model, the export)"""
    start = publish(place / "start", *case[:-1])
    model = train(str(start), place / "run", lora_rank=2 if case[-1] else None)
    return start, model, export(place / "run")


def files(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def tensors(folder):
    """By (file, name)."""
    if (pickled := folder / "pytorch_model.bin").exists():
        return {("model.safetensors", name): t for name, t in torch.load(pickled).items()}
    shards = folder.glob("model*.safetensors")
    return {(file.name, name): t for file in shards for name, t in load_file(file).items()}


def without(settings, *keys):
    if not isinstance(settings, dict):
        return settings
    return {key: without(value, *keys) for key, value in settings.items() if key not in keys}


def differing(start, out):
    """The names of the files that are not as they were, but for the weights and the card."""
    before, after = files(start), files(out)
    assert not after.keys() & set(NOT_WANTED)
    names = (before.keys() | after.keys()) - {*NOT_WANTED, "README.md", "pytorch_model.bin"}
    return {n for n in names if before.get(n) != after.get(n) and ".safetensors" not in n}


def load(folder, **options):
    kind = getattr(transformers, AutoConfig.from_pretrained(folder).architectures[0])
    return kind.from_pretrained(folder, dtype=torch.float32, **options)


# For time, CI has every model in the old form, and a quarter of them in the new.
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=name_of(case), marks=[pytest.mark.outside] * (place % 8 in (3, 5, 7)))
        for place, case in enumerate(CASES)
    ],
)
def test_only_what_training_changed_differs(case, tmp_path):
    start, model, out = exported(case, tmp_path)
    assert differing(start, out) <= {"config.json"}
    configs = [read(folder / "config.json") for folder in (start, out)]
    assert configs[0].keys() == configs[1].keys()
    assert without(configs[0], "dtype", "torch_dtype") == without(
        configs[1], "dtype", "torch_dtype"
    )
    assert "license: apache-2.0" in (out / "README.md").read_text()

    before, after = tensors(start), tensors(out)
    assert {key: t.shape for key, t in after.items()} == {key: t.shape for key, t in before.items()}
    for index in start.glob("*.index.json"):
        assert read(out / index.name)["weight_map"] == read(index)["weight_map"]
    for (file, name), tensor in before.items():
        is_frozen = case[-1] and (tensor.ndim == 1 or "embed" in name or "experts" in name)
        if is_frozen or name == UNLOADED or "vis" in name:
            assert_close(after[file, name], tensor, atol=0, rtol=0)

    first, trained = load(start), model.merge_and_unload() if case[-1] else model
    dtype = AutoConfig.from_pretrained(out).dtype
    rounded = {name: t.to(dtype).float() for name, t in trained.state_dict().items()}
    assert_close(load(out).state_dict(), rounded, atol=0, rtol=0)
    assert any(not torch.equal(t, rounded[name]) for name, t in first.state_dict().items())


@pytest.mark.parametrize("form", ["old", "new"])
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_new_template_and_end_token_change_those_keys_alone(form, lora_rank, tmp_path):
    start, template = publish(tmp_path / "start", form=form), TEMPLATE.replace("a:", "b:")
    train(
        str(start),
        tmp_path / "run",
        lora_rank=lora_rank,
        chat_template=template.replace("</s>", "<unk>"),
    )
    out = export(tmp_path / "run", dtype="bfloat16")
    holder = "tokenizer_config.json" if form == "old" else "chat_template.jinja"
    assert differing(start, out) == {holder, "generation_config.json"}
    for name, key in [("tokenizer_config", "chat_template"), ("generation_config", "eos_token_id")]:
        assert without(read(out / f"{name}.json"), key) == without(
            read(start / f"{name}.json"), key
        )
    assert "b:" in AutoTokenizer.from_pretrained(out).chat_template
    assert GenerationConfig.from_pretrained(out).eos_token_id == [EOS, 2]


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_an_end_token_that_only_the_tokenizer_names_joins_the_generation_config(
    lora_rank, tmp_path
):
    write((start := publish(tmp_path / "start")) / "generation_config.json", {"eos_token_id": 2})
    train(str(start), tmp_path / "run", lora_rank=lora_rank)
    assert GenerationConfig.from_pretrained(export(tmp_path / "run")).eos_token_id == [2, EOS]


def grown(start, run, lora_rank):
    """A script adds a token, pads with it, and passes the objects."""
    tokenizer, model = AutoTokenizer.from_pretrained(start), load(start)
    tokenizer.add_special_tokens({"pad_token": "<pad>", "extra_special_tokens": ["<tool>"]})
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return train(model, run, tokenizer=tokenizer, lora_rank=lora_rank), tokenizer


@pytest.mark.parametrize("multimodal", [False, True])
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_added_tokens_go_into_the_old_form(multimodal, lora_rank, tmp_path):
    start = publish(tmp_path / "start", "gemma3" if multimodal else "llama", multimodal)
    model, tokenizer = grown(start, tmp_path / "run", lora_rank)
    out = export(tmp_path / "run")
    assert_close(load(out)(IDS).logits, model(IDS).logits, atol=3e-4, rtol=0)
    assert AutoTokenizer.from_pretrained(out).get_vocab() == tokenizer.get_vocab()
    assert read(out / "special_tokens_map.json")["pad_token"] == "<pad>"
    assert read(out / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    configs = [without(read(f / "config.json"), "torch_dtype", "vocab_size") for f in (start, out)]
    assert configs[0] == configs[1]


@pytest.mark.parametrize("way", ["an object", "a start that has gone", "a second run"])
def test_the_starting_folder_is_kept_where_export_cannot_look_it_up(way, tmp_path):
    start = publish(tmp_path / "start")
    kept = shutil.copytree(start, tmp_path / "kept")
    train(load(start) if way == "an object" else str(start), run := tmp_path / "run")
    shutil.rmtree(start)
    if way == "a second run":
        train(str(run / "model"), run := tmp_path / "next", lora_rank=2)
    out = export(run)
    assert differing(kept, out) == {"config.json", ".gitattributes", "original/params.json"}
    assert read(out / "config.json") == read(kept / "config.json") | {"torch_dtype": "float32"}
    assert tensors(out).keys() == tensors(kept).keys()


def test_a_model_that_was_changed_in_memory_is_saved_as_it_is(tmp_path):
    start = publish(tmp_path / "start")
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
    for number, change in enumerate([{"num_hidden_layers": 1}, {"rope_parameters": rope}]):
        model = transformers.AutoModelForCausalLM.from_pretrained(start, **change)
        train(model, run := tmp_path / str(number) / "run")
        assert_close(load(out := export(run))(IDS).logits, model(IDS).logits)
        assert any(".layers.1." in name for _, name in tensors(out)) == bool(number)


def test_a_weight_that_two_shards_hold_is_saved_with_its_trained_value(tmp_path):
    start = publish(tmp_path / "start", layout="shards")
    first, *_, last = sorted(start.glob("model-*.safetensors"))
    save_file(load_file(last) | load_file(first), last, {"format": "pt"})
    model = train(str(start), tmp_path / "run")
    assert_close(load(tmp_path / "run" / "model").state_dict(), model.state_dict())


def test_an_adapter_on_the_text_class_exports_with_the_vision_tower(tmp_path):
    start = publish(tmp_path / "start", "qwen3.5", multimodal=True)
    text = transformers.AutoModelForCausalLM.from_pretrained(start, dtype=torch.float32)
    model = train(text, tmp_path / "run", lora_rank=2)
    out = export(tmp_path / "run")
    assert tensors(out).keys() == tensors(start).keys()
    assert_close(load(out)(IDS).logits, model(IDS).logits, atol=3e-4, rtol=0)


def test_a_4_bit_checkpoint_loses_only_what_packed_it(tmp_path):
    plain, start = publish(tmp_path / "plain"), tmp_path / "start"
    packing = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    kind = transformers.AutoModelForCausalLM
    kind.from_pretrained(plain, quantization_config=packing).save_pretrained(start)
    tiny_tokenizer().save_pretrained(start)
    write(start / "config.json", in_old_form(read(start / "config.json")))
    train(str(start), tmp_path / "run", lora_rank=2)
    out = export(tmp_path / "run")
    assert tensors(out).keys() == tensors(plain).keys() - {("model.safetensors", UNLOADED)}
    assert read(start / "config.json").keys() - read(out / "config.json").keys() == {
        "quantization_config"
    }


@pytest.mark.parametrize("model", [("gpt2", False), ("mixtral", False), ("gemma3", True)], ids=str)
def test_a_run_on_4_bit_weights_keeps_the_folder_too(model, tmp_path):
    start = publish(tmp_path / "start", *model)
    train(str(start), tmp_path / "run", lora_rank=2, base_precision="nf4")
    out = export(tmp_path / "run", dtype="bfloat16")
    assert not differing(start, out)
    before, after = tensors(start), tensors(out)
    assert {key: t.shape for key, t in after.items()} == {key: t.shape for key, t in before.items()}


@pytest.mark.parametrize("model", [("gpt2", False), ("mixtral", False), ("gemma3", True)], ids=str)
def test_a_run_whose_model_was_saved_in_todays_form_gets_its_start_back(model, tmp_path):
    start, saved = publish(tmp_path / "start", *model), tmp_path / "run" / "model"
    trained = train(str(start), tmp_path / "run")
    shutil.rmtree(saved)
    trained.generation_config.do_sample = True
    trained.save_pretrained(saved)
    shutil.copy(start / "generation_config.json", saved)
    AutoTokenizer.from_pretrained(start).save_pretrained(saved)
    out = export(tmp_path / "run", dtype="bfloat16")
    assert not differing(start, out)
    assert tensors(out).keys() == tensors(start).keys()


OLD = [case for case in CASES if case[2] == "old"]
# transformers 4.57 does not have these, so it cannot read their starting folders either.
TOO_NEW = "ministral3", "qwen3.5"
READABLE = [name_of(case) for case in OLD if case[0] not in TOO_NEW] + ["added tokens"]


@pytest.fixture(scope="module")
def read_by_transformers_4(tmp_path_factory):
    """By case: what it makes of (the starting folder, the export), and those folders."""
    folders = {}
    for case in (case for case in OLD if name_of(case) in READABLE):
        start, _, out = exported(case, tmp_path_factory.mktemp("case"))
        folders[name_of(case)] = start, out
    start = publish((place := tmp_path_factory.mktemp("case")) / "start")
    grown(start, place / "run", lora_rank=2)
    folders["added tokens"] = start, export(place / "run")

    names = [str(folder) for pair in folders.values() for folder in pair]
    write(file := place / "asked.json", {"folders": names, "ids": IDS.tolist()})
    python = Path(os.environ["OLD_READER"], "bin", "python")
    subprocess.run([python, Path(__file__).with_name("old_reader.py"), file], check=True)
    found = read(file)
    return {name: ([found[str(f)] for f in pair], pair) for name, pair in folders.items()}


@pytest.mark.outside
@pytest.mark.parametrize("name", READABLE)
def test_transformers_4_reads_the_export_as_it_reads_the_start(name, read_by_transformers_4):
    (before, after), (start, out) = read_by_transformers_4[name]
    assert "error" not in before, before
    assert "error" not in after, after
    free = "dtype", "_name_or_path", "vocab_size"
    assert without(after["config"], *free) == without(before["config"], *free)
    assert (after["chat"], after["missing"]) == (before["chat"], before["missing"])
    for found, folder in ((before, start), (after, out)):
        logits = load(folder, attn_implementation="eager")(IDS).logits
        assert_close(torch.tensor(found["logits"]), logits, atol=1e-3, rtol=0)
