"""The tutorial's own blocks run, in order, and print what it says they do."""

import re
import shlex
import subprocess
import tomllib
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from commands import invoke
from tiny import TEMPLATE, tiny_model

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
WORDS = ["<s>", "</s>", "<unk>", "Billing", "Delivery", "Technical", "Return"]
PROMISED = {
    "doctor": ["Groups with a signal", "This run can learn."],
    "train": ["before", "after", "change"],
    "eval": ["greedy", "pass@8"],
    "export": ["vllm serve"],
}


def save_stand_in(folder):
    """It knows little but the teams, so that some of its random answers are right."""
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)
    tokenizer.save_pretrained(folder)
    tiny_model(vocab_size=len(WORDS), initializer_range=0.02).save_pretrained(folder)


def grpo(line):
    result = invoke(*shlex.split(line)[1:])
    assert result.exit_code == 0, f"{line}\n{result.output}"
    return result.stdout


def test_the_tutorial_leads_from_a_csv_file_to_an_exported_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    printed, names = {}, {}
    for language, text in BLOCKS:
        if language == "toml":
            Path("job.toml").write_text(text)
            save_stand_in(tomllib.loads(text)["model"])  # a folder wins over the Hub's name
        elif language == "python":
            exec(text, names)
        elif language == "sh" and text.startswith("grpo "):
            printed[text.split()[1]] = grpo(text)
        elif language == "sh":
            subprocess.run(text, shell=True, check=True)

    assert list(printed) == list(PROMISED)
    for command, phrases in PROMISED.items():
        assert all(f"`{each}`" in PAGE and each in printed[command] for each in phrases), command
    assert Path("tickets.csv").read_text().startswith(dict(BLOCKS)["csv"])
    assert Path(re.search(r"`(\S+\.html)`", PAGE)[1]).is_file()
    assert names["result"][0]["generated_text"][-1]["role"] == "assistant"

    resume = re.search(r"`(grpo train --resume[^`]+)`", PAGE)[1]
    assert "Run directory" in grpo(f"{resume} --steps 31")
    evaluate = next(text for _, text in BLOCKS if text.startswith("grpo eval"))
    Path("other.csv").write_text(dict(BLOCKS)["csv"])
    assert "on 2 rows" in grpo(f"{evaluate} --eval-data other.csv")


def test_the_page_on_reward_hacking_leads_to_a_branch_and_a_comparison(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    save_stand_in(tomllib.loads(Path("examples/hack/config.toml").read_text())["model"])
    page = (ROOT / "docs/reward-hacking.md").read_text(encoding="utf-8")
    train, branch, compare = re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    grpo(train)
    grpo(branch)
    assert "Forked from" in Path("runs/strict/report.html").read_text(encoding="utf-8")
    assert re.search(r"on 100 held-out rows.*B - A", grpo(compare), re.DOTALL)
