"""What a row holds for the model is shown to it, or refused by name."""

import base64
import io
import json
import wave
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pytest

from commands import lay_out, train
from grpo.errors import UserError
from tiny import write_jsonl
from tiny_vision import noise

SAMPLES = np.sin(np.arange(800, dtype=np.float32))


def sound():
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes((SAMPLES * 9000).astype("<i2").tobytes())
    return file.getvalue()


def user(*parts, **keys):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "?"}], **keys}]


@pytest.mark.parametrize(
    ("column", "cell", "kind"),
    [
        ("audio", "clips/7.wav", "audio"),
        ("audio", {"array": SAMPLES, "sampling_rate": 8000}, "audio"),
        ("audio", SAMPLES.tolist(), "audio"),
        ("Audios", ["a.flac", "b.flac"], "audio"),
        ("audio_url", "https://sounds.invalid/7", "audio"),
        ("context", {"bytes": sound(), "path": None}, "audio"),
        ("x", base64.b64encode(sound()).decode(), "audio"),
        ("x", "data:audio/wav;base64,AAAA", "audio"),
        ("file_name", "7.mp3", "audio"),
        ("video", "7.mp4", "video"),
        ("videos", '["7.webm"]', "video"),
        ("videos", [{"type": "video", "video": "file:///7.mp4"}], "video"),
        ("extra", {"video_path": "7.MOV"}, "video"),
        ("frames", np.zeros((2, 4, 4, 3), np.uint8), "video"),
        ("paper", b"%PDF-1.7", "files"),
        ("picture", noise(0), "images"),
        ("image_path", "data/pictures/0.png", "images"),
        ("x", "data/pictures/0.png", "images"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_column_of_media_is_refused_unless_it_is_kept_from_the_model(column, cell, kind, task_of):
    rows = [{"prompt": "?", column: None}] * 30 + [{"prompt": "?", column: cell}]
    with pytest.raises(UserError, match=f"row 31: the column '{column}' holds {kind}"):
        task_of(rows)
    assert task_of(rows, image_column="none").warnings() == []
    assert task_of([{"prompt": "?", f"reward_{column}": cell}]).warnings() == []


def test_a_data_set_s_audio_is_refused_from_every_source(task_of):
    cells = {"prompt": ["?"], "clip": [{"bytes": sound(), "path": "a"}]}
    features = datasets.Features(prompt=datasets.Value("string"), clip=datasets.Audio())
    table = datasets.Dataset(pyarrow.table(cells, schema=features.arrow_schema))
    assert isinstance(table.features["clip"], datasets.Audio)
    table.to_parquet("rows.parquet")
    for data in (table, "rows.parquet"):
        with pytest.raises(UserError, match="'clip' holds audio"):
            task_of(data)


def test_media_beside_the_images_that_are_shown_are_refused_and_their_copies_are_not(task_of):
    row = {"prompt": "?", "image": noise(0)}
    for column, cell in {"audio": "7.wav", "image_2": noise(1)}.items():
        with pytest.raises(UserError, match=f"the column '{column}' holds"):
            task_of([row | {column: cell}])
    copies = {"decoded_image": noise(0), "image_url": "https://pictures.invalid/0.png"}
    assert task_of([row | copies]).warnings() == []


def test_an_image_in_base64_or_in_verl_s_form_is_seen(task_of):
    text = base64.b64encode(Path("data/pictures/0.png").read_bytes()).decode()
    for cell in (text, [{"type": "image", "image": "data/pictures/0.png"}]):
        (row,) = task_of([{"prompt": "?", "image": cell}]).held_out
        assert row.images == task_of([{"prompt": "?", "image": noise(0)}]).held_out[0].images


@pytest.mark.parametrize(
    ("text", "mark"),
    [
        ("<audio>What is this?", "<audio>"),
        ("Transcribe <audio> please.", "<audio>"),
        ("What is in <audio>?", "<audio>"),
        ("<video>\nWho wins?", "<video>"),
        ("Is <image> a cat?", "<image>"),
        ("Find x in <image 1>.", "<image 1>"),
        ("Audio 1: <|audio_bos|><|AUDIO|><|audio_eos|>", "<|audio_bos|>"),
        ("<img>cats/7.jpg</img> How many?", "<img>cats/7.jpg</img>"),
    ],
)
def test_a_mark_of_something_that_is_not_shown_is_refused(text, mark, task_of):
    for prompt in (text, [{"role": "user", "content": text}]):
        with pytest.raises(UserError, match=r"row 1: .* in its prompt stands for") as refusal:
            task_of([{"prompt": prompt}])
        assert mark in str(refusal.value)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "How do I loop an <audio> element?"},
        {"prompt": "What does `<video>` do?"},
        {"prompt": "Mend this HTML: <video><source></video>"},
        {"prompt": "What does docker run <image> print?"},
        {"prompt": "Given a List<Video> of what a user has watched, find the longest."},
        {"prompt": "Usage: python diff.py <image1> <image2>"},
        {"figures": [1.5, 2.5, 3.5], "chart_data": [1.5, 2.0, 3.5], "frames": [[10, 0], [3, 7]]},
        {"prompt": "Rename a.mp3 to b.mp3", "file": "a.mp3"},
        {"answer": "song.mp3", "video_title": "Cats", "has_audio": True, "frame": [0, 0, 4, 4]},
        {"speech": "Four score and seven years ago", "embedding": SAMPLES, "audio": None},
    ],
)
def test_text_about_media_is_text(row, task_of):
    assert task_of([{"prompt": "?"} | row]).warnings() == []


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        (user({"type": "audio", "audio": sound()}), "part of the type 'audio'"),
        (user({"type": "input_audio", "input_audio": {"data": "AAAA"}}), "type 'input_audio'"),
        (user({"type": "video", "video": [noise(0)]}), "part of the type 'video'"),
        (user({"type": "text", "text": "", "audio": "7.wav"}), "audio in a message's key 'audio'"),
        (user(images=["data/pictures/0.png"]), "images in a message's key 'images'"),
        ("data/pictures/0.png", "images in its text"),
    ],
)
def test_media_inside_a_prompt_are_refused_before_the_model_loads(prompt, words, task_of):
    with pytest.raises(UserError, match=f"row 1.*{words}"):
        task_of([{"prompt": prompt}])


