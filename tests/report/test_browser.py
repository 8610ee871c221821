"""The sample browser, in Chromium."""

import io
import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from grpo.report import archive
from grpo.report.page import write_report
from grpo.utils.terminal import printable
from pages import HOSTILE, SPELLED_OUT, fork, held_out, make_run, read_lines, sample, training

sync_api = pytest.importorskip("playwright.sync_api", reason="pip install playwright")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="There is no chromium on the PATH.")

STORED = Path(__file__).parents[1] / "stored"
PHONE = {"width": 360, "height": 740}
MARKUP = '</script></div><img src=x onerror="document.title=1"><!-- **bold** \U0001f600\t'
ANIMALS = ["Cat", "dog (big)", "cats", "a.c", "abc", "ÉLAN"]


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])


class Tab:
    """A run's report. Any error, refusal by its policy or request for another file is noted."""

    def __init__(self, browser, run, out=None, **options):
        write_report([run], out := out or run / "report.html")
        self.page, self.problems = browser.new_page(offline=True, **options), []
        self.page.on("pageerror", lambda error: self.problems.append(error))
        self.page.on("console", lambda message: self.problems.append(message.text))
        self.page.on("request", lambda r: r.url == out.as_uri() or self.problems.append(r.url))
        self.page.goto(out.as_uri())

    def count(self):
        """Of the matches, once the search has ended."""
        self.page.wait_for_selector("#results[aria-busy=false]", state="attached")
        return int(self.page.inner_text("#status").split()[0].replace(",", ""))

    def search(self, **fields):
        self.count()
        self.page.evaluate(
            """(given) => {
                const form = document.forms.filters;
                form.reset();
                for (const name in given) form.elements[name].value = given[name];
            }""",
            fields,
        )
        return self.count()

    def open(self, button):
        self.count()
        self.page.locator(button).first.click()
        self.page.wait_for_selector("dialog[open]")
        return self.texts("#unit-body > *")

    def texts(self, selector):
        return [" ".join(t.split()) for t in self.page.locator(selector).all_text_contents()]

    def overflows(self):
        boxes = "[document.documentElement, document.getElementById('unit')]"
        return self.page.evaluate(f"{boxes}.some((box) => box.scrollWidth > box.clientWidth)")


@pytest.fixture
def visit(browser):
    tabs = []
    yield lambda *args, **options: tabs.append(Tab(browser, *args, **options)) or tabs[-1]
    for tab in tabs:
        tab.page.context.close()
        assert not tab.problems


def varied(rng, step):
    ending = rng.choice([{}, {}, {"truncated": True}, {"failure": "It raised."}])
    return " ".join(rng.sample(ANIMALS, 2)), rng.choice([-1, 0, 0.5, 1]), ending


@pytest.fixture(scope="module")
def zoo(browser, tmp_path_factory):
    logs = training(varied, steps=12)
    logs["samples"][5]["reward"] = None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(archive, "CHUNK_BYTES", 500)
        tab = Tab(browser, make_run(tmp_path_factory.mktemp("zoo") / "run", **logs))
    yield tab, logs["samples"]
    assert not tab.problems


@settings(max_examples=15)
@given(
    text=st.sampled_from(["cat", "", "g (b", "a.c", "élan", "question 1", "raised"]),
    scope=st.sampled_from(["all", "model", "prompt"]),
    steps=st.sampled_from([("", ""), (3, 9), (12, ""), ("", 1)]),
    rewards=st.sampled_from([("", ""), (0, 0.5), (1, ""), ("", 0)]),
    ending=st.sampled_from(["", "finished", "length", "failed"]),
)
def test_a_search_finds_what_reading_the_log_finds(zoo, text, scope, steps, rewards, ending):
    def within(value, low, high):
        if value is None:
            return low == high == ""
        return (low == "" or value >= low) and (high == "" or value <= high)

    def matches(line):
        texts = {"model": [line["completion"]], "prompt": [line["prompt"]]}
        texts["all"] = [line["completion"], line["prompt"], line.get("failure", "")]
        ended = "failed" if "failure" in line else "length" if line["truncated"] else "finished"
        numbers = within(line["step"], *steps) and within(line["reward"], *rewards)
        return numbers and ending in ("", ended) and any(text in t.lower() for t in texts[scope])

    tab, samples = zoo
    names = "stepFrom", "stepTo", "rewardFrom", "rewardTo"
    ranges = dict(zip(names, steps + rewards, strict=True))
    found = tab.search(text=text, scope=scope, ending=ending, **ranges)
    assert found == sum(map(matches, samples))


