// The sample browser. It reads what archive.py packs. Text reaches the page only as text nodes.
"use strict";

const PAGE_SIZE = 10;
const PREVIEW = { prompt: 240, answer: 480, lines: 6 };
const MAX_CACHED = 64e6; // characters of opened chunks
const BARS = 40;
const BEFORE = -1; // in place of a step
const OWN_ROLES = ["", "assistant", "thought"];
const ENDINGS = {
  finished: "finished",
  length: "truncated",
  max_turns: "too many turns",
  context: "context full",
  failed: "failed",
};

const byId = (id) => document.getElementById(id);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const form = byId("filters");
let index; // by set, a column for each of its samples' numbers
let shown; // the latest search: { filters, rows, page }
let latest = 0; // a search or a page that is no longer the latest gives up

// ---- The archive

const cache = new Map();
let cached = 0;

async function unpack(id) {
  if (cache.has(id)) return cache.get(id);
  // The script starts while the browser still reads the file. An element is whole once one follows.
  while (document.readyState === "loading" && !byId(id)?.nextElementSibling) await pause(20);
  const base64 = byId(id).textContent;
  const bytes = Uint8Array.fromBase64?.(base64) ?? Uint8Array.from(atob(base64), (c) => c.charCodeAt(0));
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  const text = await new Response(stream).text();
  const value = JSON.parse(text);
  if (cached < MAX_CACHED && !cache.has(id)) {
    cache.set(id, value);
    cached += text.length;
  }
  return value;
}

async function take(set, shelf, position) {
  const ends = index[set].ends[shelf];
  const chunk = ends.findIndex((end) => position < end);
  return (await unpack(`${set}-${shelf}-${chunk}`))[position - (ends[chunk - 1] ?? 0)];
}

// Which values of a shelf pass the test. It stops early once `isWanted` is false.
async function scan(set, shelf, test, isWanted) {
  const ends = index[set].ends[shelf];
  const passed = new Uint8Array(ends.at(-1) ?? 0);
  let paused = performance.now();
  for (let chunk = 0; chunk < ends.length && isWanted(); chunk++) {
    const values = await unpack(`${set}-${shelf}-${chunk}`);
    values.forEach((value, i) => (passed[(ends[chunk - 1] ?? 0) + i] = test(value)));
    if (performance.now() - paused > 100 && isWanted()) {
      byId("status").textContent = `Searching: ${Math.floor((100 * chunk) / ends.length)}%`;
      await pause(0); // lets the page draw and take keys
      paused = performance.now();
    }
  }
  return passed;
}

// ---- Searching

// As in phrases.py: a number, a word or one other character.
const LETTER = "(?:(?![\\u3040-\\u30ff\\u4e00-\\u9fff])[\\p{L}\\p{Nl}\\p{No}])";
const WORD = new RegExp(`[0-9]+|${LETTER}+|\\S`, "gu");
const escaped = (text) => text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");

function wordPattern(word) {
  if (/^(N|[0-9]+)$/.test(word)) return `(?<![0-9])${word === "N" ? "[0-9]+" : word}(?![0-9])`;
  const isWord = new RegExp(`^${LETTER}`, "u").test(word);
  // The word comes before the look behind it, so that the search can skip ahead.
  return isWord ? `${word}(?<!${LETTER}${word})(?!${LETTER})` : escaped(word);
}

function readFilters() {
  const given = Object.fromEntries(new FormData(form));
  const words = () => (given.text.match(WORD) ?? []).map(wordPattern).join("\\s*");
  const source = given.match === "phrase" ? words() : escaped(given.text);
  const range = (name) => [given[`${name}From`], given[`${name}To`]].map((v) => (v === "" ? null : +v));
  const pattern = source ? new RegExp(source, "iu") : null;
  return { ...given, pattern, steps: range("step"), rewards: range("reward") };
}

const within = (value, [low, high]) =>
  (low === null && high === null) ||
  (value !== null && value >= (low ?? -Infinity) && value <= (high ?? Infinity));
const isSearched = (scope, role) => scope === "all" || (scope === "model" && OWN_ROLES.includes(role));
const rowsOf = (samples) => Array.from({ length: samples.count }, (_, row) => row);