def test_an_image_in_a_demonstration_is_refused(task_of):
    shown = [*user({"type": "image", "image": noise(0)}), {"role": "assistant", "content": "7"}]
    rows = [{"prompt": f"{n}?", "reward_shown": shown} for n in range(3)]
    with pytest.raises(UserError, match="has an image part, and its row no image"):
        task_of(rows, whole=False, warm_start_column="reward_shown")


@pytest.mark.parametrize(
    ("column", "cell"),
    [("system", "Be brief"), ("choices", ["red", "blue"]), ("input", "a b"), ("video", "v_17")],
)
def test_a_part_of_the_task_in_a_column_of_its_own_is_a_warning(column, cell, task_of):
    (warning,) = task_of(
        [{"instruction": "?", column: cell}], prompt_column="instruction"
    ).warnings()
    assert f"never reads the column '{column}'" in warning
    row = {"instruction": f"{json.dumps(cell)}?", column: cell}
    assert task_of([row], prompt_column="instruction").warnings() == []


def test_a_run_that_began_without_seeing_its_audio_can_be_resumed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lay_out()
    write_jsonl(Path("rows.jsonl"), [{"prompt": f"{n}?", "audio": f"{n}.wav"} for n in range(9)])
    with monkeypatch.context() as earlier:
        earlier.setattr("grpo.run.images.media_columns", lambda *_: ())
        assert train(steps=1).exit_code == 0
    assert train(steps=2, resume=True).exit_code == 0
    assert "'audio' holds audio" in train(out="again").stderr
