// The page of one run: which step is chosen, and the buttons and keys that act on it.
"use strict";

let current = null;
let view = remembered("view") === "conversation" ? "conversation" : "waterfall";
let tab = "details";
let naming;

const fragment = () => (current === null ? "#run" : `#step-${current}`);

/** `step` is null for the run as a whole. */
function select(step, { scroll = true, isPlayed = false } = {}) {
  if (!isPlayed) playback.stop();
  current = step;
  clearTimeout(naming); // Browsers refuse a flood of changes to the address, as from a held key.
  naming = setTimeout(() => history.replaceState(null, "", fragment()), 100);
  return render(scroll);
}

function render(scroll = true) {
  for (const button of document.querySelectorAll("[data-tab]")) {
    button.ariaPressed = [view, tab].includes(button.dataset.tab);
  }
  $("#waterfall").hidden = $("#axis").hidden = view !== "waterfall";
  $("#conversation").hidden = view !== "conversation";
  $("#copy-replay").disabled = !run.commands;
  $("#copy-fork").disabled = !run.commands || current === null;
  $("#play").disabled = !run.steps.length;
  const steps = view === "waterfall" ? waterfall : conversation;
  return Promise.all([steps.show(current, scroll), inspector.show(current, tab)]);
}

function showAddressed() {
  clearTimeout(naming);
  playback.stop();
  const step = Number(location.hash.match(/^#step-(\d+)$/)?.[1]);
  current = location.hash === "#run" ? null : run.steps[step] ? step : run.opens_on;
  render();
}

function move(by) {
  if (view === "waterfall") select(waterfall.beside(current, by));
  else if (run.steps.length) select(Math.min(Math.max((current ?? -1) + by, 0), run.steps.length - 1));
}

function showView(name) {
  view = remembered("view", name);
  render();
}

const command = (verb, flags = "") => `reflight ${verb} ${run.commands.run}${flags}${run.commands.end}`;

async function promote() {
  const [button, notice] = [$("#promote"), $("#promoted")];
  button.disabled = true;
  try {
    const reply = await request(`/api/runs/${encodeURIComponent(run.id)}/promote`, { method: "POST" });
    const promoted = await reply.json();
    fill(notice, "Wrote ", el("code", {}, promoted.case), " and its recording. Run it with ",
      el("code", {}, "reflight test"), " or ", el("code", {}, "pytest"), ".",
      promoted.failed && " The run failed, so this test is red until the bug is fixed.",
      promoted.notes.map((note) => el("span", "note", note))).className = "notice good";
  } catch (error) {
    fill(notice, `Not promoted: ${error.message}`).className = "notice bad";
  }
  notice.hidden = button.disabled = false;
}

/** A run that is still being recorded grows in place. */
function follow() {
  let stamp;
  watchStore(async (now) => {
    if (now === stamp || playback.isOn()) return null;
    const html = await (await request(`/runs/${encodeURIComponent(run.id)}`)).text();
    const page = new DOMParser().parseFromString(html, "text/html");
    const [before, fresh] = [run, embedded(page)];
    [stamp, run] = [now, fresh];
    for (const id of ["summary", "findings"]) $(`#${id}`).replaceWith(page.getElementById(id));
    localizeTimes();
    if (JSON.stringify(before) !== JSON.stringify(fresh)) {
      loaded.clear();
      waterfall.reset();
      conversation.reset();
      // A step that had ended is as it was, and its reader may be in the middle of it.
      if ((before.steps[current]?.duration_ms ?? null) === null) inspector.show(current, tab);
      if (view === "conversation") conversation.show(current, false);
    }
    return run.status === "running" ? null : "stop";
  });
}

for (const button of $("#views").children) button.onclick = () => showView(button.dataset.tab);
for (const button of $("#tabs").children) {
  button.onclick = () => {
    tab = button.dataset.tab;
    render(false);
  };
}
$("#play").onclick = playback.toggle;
$("#promote").onclick = isStatic() ? () => copy(command("promote")) : promote;
$("#copy-replay").onclick = () => copy(command("replay"));
$("#copy-fork").onclick = () => copy(command("fork", ` --at ${current}`));
$("#copy-link").onclick = () => {
  // The address may say `last` or a name, which will mean another run tomorrow.
  const page = isStatic() ? "" : `/runs/${encodeURIComponent(run.id)}`;
  copy(new URL(page + fragment(), location.href).href);
};
$("#waterfall").onkeydown = (event) => {
  const by = { ArrowDown: 1, ArrowUp: -1, Home: -Infinity, End: Infinity }[event.key];
  if (!by) return;
  event.preventDefault();
  move(by);
};
onKeys({
  j: () => move(1),
  k: () => move(-1),
  p: playback.toggle,
  f: () => select(run.opens_on),
  v: () => showView(view === "waterfall" ? "conversation" : "waterfall"),
});
addEventListener("hashchange", showAddressed);
waterfall.reset();
showAddressed();
if (run.status === "running" && !isStatic()) follow();