async function matching(filters, isWanted) {
  const { set, pattern, scope, ending } = filters;
  const samples = index[set];
  const rows = rowsOf(samples).filter(
    (row) =>
      within(Math.max(samples.step[row], 0), filters.steps) &&
      within(samples.reward[row], filters.rewards) &&
      (!ending || samples.ending[row] === ending),
  );
  if (!pattern) return rows;
  const inPrompt = ({ text }) => pattern.test(text);
  const inAnswer = ({ lines }) => lines.some(([role, text]) => isSearched(scope, role) && pattern.test(text));
  const prompts = scope === "model" ? [] : await scan(set, "prompts", inPrompt, isWanted);
  const answers = scope === "prompt" ? [] : await scan(set, "answers", inAnswer, isWanted);
  return rows.filter((row) => answers[row] || prompts[samples.prompt[row]]);
}

function ordering({ step, group, reward }, order) {
  const sign = order === "earliest" || order === "lowest" ? 1 : -1;
  const byStep = (a, b) => (order === "earliest" ? 1 : -1) * (step[a] - step[b]) || group[a] - group[b] || a - b;
  const byReward = (a, b) => (reward[a] === null) - (reward[b] === null) || sign * (reward[a] - reward[b]);
  return order === "highest" || order === "lowest" ? (a, b) => byReward(a, b) || byStep(a, b) : byStep;
}

async function search() {
  const ticket = ++latest;
  byId("results").ariaBusy = "true";
  shown = null;
  const filters = readFilters();
  const rows = await matching(filters, () => ticket === latest);
  if (ticket !== latest) return;
  const samples = index[filters.set];
  shown = { filters, rows: rows.sort(ordering(samples, filters.order)) };
  const noun = filters.set === "training" ? "training samples" : "held-out answers";
  byId("status").textContent = `${whole(rows.length)} of the ${whole(samples.count)} ${noun} in this page match.`;
  byId("spread").replaceChildren(...spread(samples, rows, filters.steps));
  await showPage(0);
}

// ---- Drawing

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

// As `printable` in Python, so that no character can hide or reorder text.
const visible = (text) =>
  text.replace(/(?![ \n])[\p{C}\p{Z}]/gu, (c) => {
    const code = c.codePointAt(0);
    const [letter, digits] = code < 0x100 ? ["x", 2] : code < 0x10000 ? ["u", 4] : ["U", 8];
    return { "\t": "\\t", "\r": "\\r" }[c] ?? `\\${letter}${code.toString(16).padStart(digits, "0")}`;
  });

const whole = (count) => count.toLocaleString("en-US");
const aside = (words) => element("i", "aside", `[${words}]`);
const stepName = (step) => (step === BEFORE ? "Before training" : `Step ${whole(step)}`);

function number(value, signed = false) {
  if (value === null) return "none";
  const size = Math.abs(value);
  const digits = !size || (size >= 0.001 && size < 1e6) ? size.toFixed(3) : size.toExponential(2);
  return (value < 0 ? "\u2212" : value > 0 && signed ? "+" : "") + digits;
}

// With its matches marked. Past `limit`: the part around the first match, or else both ends.
function textNode(text, pattern, limit = Infinity) {
  const node = element("bdi", "text");
  const marks = pattern ? [...text.matchAll(new RegExp(pattern, "giu"))].slice(0, 1000) : [];
  const start = Math.max(0, Math.min((marks[0]?.index ?? 0) - limit / 3, text.length - limit));
  const ends = [[0, limit / 2], [text.length - limit / 2, text.length]];
  const parts = text.length <= limit ? [[0, text.length]] : marks.length ? [[start, start + limit]] : ends;
  const unsplit = (at) => at + (text.codePointAt(at - 1) > 0xffff); // keeps a surrogate pair whole
  let at = 0;
  const put = (to, parent) => parent.append(visible(text.slice(at, (at = Math.max(at, to)))));
  for (const [from, to] of parts.map((part) => part.map(unsplit))) {
    if (from > at) node.append(element("i", "aside", " \u2026 "));
    at = from;
    for (const mark of marks.filter((each) => each.index < to)) {
      put(mark.index, node);
      put(Math.min(mark.index + mark[0].length, to), node.appendChild(element("mark")));
    }
    put(to, node);
  }
  if (at < text.length) node.append(element("i", "aside", " \u2026"));
  if (!text.trim()) node.append(aside(text ? "only white space" : "empty"));
  return node;
}

async function imagesNode(set, positions = [], owner) {
  const image = async (position, i) => {
    if (position === null) return aside("no thumbnail in this page");
    const src = await take(set, "images", position);
    return Object.assign(element("img"), { src, alt: `Image ${i + 1} of the ${owner}` });
  };
  return positions.length && element("div", "images", await Promise.all(positions.map(image)));
}