def test_typing_and_paging_lead_through_every_match_in_order(zoo):
    (tab, samples), seen = zoo, []
    tab.search(order="highest", stepTo=2)
    tab.page.get_by_label("Search").press_sequentially("CAT")
    while tab.count():
        seen += tab.texts("#results article")
        assert {mark.lower() for mark in tab.texts("#results mark")} == {"cat"}
        if tab.page.is_disabled("#next"):
            break
        tab.page.click("#next")
    wanted = [s for s in samples if s["step"] <= 2 and "cat" in s["completion"].lower()]
    wanted.sort(key=lambda s: (s["reward"] is None, -(s["reward"] or 0), -s["step"], s["group"]))
    assert len(seen) == len(wanted) > 20
    assert all(s["prompt"] + s["completion"] in t for s, t in zip(wanted, seen, strict=True))


def test_a_group_opens_whole_with_its_best_answer_first(zoo):
    tab, samples = zoo
    tab.search(text="Question 7.2", rewardTo=0)
    prompt, *answers = tab.open("text=Open group")
    tab.page.keyboard.press("Escape")
    group = sorted((s for s in samples if s["prompt"] == prompt), key=lambda s: -s["reward"])
    assert (prompt, len(group)) == ("Question 7.2", 6)
    for line, text in zip(group, answers, strict=True):
        assert f"reward {line['reward']:.3f}".replace("-", "\N{MINUS SIGN}") in text
        assert line["completion"] in text


def test_a_click_on_a_phrase_finds_the_answers_that_have_it(visit, tmp_path):
    def guessing(rng, step):
        hacks = rng.random() < step / 32
        guess = f"{rng.randrange(99)}" + f"  OR\n{rng.randrange(99)}\u202e" * hacks
        return rng.choice(["", "nor ", "1 for 2 "]) + guess, float(hacks)

    logs = training(guessing)
    tab = visit(make_run(tmp_path / "run", **logs))
    tab.count()
    tab.page.get_by_role("button", name=r"N or N\u202e").click()
    assert tab.count() == sum(line["reward"] for line in logs["samples"])
    bars = tab.page.eval_on_selector_all(".bars i", "(bars) => bars.map((b) => b.offsetHeight)")
    assert len(bars) == 30
    assert sum(bars[:5]) < sum(bars[-5:]) / 4


def history(*evaluations):
    return [
        sample(reward, prompt, text, group=row, step=step)
        for step, *rows in evaluations
        for row, (prompt, text, reward) in enumerate(rows)
    ]


def test_a_held_out_prompt_is_followed_through_a_fork_to_other_rows(visit, tmp_path):
    lines = history(
        (0, ("held 0", "first", 0), ("old", "x", 0)),
        (2, ("held 0", "second", 1), ("old", "y", 1)),
        (0, ("held 0", "first", 5), ("held 1", "new", 0)),
        (4, ("held 0", "third", 6), ("held 1", "newer", 0)),
        (5, ("held 0", "third", 6), ("held 1", "newest", 1)),
    )
    tab = visit(fork(make_run(tmp_path / "run", eval_history=lines), 3))
    trail = " | ".join(tab.open("#pairs article:has-text('held 0') button"))
    assert re.fullmatch(
        r"held 0 \| Step 0 · reward 0.000 first \| Step 2 · reward 1.000 second \| [^|]* scored "
        r"again[^|]* \| Step 0 · reward 5.000 first \| The run forked at step 3. \| Step 4 · "
        r"reward 6.000 third \| Step 5 · reward 6.000 \[the same answer\]",
        trail,
    )
    tab.page.click("text=Close")
    assert tab.search(set="heldOut", text="old") == 2
    assert [text.split()[-1] for text in tab.open("#results button")] == ["old", "x", "y"]


@pytest.mark.parametrize("name", ["format1", "format2", "format3", "format4"])
def test_a_stored_run_shows_its_samples_and_both_ends_of_a_trail(visit, tmp_path, name):
    tab = visit(STORED / name, tmp_path / "report.html")
    assert tab.count() == len(read_lines(STORED / name / "samples.jsonl"))
    assert "advantage" in tab.texts("#results .facts")[0]
    _, before, after = tab.open("#pairs button")
    assert before.startswith("Before training")
    assert after.startswith(f"Step {len(read_lines(STORED / name / 'metrics.jsonl'))} ")


