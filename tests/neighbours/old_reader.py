"""Run in the second environment: what transformers 4 makes of the folders in a JSON file."""

import json
import sys
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer


def read(folder, ids):
    config = AutoConfig.from_pretrained(folder)
    settings = json.loads(config.to_json_string(use_diff=False))
    kind = getattr(transformers, config.architectures[0])
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "1 + 2?"}])
    logits = model(torch.tensor(ids)).logits.tolist()
    return {"config": settings, "missing": report["missing_keys"], "chat": chat, "logits": logits}


if __name__ == "__main__":
    assert transformers.__version__.startswith("4.57."), transformers.__version__
    file = Path(sys.argv[1])
    asked, found = json.loads(file.read_text()), {}
    for folder in asked["folders"]:
        try:
            found[folder] = read(folder, asked["ids"])
        except Exception as error:
            found[folder] = {"error": repr(error)}
    file.write_text(json.dumps(found))