async function promptNode({ set, pattern, scope }, row, limit) {
  const { text, images } = await take(set, "prompts", index[set].prompt[row]);
  const words = textNode(text, scope !== "model" && pattern, limit);
  return element("div", "prompt", words, await imagesNode(set, images, "prompt"));
}

async function answerNodes({ set, pattern, scope }, answer, isPreview) {
  let lines = answer.lines.map(([role, text]) => [role, text, isSearched(scope, role) && pattern]);
  const count = lines.length;
  if (isPreview && count > PREVIEW.lines) {
    const found = lines.findIndex(([, text, own]) => own && own.test(text));
    lines = lines.slice(Math.min(found < 0 ? count : found, count - PREVIEW.lines)).slice(0, PREVIEW.lines);
  }
  const nodes = lines.map(([role, text, own]) => {
    const words = textNode(text, own, isPreview ? PREVIEW.answer : Infinity);
    return role ? element("div", "message", element("span", "role", visible(role.slice(0, 20))), words) : words;
  });
  const functions = answer.rewards?.flatMap(([name, value], i) => [
    i && " \u00b7 ",
    element("bdi", "", visible(name.slice(0, 80))),
    ` ${number(value)}`,
  ]);
  return [
    lines.length < count && aside(`${lines.length} of ${count} messages`),
    ...nodes,
    await imagesNode(set, answer.images, "episode"),
    functions && element("span", "functions", functions),
  ];
}

function factsNode(samples, row, answer, place, button) {
  const { advantage } = answer;
  const ending = samples.ending[row];
  const facts = element(
    "p", "note",
    place && `${place} \u00b7 `, "reward ", element("b", "", number(samples.reward[row])),
    advantage !== undefined && ` \u00b7 ${advantage === null ? "dropped" : `advantage ${number(advantage, true)}`}`,
    " ", ending !== "finished" && element("span", "tag warn", ENDINGS[ending]),
  );
  return element("div", "facts", facts, button);
}

async function resultNode(filters, row) {
  const samples = index[filters.set];
  const answer = await take(filters.set, "answers", row);
  const isTraining = filters.set === "training";
  const button = element("button", "", isTraining ? "Open group" : "Follow this prompt");
  button.onclick = guarded(() => openUnit(filters, samples.unit[row], row));
  const place = `${stepName(samples.step[row])} \u00b7 ${isTraining ? "group" : "row"} ${samples.group[row]}`;
  return element(
    "article", "card sample",
    factsNode(samples, row, answer, place, button),
    await promptNode(filters, row, PREVIEW.prompt),
    await answerNodes(filters, answer, true),
  );
}

async function showPage(page) {
  const ticket = ++latest;
  const { filters, rows } = Object.assign(shown, { page });
  const [first, end] = [page * PAGE_SIZE, Math.min((page + 1) * PAGE_SIZE, rows.length)];
  byId("results").ariaBusy = "true";
  const nodes = [];
  for (const row of rows.slice(first, end)) nodes.push(await resultNode(filters, row));
  if (ticket !== latest) return;
  byId("results").replaceChildren(...nodes);
  byId("position").textContent = `${whole(first + 1)} to ${whole(end)} of ${whole(rows.length)}`;
  byId("pages").hidden = rows.length <= PAGE_SIZE;
  byId("previous").disabled = !page;
  byId("next").disabled = end === rows.length;
  byId("results").ariaBusy = "false";
}

// The share of the samples that match, over the steps.
function spread({ step = [] }, rows, range) {
  const all = step.filter((each) => within(Math.max(each, 0), range));
  const steps = [...new Set(all)].sort((a, b) => a - b);
  if (steps.length < 2 || !rows.length || rows.length === all.length) return [];
  const count = Math.min(BARS, steps.length);
  const barOf = new Map(steps.map((each, i) => [each, Math.floor((i * count) / steps.length)]));
  const [totals, matches] = [Array(count).fill(0), Array(count).fill(0)];
  for (const each of all) totals[barOf.get(each)]++;
  for (const row of rows) matches[barOf.get(step[row])]++;
  const shares = matches.map((each, bar) => each / totals[bar]);
  const top = Math.max(...shares);
  const bars = shares.map((share) => Object.assign(element("i"), { style: `height: ${(100 * share) / top}%` }));
  const labels = [stepName(steps[0]), `Share that match, up to ${+(100 * top).toPrecision(3)}%`, whole(steps.at(-1))];
  return [element("div", "bars", bars), element("div", "", labels.map((label) => element("span", "", label)))];
}

