// Users' text only ever reaches the page as text nodes and attribute values.

const $ = (id) => document.getElementById(id);
const percent = (share) =>
  share > 0.995 && share < 1 ? ">99%" : share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`;
const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const SHOWN_NEXT = 5, POLL_MS = 3000, TIMEOUT_MS = 60_000, TYPING_MS = 250;
const NOTICE_MS = 500; // a press that comes sooner was meant for what was on show before
const KINDS = { ask: "Question", "spot check": "Spot check", act: "Action" };

let question = null; // the decision on show, with the version of its answer that was seen
let waiting = []; // the next open questions
let recentPage = 0;
let isBusy = false; // with a change
let isSeen = false; // the question and its pictures have been on show for long enough
let nReads = 0;
const skipped = new Set();
const history = []; // what Undo takes back, the latest last
const mediaUrls = new Map();

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function withBar(node, share) {
  node.style.setProperty("--share", `${100 * share}%`);
  return node;
}

function say(text, hasFailed = false) {
  $("status").textContent = sentence(text);
  $("status").classList.toggle("failed", hasFailed);
}

// An error's `isFinal` says that trying again will not help.
async function request(path, method = "GET", body = undefined) {
  const headers = { "Content-Type": "application/json" };
  if (localStorage.secret) headers.Authorization = `Bearer ${localStorage.secret}`;
  const options = { method, headers, body: JSON.stringify(body), signal: AbortSignal.timeout(TIMEOUT_MS) };
  const response = await fetch(`api/${path}`, options)
    .catch(() => Promise.reject(new Error("cannot reach edgefuse review.")));
  $("login").hidden = response.status !== 401;
  if (response.ok) return response;
  const found = await response.json().catch(() => ({}));
  const error = new Error(found.error ?? `the server answered ${response.status}.`);
  throw Object.assign(error, { isFinal: [400, 404].includes(response.status) });
}

// One change at a time, and the controls are off until its result has been seen.
async function alone(change, ifFailed = "") {
  if (isBusy) return;
  isBusy = true;
  showControls();
  await change().catch((error) => say(ifFailed + error.message, true));
  await sleep(NOTICE_MS);
  isBusy = false;
  showControls();
}

// Reading

// Returns the decision on show as it now is, unless the log cannot be read.
async function refresh() {
  const read = ++nReads, query = new URLSearchParams(new FormData($("filter")));
  query.set("page", recentPage);
  query.set("shown", question?.id ?? 0);
  for (const id of skipped) query.append("skipped", id);
  try {
    const found = await (await request(`questions?${query}`)).json();
    if (read === nReads) showLists(found); // or a later read has overtaken it
    return found.shown[0];
  } catch (error) {
    showProblem(error);
  }
}

function mediaUrl(id, { reading }) {
  const path = `media/${id}${reading === undefined ? "" : `?reading=${encodeURIComponent(reading)}`}`;
  if (!mediaUrls.has(path)) {
    mediaUrls.set(path, request(path).then(async (found) => URL.createObjectURL(await found.blob())));
    mediaUrls.get(path).catch(() => mediaUrls.delete(path));
    if (mediaUrls.size > 50) {
      const [oldest, url] = mediaUrls.entries().next().value;
      url.then(URL.revokeObjectURL, () => {});
      mediaUrls.delete(oldest);
    }
  }
  return mediaUrls.get(path);
}

// Showing

function when(decision) {
  const time = new Date(1000 * decision.time), isToday = time.toDateString() === new Date().toDateString();
  return time.toLocaleString([], isToday ? { timeStyle: "medium" } : { dateStyle: "short", timeStyle: "short" });
}

function partName([name, ...times]) {
  const clock = (s) => `${Math.floor(s / 60)}:${`${Math.floor(s % 60)}`.padStart(2, "0")}`;
  return `${name}, ${times.map(clock).join(" to ")}`;
}

// Redrawing what has not changed would take the focus, or a click that has begun.
function hasChanged(node, value) {
  const before = node.drawnFrom;
  node.drawnFrom = JSON.stringify(value);
  return before !== node.drawnFrom;
}

function showProblem({ message }) {
  if ($("login").hidden) $("problem").textContent = `${sentence(message)} Trying again…`;
  else if (localStorage.secret) $("problem").textContent = message;
}

function showControls() {
  $("answer").disabled = isBusy || !isSeen;
  $("question").dataset.id = $("answer").disabled ? "" : question?.id; // the one that can be answered
  $("skip").disabled = isBusy || !question;
  $("undo").disabled = isBusy || !history.length;
  $("queue").inert = $("recent").inert = isBusy;
}

function showLists(found) {
  waiting = found.questions;
  $("problem").textContent = "";
  $("log").textContent = found.log;
  $("n-open").textContent = found.n_open.toLocaleString();
  $("n-labels").textContent = found.n_labels.toLocaleString();
  document.title = `${found.n_open} open · edgefuse review`;
  for (const id of ["counts", "side", "bar"]) $(id).hidden = false;
  showList($("queue"), waiting.filter((one) => one.id !== question?.id).slice(0, SHOWN_NEXT));
  showList($("recent"), found.recent);
  $("next").hidden = !$("queue").children.length;
  $("older").hidden = !found.has_older;
  $("newer").hidden = !recentPage;
  $("done").hidden = Boolean(question || waiting.length);
  $("show-skipped").hidden = !skipped.size;
  if (question && found.shown[0]?.id === question.id) showChanges(found.shown[0]);
}

function showList(list, decisions) {
  if (!hasChanged(list, decisions)) return;
  list.replaceChildren(...decisions.map((decision) => {
    const { id, ref, said, answer, action, media } = decision;
    const guess = action === "act" ? `Acted on ${said}` : said ? `${said}?` : "No guess";
    const text = answer ? `${answer}${said && said !== answer ? ` (it said ${said})` : ""}` : guess;
    const about = [ref, media.find((one) => one.part)?.part[0], when(decision)].filter(Boolean).join(" · ");
    const onclick = () => alone(() => open(id));
    const button = element("button", { ariaLabel: `Go to ${id}`, onclick }, element("span", {}, text, element("small", {}, about)));
    const picture = media.find((one) => !one.is_sound);
    if (picture) mediaUrl(id, picture).then((src) => button.prepend(element("img", { src, alt: "" })), () => {});
    return element("li", {}, button);
  }));
}

function showQuestion() {
  const { id, action, multi_label, classes } = question;
  $("kind").textContent = `${KINDS[action] ?? "Decision"} ${id}`;
  $("ref").textContent = question.ref;
  $("when").textContent = when(question);
  $("scope").textContent = question.scope;
  const subject = question.media.some((one) => one.box?.length) ? "is in the box" : "was it";
  $("prompt").textContent = multi_label ? "Which are true? Mark them all." : `${question.offers_nobody ? "Who" : "What"} ${subject}?`;
  const reasons = { act: `It acted on ${question.said}.`, "spot check": "It was sure. This one was picked at random." };
  $("why").textContent = reasons[action] ?? (question.calibrated ? `${sentence(question.reason ?? "it asked")}.` : "It asks until it is fitted.");
  $("choices").replaceChildren(...question.choices.map(choiceButton));
  $("save").hidden = !multi_label;
  $("nobody").hidden = !question.offers_nobody;
  $("signals").replaceChildren(...question.signals.flatMap(signalRow));
  $("enrol").checked = false;
  $("names").replaceChildren(...classes.map((value) => element("option", { value })));
  $("name").value = "";
  $("media").drawnFrom = null;
  showChanges(question);
}

// What may change under a question: another device answers it, or its picture is stored late.
function showChanges({ id, answer, media }) {
  $("answered").textContent = answer ? `Answered: ${answer}` : "";
  if (!hasChanged($("media"), media)) return;
  const canEnrol = !question.multi_label && media.some(({ reading, box }) => question.enrols.includes(reading) && box?.length !== 0);
  $("enrolling").hidden = !canEnrol;
  $("other").hidden = !canEnrol && question.classes.length === question.choices.length;
  $("name").placeholder = $("name").ariaLabel = canEnrol ? "Someone new" : "Another class";
  $("use-name").textContent = canEnrol || question.multi_label ? "Add" : "Answer";
  showMedia(id, media);
}

async function showMedia(id, media) {
  isSeen &&= document.activeElement === $("name"); // a late picture moves the buttons
  showControls();
  const figures = media.map(({ reading = "Recording", is_sound }) => {
    const figure = $("figure").content.firstElementChild.cloneNode(true);
    figure.prepend(is_sound ? element("audio", { controls: true, ariaLabel: reading }) : element("img", { alt: reading }));
    return figure;
  });
  const notKept = "No picture or sound was kept with this one, or it has expired.";
  if (!media.length) figures.push(element("p", { className: "note" }, notKept));
  $("media").replaceChildren(...figures);
  await Promise.all(media.map((one, i) => loadFigure(figures[i], id, one)));
  await sleep(NOTICE_MS);
  isSeen ||= figures[0].isConnected;
  showControls();
}

// Returns after the first try, so that a picture which never comes does not bar an answer.
async function loadFigure(figure, id, media) {
  const { is_sound, box, part } = media, [node, svg, caption] = figure.children;
  const name = part ? `${partName(part)}. ` : "";
  try {
    node.src = await mediaUrl(id, media);
    await node.decode?.().catch(() => Promise.reject({ message: "the picture is damaged.", isFinal: true }));
    caption.textContent = name;
    if (box?.length) markBox(svg, node, box);
  } catch ({ message, isFinal }) {
    const failure = `The ${is_sound ? "sound" : "picture"} did not arrive: ${message} Trying again…`;
    caption.textContent = name + (isFinal ? sentence(message) : failure);
    if (!isFinal) setTimeout(() => figure.isConnected && loadFigure(figure, id, media), POLL_MS);
  }
}

function markBox(svg, picture, [x, y, right, bottom]) {
  svg.setAttribute("viewBox", `0 0 ${picture.naturalWidth} ${picture.naturalHeight}`);
  for (const pair of Object.entries({ x, y, width: right - x, height: bottom - y })) svg.firstChild.setAttribute(...pair);
}

function choiceButton({ name, probability, is_said }, i) {
  const share = question.said ? probability : 0; // with no label, the shares are no guess
  const isChosen = Boolean(question.truth.get(name) ?? is_said);
  const button = element(
    "button",
    { value: name, ariaLabel: name },
    i < 9 ? element("kbd", {}, `${i + 1}`) : "",
    element("span", {}, name),
    element("small", {}, share ? percent(share) : ""),
  );
  if (question.multi_label) {
    button.ariaPressed = isChosen;
    button.onclick = () => (button.ariaPressed = button.ariaPressed !== "true");
  } else {
    button.classList.toggle("said", isChosen);
    button.onclick = () => answer({ label: name, enrol: $("enrol").checked }, name);
  }
  return withBar(button, share);
}

function signalRow({ name, value, says, missing }) {
  const parts = says.map(([label, share]) =>
    withBar(element("div", { className: "say" }, element("span", {}, label), element("span", {}, percent(share))), share),
  );
  if (value !== undefined) parts.unshift(element("div", {}, `Read ${value}`));
  if (missing && !(missing === "unseen" && value)) {
    parts.unshift(element("div", { className: "missing" }, sentence(missing)));
  }
  return [element("dt", {}, name), element("dd", {}, ...parts)];
}

async function showGain() {
  const { verdict, note, rows } = await (await request("gain")).json();
  $("gain-verdict").textContent = verdict;
  $("gain-note").textContent = note;
  $("gain").hidden = $("gain-command").hidden = !rows.length;
  const cells = ([name, ...shares]) => [
    element("th", {}, name),
    ...shares.map((share) => element("td", {}, share === null ? "–" : percent(share))),
  ];
  $("gain").tBodies[0].replaceChildren(...rows.map((row) => element("tr", {}, ...cells(row))));
}

// Changing

async function open(id) {
  const found = await (await request(`questions/${id}`)).json();
  question = { ...found, truth: new Map(found.truth) };
  $("question").hidden = false;
  $("done").hidden = true;
  // What is being typed in the search must not become an answer.
  if (document.activeElement.type !== "search") $("question").focus({ preventScroll: true });
  showQuestion();
  scrollTo(0, 0);
  refresh();
}

// If the next one cannot be read, the poll opens it later.
async function moveOn() {
  question = null;
  waiting = [];
  await refresh();
  if (waiting.length) await open(waiting[0].id).catch(showProblem);
  $("question").hidden = !question;
  if (!question) $("media").replaceChildren();
}

function answer(given, shown) {
  const { id, answered_s: seen_s } = question;
  alone(async () => {
    say(given.enrol ? "Enrolling…" : "Saving…");
    try {
      const saved = await (await request(`answers/${id}`, "PUT", { ...given, seen_s })).json();
      history.push({ id, ...saved });
    } catch (error) {
      // Another answer is replaced only by a second press, once this page has said what it is.
      const now = await refresh();
      if (!now || now.answered_s === seen_s) throw error;
      question.answered_s = now.answered_s;
      return say(`${id} is already ${now.answer ? `answered: ${now.answer}` : "open again"}. Answer again to replace that.`, true);
    }
    say(`${id}: ${shown}${given.enrol ? ", enrolled. Reload the service to use it." : ""}`);
    await moveOn();
  }, "Not saved: ");
}

function typedClass() {
  const typed = $("name").value.trim();
  return question.classes.find((one) => one === typed) ?? question.classes.find((one) => one.toLowerCase() === typed.toLowerCase());
}

// Returns false if what is typed is no class.
function tickTyped() {
  const name = typedClass(), buttons = [...$("choices").children];
  if (!name) return say(`“${$("name").value.trim()}” is not a class.`, true), false;
  const button = buttons.find((one) => one.value === name) ?? $("choices").appendChild(choiceButton({ name }, buttons.length));
  button.ariaPressed = true;
  $("name").value = "";
  return true;
}

// A class that is not marked is false, on show or not. Left unknown, one would be labelled only
// where it is likely or true, and a fit would learn that it is true everywhere.
$("save").onclick = () => {
  if ($("name").value.trim() && !tickTyped()) return;
  const marked = [...$("choices").children].filter((one) => one.ariaPressed === "true").map((one) => one.value);
  const label = question.classes.filter((name) => marked.includes(name));
  answer({ label }, label.join(", ") || "none");
};

$("nobody").onclick = () => answer({ nobody: true }, "nobody");

$("other").onsubmit = (event) => {
  event.preventDefault();
  if (question.multi_label) return tickTyped() && $("question").focus({ preventScroll: true });
  const name = typedClass(), label = name ?? $("name").value.trim();
  answer({ label, enrol: !$("enrolling").hidden && (!name || $("enrol").checked) }, label);
};

$("skip").onclick = () => alone(async () => {
  const { id } = question;
  if (!question.answer && question.action !== "act") skipped.add(id);
  history.push({ id });
  say(`${id}: skipped`);
  await moveOn();
});

// A step leaves the history only when the server has settled it, so a second try is the same one.
$("undo").onclick = () => alone(async () => {
  const { id, answered_s } = history.at(-1);
  try {
    if (answered_s) await request(`answers/${id}?answered_s=${answered_s}`, "DELETE");
    skipped.delete(id);
    await open(id);
  } catch (error) {
    if (error.isFinal) history.pop();
    throw error;
  }
  history.pop();
  say(`${id}: undone`);
}, "Not undone: ");

$("show-skipped").onclick = () => alone(() => (skipped.clear(), moveOn()));

function turnTo(page) {
  recentPage = page;
  refresh();
}
$("older").onclick = () => turnTo(recentPage + 1);
$("newer").onclick = () => turnTo(Math.max(recentPage - 1, 0));
// A search reads the whole log, so it waits for a pause in the typing.
let searchTimer;
$("filter").oninput = () => {
  clearTimeout(searchTimer);
  searchTimer = setTimeout(turnTo, TYPING_MS, 0);
};
$("filter").onsubmit = (event) => event.preventDefault();

$("login").onsubmit = (event) => {
  event.preventDefault();
  localStorage.secret = $("secret").value.trim().replace(/[^ -~]/g, "?");
  update();
};

// Enter belongs to a control only if the Tab key led there, so a click or a shortcut leaves none.
document.onclick = (event) => event.detail && event.target.closest("button")?.blur();
document.addEventListener("focusin", ({ target }) => target.matches("audio:hover") && target.blur());

document.onkeydown = (event) => {
  const key = event.key.toLowerCase(), isTyping = event.target.matches("input:not([type=checkbox], [type=radio])");
  if (event.repeat && key === "enter") event.preventDefault();
  if (isTyping || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "enter" && event.target.matches("button:not([aria-pressed])")) return;
  const sound = $("media").querySelector("audio[src]");
  if (key === "p" && sound) return sound.paused ? sound.play().catch(() => {}) : sound.pause();
  const ids = { u: "undo", s: "skip", g: "enrol", n: "nobody", enter: "save" };
  const target = $("choices").children[key - 1] ?? $(ids[key]);
  if (!target?.offsetParent) return;
  event.preventDefault();
  $("question").focus({ preventScroll: true });
  // A key does not answer a question that has been scrolled out of sight, but brings it back.
  if (($("media").querySelector("img") ?? $("choices")).getBoundingClientRect().bottom < 0) scrollTo(0, 0);
  else target.click();
};

async function update() {
  await refresh();
  if (!question && waiting.length) alone(moveOn);
  if ($("login").hidden) showGain().catch(() => {}); // it may take long, and `refresh` reports faults
}

// A large log is slow to count, so it is asked less often.
async function poll() {
  const start = performance.now();
  if (!document.hidden && !isBusy && $("login").hidden) await update();
  setTimeout(poll, Math.min(Math.max(POLL_MS, 10 * (performance.now() - start)), 5 * POLL_MS));
}
poll();
