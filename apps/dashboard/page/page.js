// Starts the page, keeps its place in the address, and turns clicks and keys into actions.
const linked = Object.fromEntries(new URLSearchParams(location.search));

const address = {
  defaults: { events: "Best" },
  tab: null,

  read(tab) {
    const { scene, question } = linked;
    const remembered = memory.get("places") ?? {};
    // An upload has no address, since only its own page can see it.
    const upload = uploads.name && remembered.replay?.upload && tab === "replay" && remembered.replay;
    return { ...remembered, [tab]: scene ? { scene, question } : upload || {} };
  },

  // The address holds the open tab's place, and the other tabs' are remembered.
  write() {
    const { places, tab } = this;
    if (!places) return;
    if (replay.subject) places.replay = { ...replay.subject, question: replay.question };
    if (review.row) places.review = { scene: review.row.key[0], question: review.row.key[1] };
    if (search.event) places.search = { scene: search.event.key[0] };
    memory.set("places", places);
    const { scene, question } = places[tab] ?? {};
    const url = new URL(location.href);
    for (const [name, value] of Object.entries({ tab, scene, question, search: replay.search, ...review.filters, ...search.address })) {
      if (value && value !== this.defaults[name]) url.searchParams.set(name, value);
      else url.searchParams.delete(name);
    }
    // Browsers limit how often the address may change, and a held key would pass that.
    clearTimeout(this.writing);
    const replace = () => {
      this.written = performance.now();
      history.replaceState(history.state, "", url);
    };
    if (url.href === location.href) return;
    if (performance.now() - this.written < 150) this.writing = setTimeout(replace, 150);
    else replace();
  },
};

function showTab(tab) {
  address.tab = tab;
  for (const button of $$('[data-go="tab"]')) button.ariaSelected = button.dataset.value === tab;
  for (const panel of $$(".leo-tab")) panel.toggleAttribute("data-open", panel.id === `${tab}-tab`);
  for (const video of $$(".leo-tab:not([data-open]) video")) video.pause();
  if (tab === "search" && search.offered) chat.moveTo(search, $("#event-talk .leo-chat-place"));
  else if (tab === "replay" || !chat.host) chat.moveTo(replay, $("#talk .leo-chat-place"));
  address.write();
}

actions.tab = (tab) => (chat.host ? showTab(tab) : (address.tab = tab));

// Notices when the server has gone or is back, when it has a model, a judge or more rows, and what others save.
async function watchServer() {
  await mounted("#notices", ".leo-scenes", "#upload input", "#player .leo-slot", "#sees .leo-slot", "#composer",
    "#show .leo-slot", "#order .leo-slot", ".leo-rows", "#review-player .leo-slot", "#review-answer");
  if (search.offered) await mounted("#sought", "#event-player .leo-slot", "#marked", "#event-talk .leo-chat-place");
  showTab(address.tab);
  drafts.changed();
  saves.changed();
  saves.send();
  for (let last = null; ; await sleep(1.5)) {
    const asked = { upload: uploads.name, since: last?.time, wanted: last ? [] : chat.keys };
    const status = await server.call("status", asked, { patience: 15 }).catch(() => null);
    if (!status) continue;
    draw($("#state"), status.state);
    notices.show("faults", status.faults.map((fault) => `<p>${text(fault)}</p>`).join(""));
    if (!saves.sending) saves.drawProgress(status.progress);
    saves.user = status.user;
    if (status.labels.filter(([key, label]) => saves.learn(key, label, status.time)).length) saves.changed();
    chat.modelError = status.model_error;
    chat.draw();
    if (!last) {
      search.start(address.places.search);
      review.start(address.places.review);
      await replay.start(address.places.replay);
    } else if (last.epoch !== status.epoch || !same(last.read, status.read)) {
      if (last.epoch !== status.epoch) replay.load(replay.subject ?? {});
      replay.list(replay.page);
      search.rank();
      review.reload();
    }
    last = status;
  }
}

// The choice outlasts the tab. Until one is made, Gradio follows the system's.
const theme = {
  apply() {
    const chosen = localStorage.getItem("leo-theme");
    if (chosen) document.body.classList.toggle("dark", chosen === "dark");
  },
  switch() {
    localStorage.setItem("leo-theme", document.body.classList.toggle("dark") ? "dark" : "light");
  },
};
actions.theme = theme.switch;

// What Gradio's components call.
window.leo = {
  // With footage it opens on Search, unless the address or a quick click says otherwise. Returns what the components show.
  start(hasFootage) {
    search.offered = hasFootage;
    theme.apply();
    for (const name of Object.keys(review.filters)) review.filters[name] = linked[name] ?? "";
    replay.search = linked.search ?? "";
    const named = ["search", "replay", "review"].includes(linked.tab) ? linked.tab : hasFootage ? "search" : "replay";
    address.tab ??= named;
    address.places = address.read(named);
    watchServer();
    return [replay.search, review.filters.filter];
  },

  searchScenes(words) {
    if (words === replay.search) return;
    replay.search = words;
    address.write();
    replay.list(0);
  },

  filterRows: (filter) => review.filter({ filter }),
};

// A data-go button only moves. A data-do one must not act on what the first click of a double click brought up.
document.addEventListener("click", (click) => {
  const { go, do: deed, value } = click.target.closest("[data-go], [data-do]")?.dataset ?? {};
  if (!go && !(deed && click.detail < 2)) return;
  click.preventDefault();
  if (click.target.closest("#review")) review.touches++;
  actions[go ?? deed](value, click);
});

// Such a button leaves the focus where it is, or Enter would press it again and typed letters would act as keys.
document.addEventListener("mousedown", (press) => press.target.closest("[data-do]") && press.preventDefault());

const ON_ENTER = { sought: "seek", question: "ask", "label-answer": "saveLabel", "review-answer": "saveRow" };
const onScreen = (selector) => $$(selector).find((element) => element.offsetParent);

document.addEventListener("keydown", (press) => {
  const { key, target, repeat } = press;
  if (press.isComposing || !key) return;
  const field = target.closest(".leo-field")?.id;
  if (field && key === "Escape") target.blur();
  if (key === "Enter" && repeat) return press.preventDefault();
  if (field && key === "Enter" && !press.shiftKey) {
    press.preventDefault();
    if (field === "review-answer") review.touches++;
    return field in ON_ENTER ? actions[ON_ENTER[field]]() : $("#label-answer textarea").focus();
  }
  if (target.closest('textarea, select, input[type="text"]') || press.ctrlKey || press.metaKey || press.altKey) return;
  // The arrows and the space bar are the player's, unless what has the focus has a use for them.
  const video = onScreen(".leo-screen video");
  const taken = target.closest(key === " " ? 'button, summary, [type="radio"]' : '[type="radio"]');
  if (video && !taken && player.press(video, press)) return press.preventDefault();
  const button = key.trim() && onScreen(`[data-key~="${CSS.escape(key.toLowerCase())}"]`);
  if (!button) return;
  press.preventDefault();
  // A key held down may skim through rows, but must not accept them unseen.
  if (!repeat || button.dataset.go) button.click();
});

addEventListener("offline", () => server.offline());
