// Starts the page, keeps its place in the address, and turns clicks and keys into actions.
const linked = Object.fromEntries(new URLSearchParams(location.search));

const address = {
  defaults: {},

  get tab() {
    return $('#tabs [aria-selected="true"][data-tab-id]')?.dataset.tabId ?? "replay";
  },

  read(tab) {
    const { scene, question } = linked;
    const remembered = memory.get("places") ?? {};
    // An upload has no address, since only its own page can see it.
    const upload = replay.upload && remembered.replay?.upload && tab === "replay" && remembered.replay;
    return { ...remembered, [tab]: scene ? { scene, question } : upload || {} };
  },

  // The address holds the open tab's place, and the other tab's is remembered.
  write() {
    const { places } = this;
    if (!places) return;
    if (replay.subject) places.replay = { ...replay.subject, question: replay.question };
    if (review.row) places.review = { scene: review.row.key[0], question: review.row.key[1] };
    memory.set("places", places);
    const { scene, question } = places[this.tab] ?? {};
    const url = new URL(location.href);
    for (const [name, value] of Object.entries({ tab: this.tab, scene, question, search: replay.search, ...review.filters })) {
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

async function openReplay(place = {}) {
  replay.question = place.question;
  const refusal = await replay.load(place);
  if (refusal && !replay.subject && (place.scene || place.upload)) {
    notices.say(refusal);
    await replay.load({});
  }
  await replay.list();
}

// Notices when the server has gone or is back, and when it has a model, a judge or new links.
async function watchServer() {
  await mounted("#notices", ".leo-scenes", "#player .leo-slot", "#sees .leo-slot", "#composer");
  saves.changed();
  saves.send();
  for (let epoch = null; ; await sleep(1.5)) {
    const status = await server.call("status", { upload: replay.upload }, { patience: 15 }).catch(() => null);
    if (!status) continue;
    draw($("#state"), status.state);
    if (!saves.sending) review.drawProgress(status.progress);
    chat.modelError = status.model_error;
    chat.draw();
    if (epoch === null) {
      review.start(address.places.review);
      await openReplay(address.places.replay);
    } else if (epoch !== status.epoch) {
      replay.load(replay.subject ?? {});
      replay.list(replay.page);
      review.reload();
    }
    epoch = status.epoch;
  }
}

// What Gradio's components call.
window.leo = {
  // `offered` holds each filter's values, the default first. Returns the tab, the search and the filters to show.
  start(offered) {
    for (const [name, values] of Object.entries(offered)) {
      address.defaults[name] = values[0];
      review.filters[name] = name === "filter" || values.includes(linked[name]) ? (linked[name] ?? "") : values[0];
    }
    replay.search = linked.search ?? "";
    const tab = [linked.tab, address.tab].includes("review") ? "review" : "replay";
    address.places = address.read(linked.tab === "review" ? "review" : "replay");
    watchServer();
    return [{ __type__: "update", selected: tab }, replay.search, ...Object.values(review.filters)];
  },

  tabChanged: () => requestAnimationFrame(() => address.write()),

  search(words) {
    if (words === replay.search) return;
    replay.search = words;
    address.write();
    replay.list(0);
  },

  filter(filters) {
    if (same(filters, review.filters)) return;
    if (document.activeElement.closest("#order")) document.activeElement.blur();
    review.filters = filters;
    address.write();
    if (review.started) review.load();
  },

  upload: (files) => replay.take(files),
};

actions.theme = () => document.body.classList.toggle("dark");

// A data-go button only moves. A data-do one must not act on what the first click of a double click brought up.
document.addEventListener("click", ({ target, detail }) => {
  const { go, do: deed, value } = target.closest("[data-go], [data-do]")?.dataset ?? {};
  if (!go && !(deed && detail < 2)) return;
  if (target.closest("#review")) review.touches++;
  actions[go ?? deed](value);
});

// Such a button leaves the focus where it is, or Enter would press it again and typed letters would act as keys.
document.addEventListener("mousedown", (press) => press.target.closest("[data-do]") && press.preventDefault());

const ON_ENTER = { question: "ask", "label-answer": "saveLabel", "review-answer": "saveRow" };

document.addEventListener("keydown", (press) => {
  const { key, target, repeat } = press;
  if (press.isComposing) return;
  const field = target.closest(".leo-field")?.id;
  if (field && key === "Escape") target.blur();
  if (key === "Enter" && repeat) return press.preventDefault();
  if (field && key === "Enter" && !press.shiftKey) {
    press.preventDefault();
    if (field === "review-answer") review.touches++;
    return field in ON_ENTER ? actions[ON_ENTER[field]]() : $("#label-answer textarea").focus();
  }
  if (target.closest('textarea, input:not([type="radio"])') || press.ctrlKey || press.metaKey || press.altKey) return;
  const button = $(`#review-item [data-key="${CSS.escape(key.toLowerCase())}"]`);
  if (!button?.offsetParent) return;
  press.preventDefault();
  // A key held down may skim through rows, but must not accept them unseen.
  if (!repeat || button.dataset.go) button.click();
});

addEventListener("offline", () => server.offline());
