// Users' text only ever reaches the page as text nodes and attribute values.

const $ = (id) => document.getElementById(id);
const percent = (share) =>
  share > 0.995 && share < 1 ? ">99%" : share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`;
const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const SHOWN_NEXT = 5, POLL_MS = 3000;

let queue = []; // open questions; the first is on show
let enrols = []; // the readings that a gallery takes
let isBusy = false;
const classes = {}; // by artifact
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

async function request(path, method = "GET", body = undefined) {
  const headers = { "Content-Type": "application/json" };
  if (localStorage.secret) headers.Authorization = `Bearer ${localStorage.secret}`;
  const response = await fetch(`api/${path}`, { method, headers, body: JSON.stringify(body) })
    .catch(() => Promise.reject(new Error("Cannot reach edgefuse review. Is it still running?")));
  $("login").hidden = response.status !== 401;
  if (response.ok) return response;
  const found = await response.json().catch(() => ({}));
  throw new Error(found.error ?? `The server answered ${response.status}.`);
}

// Each change waits for the one before, so that a second press cannot answer an unseen question.
async function alone(change) {
  if (isBusy) return;
  isBusy = true;
  try {
    await change();
  } catch (error) {
    $("bar").hidden = false;
    say(error.message, true);
  }
  isBusy = false;
}

// Reading

let nReads = 0;

async function refresh() {
  const read = ++nReads, current = queue[0];
  let found, fresh = [], before = "";
  do {
    found = await (await request(`questions?before=${before}`)).json();
    Object.assign(classes, found.classes);
    fresh.push(...found.questions.filter((question) => !skipped.has(question.id)));
    before = found.questions.at(-1)?.id;
  } while (before && fresh.length <= SHOWN_NEXT && skipped.size);
  if (read !== nReads) return; // an answer or a later read has overtaken it
  enrols = found.enrols;
  // The question on show stays, even if newer ones have come.
  queue = current ? [current, ...fresh.filter((question) => question.id !== current.id)] : fresh;
  $("log").textContent = found.log;
  $("n-open").textContent = found.n_open.toLocaleString();
  $("n-labels").textContent = found.n_labels.toLocaleString();
  document.title = `${found.n_open} open · edgefuse review`;
  for (const id of ["counts", "side", "bar"]) $(id).hidden = false;
  current ? showQueue() : show();
}

function mediaOf(question, { reading, is_sound }) {
  const path = `media/${question.id}?reading=${encodeURIComponent(reading)}`;
  if (!mediaUrls.has(path)) {
    mediaUrls.set(path, request(path).then(async (found) => URL.createObjectURL(await found.blob())));
    if (mediaUrls.size > 50) {
      const [oldest, url] = mediaUrls.entries().next().value;
      url.then(URL.revokeObjectURL, () => {});
      mediaUrls.delete(oldest);
    }
  }
  const node = is_sound
    ? element("audio", { controls: true, ariaLabel: reading })
    : element("img", { alt: reading });
  mediaUrls.get(path).then(
    (url) => (node.src = url),
    () => mediaUrls.delete(path),
  );
  return node;
}

// Showing

function when(question) {
  const time = new Date(1000 * question.time), isToday = time.toDateString() === new Date().toDateString();
  return time.toLocaleString([], isToday ? { timeStyle: "medium" } : { dateStyle: "short", timeStyle: "short" });
}

function canEnrol(question) {
  return !question.multi_label && question.media.some(({ reading }) => enrols.includes(reading));
}

function show() {
  const question = queue[0];
  $("question").hidden = $("skip").disabled = !question;
  $("done").hidden = Boolean(question);
  $("show-skipped").hidden = !skipped.size;
  $("undo").disabled = !history.length;
  $("media").replaceChildren(...(question?.media ?? []).map((one) => mediaOf(question, one)));
  showQueue();
  if (!question) return;
  $("question").dataset.id = question.id;
  $("kind").textContent = `${question.is_spot_check ? "Spot check" : "Question"} ${question.id}`;
  $("when").textContent = when(question);
  $("place").textContent = question.place;
  $("prompt").textContent = question.multi_label ? "Which are true?" : "What was it?";
  $("why").textContent = question.is_spot_check
    ? "It was sure. This one was picked at random."
    : question.calibrated ? `${sentence(question.reason ?? "it asked")}.` : "It asks until it is fitted.";
  $("choices").replaceChildren(...question.choices.map((one, i) => choiceButton(question, one, i)));
  $("save").hidden = !question.multi_label;
  $("signals").replaceChildren(...question.signals.flatMap(signalRow));

  const names = classes[question.artifact], enrolling = canEnrol(question);
  $("enrolling").hidden = !enrolling;
  $("enrol").checked = false;
  $("other").hidden = !enrolling && names.length === question.choices.length;
  $("names").replaceChildren(...names.map((value) => element("option", { value })));
  $("name").value = "";
  $("name").placeholder = $("name").ariaLabel = enrolling ? "Someone new" : "Another class";
  $("use-name").textContent = enrolling || question.multi_label ? "Add" : "Answer";
}

function choiceButton(question, { name, probability, is_said }, i) {
  const button = element(
    "button",
    { value: name, ariaLabel: name },
    i < 9 ? element("kbd", {}, `${i + 1}`) : "",
    element("span", {}, name),
    element("small", {}, probability ? percent(probability) : ""),
  );
  if (question.multi_label) {
    button.ariaPressed = is_said;
    button.onclick = () => (button.ariaPressed = button.ariaPressed !== "true");
  } else {
    button.classList.toggle("said", is_said);
    // The second click of a double click would land on the next question.
    button.onclick = (event) => event.detail < 2 && answer(name, $("enrol").checked);
  }
  return withBar(button, probability);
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

function showQueue() {
  const items = queue.slice(1, 1 + SHOWN_NEXT).map((question) => {
    const picture = question.media.find((one) => !one.is_sound);
    const said = question.choices.filter((one) => one.is_said).map((one) => one.name);
    const guess = `${said.join(", ") || "Nothing"}?${question.is_spot_check ? " (spot check)" : ""}`;
    const button = element(
      "button",
      { ariaLabel: `Go to ${question.id}`, onclick: () => putFirst(question) },
      picture ? mediaOf(question, picture) : "",
      element("span", {}, guess, element("small", {}, when(question))),
    );
    return element("li", {}, button);
  });
  $("queue").replaceChildren(...items);
  $("next").hidden = !items.length;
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

function putFirst(question) {
  queue = [question, ...queue.filter((one) => one.id !== question.id)];
  nReads++;
  show();
}

function moveOn(question, isAnswered) {
  history.push({ question, isAnswered });
  queue = queue.filter((one) => one.id !== question.id);
  if (queue.length) show();
  else $("question").hidden = true;
  refresh().catch((error) => say(error.message, true));
}

function answer(label, enrol = false, shown = label) {
  const question = queue[0];
  return alone(async () => {
    if (enrol) say("Enrolling…");
    await request(`answers/${question.id}`, "PUT", { label, enrol });
    say(`${question.id}: ${shown}${enrol ? ", enrolled. Reload the service to use it." : ""}`);
    if (enrol) queue = []; // the waiting ones lack the new name
    moveOn(question, true);
  });
}

// A class that was not on show stays unknown.
$("save").onclick = (event) => {
  const marks = [...$("choices").children].map((one) => [one.value, +(one.ariaPressed === "true")]);
  const chosen = marks.filter(([, mark]) => mark).map(([name]) => name);
  if (event.detail < 2) answer(Object.fromEntries(marks), false, chosen.join(", ") || "none");
};

$("other").onsubmit = (event) => {
  event.preventDefault();
  const question = queue[0], typed = $("name").value.trim();
  const name = classes[question.artifact].find((one) => one.toLowerCase() === typed.toLowerCase());
  $("name").blur();
  if (!question.multi_label) {
    return answer(name ?? typed, canEnrol(question) && (!name || $("enrol").checked));
  }
  if (!name) return say(`“${typed}” is not a class.`, true);
  const buttons = [...$("choices").children];
  const button = buttons.find((one) => one.value === name) ??
    $("choices").appendChild(choiceButton(question, { name, probability: 0 }, buttons.length));
  button.ariaPressed = true;
  $("name").value = "";
};

$("skip").onclick = () => alone(async () => {
  skipped.add(queue[0].id);
  say(`${queue[0].id}: skipped`);
  moveOn(queue[0], false);
});

$("undo").onclick = () => alone(async () => {
  const { question, isAnswered } = history.pop();
  $("undo").disabled = !history.length;
  if (isAnswered) await request(`answers/${question.id}`, "DELETE");
  skipped.delete(question.id);
  say(`${question.id}: undone`);
  putFirst(question);
  refresh().catch((error) => say(error.message, true));
});

$("show-skipped").onclick = () => alone(() => (skipped.clear(), refresh()));

$("login").onsubmit = (event) => {
  event.preventDefault();
  localStorage.secret = $("secret").value.trim().replace(/[^ -~]/g, "?");
  alone(async () => (await refresh(), say(""), await showGain()));
};

document.onkeydown = (event) => {
  const isTyping = event.target.matches("input:not([type=checkbox])");
  if (isTyping || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  const sound = $("media").querySelector("audio");
  if (event.key === "p" && sound) return sound.paused ? sound.play() : sound.pause();
  if (event.key === "Enter" && event.target.matches("button:focus-visible:not([aria-pressed])")) return;
  const ids = { u: "undo", s: "skip", g: "enrol", enter: "save" };
  const target = $("choices").children[event.key - 1] ?? $(ids[event.key.toLowerCase()]);
  if (target?.offsetParent) {
    event.preventDefault();
    target.click();
  }
};

// A large log is slow to count, so it is asked less often.
async function poll() {
  const start = performance.now();
  if (!document.hidden && !isBusy && $("login").hidden) {
    await refresh().then(showGain).catch((error) => {
      $("bar").hidden = !$("login").hidden;
      say(error.message, true);
    });
  }
  setTimeout(poll, Math.max(POLL_MS, 10 * (performance.now() - start)));
}
poll();
