"""What an episode brings beyond its row's own."""

from dataclasses import replace

from PIL import Image

from grpo.data.images import checked
from grpo.records import Conversation, Group, Row
from grpo.report.page import write_report
from grpo.storage.log import LogWriter
from grpo.storage.schema import Progress
from tiny import episode, read_jsonl


def test_its_images_and_named_rewards_reach_the_samples_and_the_report(tmp_path):
    (image,) = checked([(Image.linear_gradient("L"), "a tool")])
    played = replace(
        episode([0], [1], "x"),
        rewards={"agent": 3.0},
        parts={"speed": 1.0, "style": 2.0},
        conversation=Conversation([], "finished", 1, 0, 0),
        images=(image,),
    )
    (tmp_path / "run.json").write_text('{"format_version": 4}')
    log = LogWriter(tmp_path, Progress.model_construct(log_bytes={}))
    log.write_step({"step": 1}, [Group(Row("Look.", {}, "line 1"), [played])], [[0.0]])
    (sample,) = read_jsonl(tmp_path / "samples.jsonl")
    assert (sample["reward"], sample["reward/style"], "images" in sample) == (3, 2, False)
    assert sample["episode_images"] == [image.digest]
    write_report([tmp_path], tmp_path / "report.html")
    assert 'alt="Image 1 of the episode"' in (tmp_path / "report.html").read_text()
