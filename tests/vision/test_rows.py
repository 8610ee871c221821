"""Images as people have them, and what is refused."""

import base64
import io
import struct
import zlib
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers import AutoModelForSequenceClassification

from grpo.data import fingerprint
from grpo.data.images import checked, for_users, pixels, with_image_parts
from grpo.errors import UserError
from grpo.rollout.environments import _offered
from grpo.rollout.harness import call_with
from tiny import save_tiny, tiny_model, tiny_tokenizer, write_jsonl
from tiny_vision import noise

IMAGE, TEXT = {"type": "image"}, {"type": "text", "text": "?"}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def digests(*images):
    return [ref.digest for ref in checked([(each, "") for each in images])]


def saved(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def seen(task):
    return [[ref.digest for ref in row.images] for row in task.held_out]


def test_every_form_of_data_gives_the_same_images(task_of):
    a, b = digests(*(both := [noise(0), noise(1)]))
    names = [["pictures/0.png"], ["pictures\\1.png", " pictures/0.png"], []]
    objects, expected = [both[:1], both[::-1], []], [[a], [b, a], []]
    uri = "data:image/png;base64," + base64.b64encode(saved(both[1])).decode()
    inline = user({"type": "image_url", "image_url": {"url": uri}}, TEXT, IMAGE)
    table = datasets.Dataset.from_list([{"prompt": "?", "images": each} for each in objects])
    table.save_to_disk("saved")
    table.to_parquet("rows.parquet")
    Path("data/rows.csv").write_text(
        'prompt,Image\n?,pictures/0.png\n?,"[""pictures/1.png"", ""pictures/0.png""]"\n?,\n'
    )
    for data in (
        write_jsonl(Path("data/rows.jsonl"), [{"prompt": "?", "images": each} for each in names]),
        *(
            "data/rows.csv",
            "saved",
            "rows.parquet",
            table,
            table.select([2, 1, 0]).select([2, 1, 0]),
        ),
        [
            {"prompt": user(IMAGE | {"image": both[0]}, TEXT)},
            {"prompt": inline, "image": Path("data/pictures/0.png")},
            {"prompt": user(TEXT), "image": None},
        ],
    ):
        assert seen(task_of(data)) == expected
    named = [{"prompt": "?", "photo": both[1], "image": both[0]}]
    assert seen(task_of(named, image_column="photo")) == [[b]]
    assert seen(task_of(named, image_column="none")) == [[]]
    with pytest.raises(UserError, match="has an image part"):
        task_of([{"prompt": inline}], image_column="none")


def test_a_data_set_s_images_stay_in_its_file_and_rewards_get_them_opened(task_of):
    datasets.Dataset.from_list([{"prompt": "?", "image": noise(0)}]).save_to_disk("saved")
    (row,) = task_of("saved").held_out
    assert not isinstance(row.images[0].source, bytes)
    assert for_users(row.columns["image"]).tobytes() == noise(0).tobytes()
    (unseen,) = task_of("saved", image_column="none").held_out
    cell = datasets.load_from_disk("saved").to_list()[0]["image"]
    assert for_users(unseen.columns["image"]) == cell


@pytest.mark.parametrize(
    ("mode", "form"),
    [("L", "PNG"), ("1", "PNG"), ("P", "GIF"), ("LA", "PNG"), ("RGBA", "PNG"), ("CMYK", "TIFF")],
)
def test_a_file_gives_what_its_rgb_copy_gives(mode, form):
    image = noise(0).convert(mode)
    assert digests(saved(image, form)) == digests(image.convert("RGB"))


def test_transparency_is_white_and_16_bits_are_scaled():
    drawing, shown = Image.new("RGBA", (4, 4)), Image.new("RGB", (4, 4), "white")
    drawing.putpixel((1, 1), (0, 0, 0, 255))
    shown.putpixel((1, 1), (0, 0, 0))
    assert digests(saved(drawing), saved(drawing.quantize())) == digests(shown, shown)
    grey = noise(0).convert("L")
    assert digests(saved(Image.fromarray(np.asarray(grey) * np.uint16(257)))) == digests(grey)


def test_a_phone_s_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    lying = saved(noise(0).transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert digests(lying, Image.open(io.BytesIO(lying))) == digests(noise(0)) * 2
    (ref,) = checked([(lying, "")])
    assert for_users(ref).tobytes() == noise(0).tobytes()


def deep(levels, form="PNG", **options):
    return saved(Image.fromarray(np.asarray(levels, np.uint16)), form, **options)


def deep_colour(levels):
    """Pillow writes no PNG file with 16 bits for each colour."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    lines = b"".join(b"\0" + line.repeat(3).astype(">u2").tobytes() for line in levels)
    header = struct.pack(">IIBBBBB", *levels.shape[::-1], 16, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(lines), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


RAMP = np.arange(4096).reshape(64, 64)  # 12 bits
WHITE = Image.new("L", (64, 64), 255)
GREYS = Image.fromarray((RAMP >> 4).astype(np.uint8))


@pytest.mark.parametrize(
    ("image", "words"),
    [
        (deep(RAMP), "values from 0 to 4095"),
        (deep(RAMP, "TIFF"), "values from 0 to 4095"),
        (deep(RAMP >> 4), "values from 0 to 255"),
        (deep(RAMP * 4), "values from 0 to 16380"),
        (deep(np.where(RAMP == 7, 65535, RAMP)), "values from 0 to 4095"),
        (deep(RAMP + 31744), "values from 31744 to 35839"),
        (deep(RAMP * 16, "TIFF", tiffinfo={262: 0}), "its negative"),
        (deep_colour(RAMP), "at most 14 of its 16 bits"),
        (Image.fromarray(RAMP.astype(np.int32) - 1024), "values from -1024 to 3071"),
        (saved(Image.fromarray(RAMP.astype(np.float32) / 4096), "TIFF"), "no pixels of a known"),
        (saved(Image.fromarray((RAMP % 2).astype(np.uint8))), "only the values 0 and 1"),
        (saved(Image.merge("LA", (WHITE, GREYS))), "blank on white"),
        (saved(Image.merge("LA", (GREYS, Image.new("L", (64, 64), 0)))), "blank on white"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_that_would_arrive_black_blank_or_wrong_is_refused(image, words, task_of):
    with pytest.raises(UserError, match=f"row 1: its image .*{words}"):
        task_of([{"prompt": "?", "image": image}])


def test_an_image_that_uses_its_range_or_is_plain_on_purpose_is_seen():
    twelve_bits = b"P5 64 64 4095\n" + RAMP.astype(">u2").tobytes()  # which says its range
    for file in (deep(RAMP * 16), deep_colour(RAMP * 16), twelve_bits):
        shown = pixels(*checked([(file, "")]))
        assert np.abs(np.asarray(shown, int)[..., 0] - (RAMP >> 4)).max() <= 1
    plain = deep(RAMP * 0), deep(RAMP % 2 * 65535), saved(WHITE.convert("RGBA"))
    assert len(set(digests(*plain))) == 3


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"image": "pictures/7.png"}, "'pictures/7.png' does not exist"),
        ({"image": "pictures"}, "does not exist"),
        ({"image": "cut.jpg"}, "may be damaged"),
        ({"image": "text.png"}, "is damaged, or in none of the formats"),
        ({"image": "large.png"}, "million pixels"),
        ({"image": "moving.gif"}, "several frames"),
        ({"image": "https://pictures.invalid/0.png"}, "nothing is fetched"),
        ({"image": "pictures/0.png", "images": ["pictures/1.png"]}, "in both"),
        ({"image": 7}, "7 as an image"),
        ({"prompt": "<image><image>", "image": "pictures/0.png"}, "1 image, .* place for 2"),
        ({"prompt": "<image>"}, "0 images, .* place for 1"),
        ({"prompt": user(IMAGE, TEXT)}, "0 images, .* place for 1"),
        ({"prompt": user(IMAGE), "image": ["pictures/0.png"] * 2}, "2 images, .* place for 1"),
    ],
)
def test_a_bad_row_is_refused_by_its_line(row, words, task_of, monkeypatch):
    monkeypatch.setattr("grpo.data.images.MAX_PIXELS", 5000)
    Path("data/cut.jpg").write_bytes(saved(noise(0, (64, 64)), "JPEG")[:-900])
    Path("data/text.png").write_text("not found")
    noise(0, (100, 100)).save("data/large.png")
    noise(0).save("data/moving.gif", save_all=True, append_images=[noise(1)])
    rows = [{"prompt": "?", "image": "pictures/1.png"}, {"prompt": "?"} | row]
    with pytest.raises(UserError, match=f"rows.jsonl, line 2.*{words}"):
        task_of(write_jsonl(Path("data/rows.jsonl"), rows))


def test_a_file_that_changes_during_the_run_is_refused(task_of):
    (row,) = task_of([{"prompt": "?", "image": "data/pictures/0.png"}]).held_out
    noise(5).save("data/pictures/0.png")
    with pytest.raises(UserError, match="has changed"):
        pixels(row.images[0])


def test_the_split_and_the_fingerprint_tell_rows_apart_by_their_images(task_of):
    rows = [{"prompt": "?", "image": noise(seed % 20)} for seed in range(40)]
    task = task_of(rows, whole=False)
    assert len(task.held_out) == 4
    assert not {row.images for row in task.held_out} & {row.images for row in task.rows}
    named = [{"prompt": "?", "image": "data/pictures/0.png"}]
    before = fingerprint(task_of(named).held_out)
    noise(5).save("data/pictures/0.png")
    assert fingerprint(task_of(named).held_out) != before


@pytest.mark.parametrize("cell", ["python:3.11", {"name": "python", "tag": "3"}])
def test_a_column_image_that_holds_nothing_like_one_is_a_warning(cell, task_of):
    task = task_of(rows := [{"prompt": "?", "image": cell}])
    assert seen(task) == [[]]
    assert "is shown no image" in task.warnings()[0]
    assert task_of(rows, image_column="none").warnings() == []


@pytest.mark.parametrize(
    ("other", "words"), [({"image": noise(1)}, "'image' holds images"), ({}, "No row has an image")]
)
def test_held_out_rows_without_the_training_rows_images_are_refused(other, words, task_of):
    rows, held_out = [{"prompt": "?", "pic": noise(0)}], [{"prompt": "?"} | other]
    with pytest.raises(UserError, match=words):
        task_of(rows, whole=False, eval_data=held_out, image_column="pic")


def test_a_reward_model_that_cannot_see_is_refused(task_of):
    config = tiny_model().config
    config.num_labels = 1
    AutoModelForSequenceClassification.from_config(config).save_pretrained("judge")
    tiny_tokenizer().save_pretrained("judge")
    with pytest.raises(UserError, match=r"reward model .* cannot see"):
        task_of([{"prompt": "?", "image": noise(0)}], reward="model:judge")


def test_an_environment_gets_a_data_set_s_images_as_bytes(task_of):
    class Room:
        def reset(self, image): ...

    table = datasets.Dataset.from_list([{"prompt": "?", "image": noise(0)}])
    task = task_of(table, environment=Room, image_column="none")
    found = call_with(lambda image: image, _offered(task.held_out[0], None))
    assert found == table.to_list()[0]["image"]


def test_a_model_of_text_refuses_images(task_of):
    model, row = str(save_tiny("text")), {"prompt": "?", "image": "missing.png"}
    assert task_of([row], model=model, image_column="none").warnings() == []
    for rows, column in [([row], None), ([row], "image"), ([row | {"prompt": "<image>"}], None)]:
        with pytest.raises(UserError, match="reads only text"):
            task_of(rows, model=model, image_column=column)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"shard": True}, "combined with --shard"),
        ({"image_column": "photo"}, "only \\['image'\\]"),
        ({"image_column": "none", "processor_kwargs": {"size": 1}}, "is shown none"),
    ],
)
def test_a_combination_is_refused_by_name(settings, words, task_of):
    with pytest.raises(UserError, match=words):
        task_of([{"prompt": "?", "image": noise(0)}], **settings)


@given(st.lists(st.text("ab <>", max_size=4), min_size=2, max_size=5), st.booleans())
def test_parts_keep_the_text_and_give_each_image_its_place(pieces, marked):
    text, count = ("<image>" if marked else "").join(pieces), len(pieces) - 1
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": text}]
    parts = with_image_parts(chat, count)[1]["content"]
    written = "".join(part.get("text", "<image>") for part in parts)
    assert written == (text if marked else "<image>" * count + text)