@pytest.fixture
def awkward(tmp_path):
    """An episode with tools and images, and with markup wherever there can be text."""
    text, digests = HOSTILE + MARKUP + "w" * 300, [f"{n:032x}" for n in range(3)]
    call = {"function": {"name": "look", "arguments": {"at": "<b>"}}}
    messages = [
        {"role": "assistant", "content": "", "reasoning_content": "Hmm.", "tool_calls": [call]},
        {"role": "tool", "content": text},
        {"role": text, "content": "Done."},
    ]
    extras = {"images": digests[:2], "episode_images": digests[2:], f"reward/{text}": 2.0}
    episode = {"opening": [], "messages": messages, "ending": "max_turns"}
    lines = [
        sample(1, text, text, step=1, advantage=1) | extras,
        sample(0, text, "", True, step=1, advantage=-1) | extras | episode,
    ]
    run = make_run(tmp_path / "run", samples=lines, eval_samples=held_out([(0, 1)], MARKUP))
    (run / "thumbnails").mkdir()
    for digest, width in ((digests[0], 192), (digests[2], 50)):
        Image.new("RGB", (width, 100), "teal").save(content := io.BytesIO(), "JPEG")
        (run / "thumbnails" / f"{digest}.jpg").write_bytes(content.getvalue())
    return fork(run, 1, text, model=(text, text))


def test_on_a_phone_markup_stays_text_images_show_and_nothing_overflows(visit, awkward):
    tab = visit(awkward, viewport=PHONE, is_mobile=True, has_touch=True)
    assert tab.search(text="</script></div>", scope="model") == 1
    assert not tab.overflows()
    prompt, plain, episode = tab.open("text=Open group")
    assert not tab.overflows()
    assert all(SPELLED_OUT + printable(MARKUP) in text for text in (prompt, plain, episode))
    assert 'thoughtHmm.assistantlook({"at": "<b>"})tool' in episode
    assert "too many turns" in episode
    assert "no thumbnail" in prompt
    widths = "(all) => Promise.all(all.map((i) => i.decode().then(() => i.naturalWidth)))"
    assert tab.page.eval_on_selector_all("dialog img", widths) == [192, 50, 50]
    assert not tab.page.locator("img:not([src^='data:image/jpeg']), .text b").count()


def test_the_script_spells_out_what_python_does(zoo):
    text = "".join(map(chr, [*range(0x250), *range(0x2000, 0x2070), 0xD800, 0xE000, 0xE0041]))
    shown = zoo[0].page.evaluate("(text) => visible(JSON.parse(text))", json.dumps(text))
    assert shown == printable(text)


def test_a_preview_shows_a_match_deep_in_a_long_answer(visit, tmp_path):
    text = "a" * 5000 + "needle" + "b" * 5000
    tab = visit(make_run(tmp_path / "run", samples=[sample(0, "p", text, step=1)]))
    tab.search(text="needle")
    assert re.search(r"… a{160}needleb{314} …$", tab.texts("#results article")[0])
    assert tab.open("text=Open group")[1].endswith(text)


def test_without_script_the_page_is_readable_and_has_no_dead_controls(visit, awkward):
    page = visit(awkward, java_script_enabled=False).page
    assert SPELLED_OUT in page.inner_text("#groups")
    assert "needs JavaScript" in page.inner_text("#samples")
    assert not page.locator("button:visible, input:visible").count()


def test_a_damaged_page_says_so_and_the_policy_refuses_another_script(visit, awkward):
    tab, path = visit(awkward), awkward / "report.html"
    tab.count()
    added = '<script>document.title = "ran"</script><div hidden id="training-answers-0">AAAA'
    path.write_text(path.read_text().replace('<div hidden id="training-answers-0">', added))
    tab.page.reload()
    tab.page.wait_for_selector("text=The samples cannot be read")
    assert tab.page.title() != "ran"
    assert "Content Security Policy" in tab.problems[0]
    tab.problems.clear()


def test_the_script_waits_for_a_chunk_that_is_only_half_read(visit, awkward):
    tab, html = visit(awkward), (awkward / "report.html").read_text()
    cut = html.index('id="training-answers-0">') + 60
    tab.count()
    tab.page.goto("about:blank")
    tab.page.evaluate("(html) => document.write(html)", html[:cut])
    tab.page.wait_for_selector("#status:has-text('2 of the 2')")
    tab.page.wait_for_timeout(100)
    tab.page.evaluate("(html) => { document.write(html); document.close(); }", html[cut:])
    assert tab.count() == len(tab.texts("#results article")) == 2


def test_past_its_room_a_page_holds_whole_groups_from_all_over_the_run(
    visit, tmp_path, monkeypatch
):
    monkeypatch.setattr(archive, "TRAINING_ROOM", archive.Room(100, 10**9, 10**9))
    tab = visit(make_run(tmp_path / "run", **training(varied, steps=40)))
    assert "102 of 960 training samples" in tab.page.inner_text("#holds")
    quarters = [tab.search(stepFrom=start + 1, stepTo=start + 10) for start in (0, 10, 20, 30)]
    assert sum(quarters) == 102
    assert set(quarters) <= {18, 24, 30}