// What lies between two answers of a trail.
function dividers({ step, curve }, earlier, row) {
  const notes = [];
  if (curve[earlier] !== curve[row]) {
    notes.push("The reward or the held-out rows changed, and the start was scored again. Rewards above and below this line may not be comparable.");
  }
  for (const fork of index.forks) {
    if (step[earlier] <= fork && fork < step[row]) notes.push(`The run forked at step ${whole(fork)}.`);
  }
  return notes.map((note) => element("p", "note divider", note));
}

// A group of training with the best answer first, or one held-out row at each evaluation.
async function openUnit(filters, unit, chosen) {
  const samples = index[filters.set];
  const { step, curve } = samples;
  const isGroup = filters.set === "training";
  const rows = rowsOf(samples).filter((row) => samples.unit[row] === unit);
  rows.sort(isGroup ? ordering(samples, "highest") : (a, b) => curve[a] - curve[b] || step[a] - step[b]);
  const nodes = [element("article", "card sample", await promptNode(filters, rows[0]))];
  let previous;
  for (const [i, row] of rows.entries()) {
    const answer = await take(filters.set, "answers", row);
    const content = JSON.stringify([answer.lines, answer.images]);
    const isRepeat = !isGroup && content === previous;
    previous = content;
    const body = await answerNodes(filters, isRepeat ? { lines: [], rewards: answer.rewards } : answer);
    const facts = factsNode(samples, row, answer, !isGroup && stepName(step[row]));
    if (i && !isGroup) nodes.push(...dividers(samples, rows[i - 1], row));
    const kind = `card sample${row === chosen ? " chosen" : ""}`;
    nodes.push(element("article", kind, facts, isRepeat && aside("the same answer"), body));
  }
  const group = samples.group[chosen ?? rows.at(-1)];
  byId("unit-title").textContent = isGroup ? `${stepName(step[rows[0]])}, group ${group}` : `Held-out row ${group}`;
  byId("unit-body").replaceChildren(...nodes);
  byId("unit").showModal();
  byId("unit").scrollTop = 0;
}

// ---- Starting

// A failure must not look like a search that found nothing.
const guarded = (work) => async () => {
  try {
    await work();
  } catch (error) {
    byId("results").replaceChildren();
    byId("status").textContent =
      `The samples cannot be read (${error.message}). Use a browser from 2023 or later, ` +
      "or write the page again with grpo report.";
    byId("results").ariaBusy = "false";
  }
};

async function start() {
  document.body.classList.add("has-script");
  index = await unpack("index");
  const fields = form.elements;
  const endings = new Set([index.training, index.heldOut].flatMap((samples) => samples.ending ?? []));
  for (const [value, name] of Object.entries(ENDINGS)) {
    if (endings.has(value)) fields.ending.add(new Option(name, value));
  }
  fields.set.options[1].defaultSelected = !index.training.count;

  let timer;
  form.onsubmit = (event) => event.preventDefault();
  form.oninput = form.onreset = () => {
    latest++;
    shown = null;
    byId("results").ariaBusy = "true";
    clearTimeout(timer);
    timer = setTimeout(guarded(search), 150);
  };
  for (const [id, move] of [["previous", -1], ["next", 1]]) {
    byId(id).onclick = guarded(async () => {
      const page = shown ? shown.page + move : -1;
      if (page < 0 || page * PAGE_SIZE >= shown.rows.length) return;
      await showPage(page);
      byId("status").scrollIntoView();
    });
  }
  for (const button of document.querySelectorAll(".phrase")) {
    button.disabled = false;
    button.onclick = () => {
      form.reset();
      const { from, to, phrase } = button.dataset;
      const given = { text: JSON.parse(phrase), match: "phrase", scope: "model", stepFrom: from, stepTo: to };
      for (const [name, value] of Object.entries(given)) fields[name].value = value;
      byId("samples").scrollIntoView();
    };
  }
  for (const button of document.querySelectorAll("[data-trail]")) {
    button.onclick = guarded(() => openUnit({ set: "heldOut" }, +button.dataset.trail));
  }
  byId("unit").onclick = ({ target, clientX }) => {
    const { left, right } = byId("unit").getBoundingClientRect();
    if (target === byId("unit") && (clientX < left || clientX > right)) target.close(); // beside it
  };
  await search();
}

if (form) guarded(start)();
