// The visitor's upload. It goes in parts, so that it shows its progress and outlasts a dropped link.
const [SMALLEST_PART, LARGEST_PART] = [2 ** 17, 2 ** 24];

const uploads = {
  name: memory.get("upload"),
  playhead: memory.get("playhead"),
  sending: null,

  note(html) {
    draw($("#upload .leo-slot"), html);
  },

  report(doing, share) {
    this.note(`<p class="leo-note" role="status"><span>${doing} · ${Math.floor(100 * share)}%</span>
      <progress value="${share}"></progress></p>`);
  },

  // A new upload replaces the last, and stops one that is under way.
  async take(files) {
    this.sending?.abort();
    const [{ signal }, name] = [(this.sending = new AbortController()), token()];
    try {
      await this.send(name, files, signal);
      this.arrived(name);
    } catch (error) {
      if (!signal.aborted) this.note(problem(error.message));
      server.call("discard", { name });
    }
    if (!signal.aborted) this.sending = null;
  },

  async send(name, files, signal) {
    const [all, announced] = [new Blob(files), { name, files: files.map(({ name, size }) => ({ name, size })) }];
    this.report("Uploading", 0);
    for (let size = 4 * SMALLEST_PART; ; ) {
      let { ready, received, share } = await server.call("upload", announced, { signal });
      if (ready) return;
      if (share !== undefined) this.report("Preparing the replay", share);
      // Null comes from a dashboard that was restarted, and must be told of the files again.
      while (received !== null && received < all.size) {
        this.report("Uploading", received / all.size);
        const [part, began] = [await all.slice(received, received + size).arrayBuffer(), performance.now()];
        ({ received } = await server.call(`part?name=${name}&offset=${received}`, part, { signal, patience: 60 }));
        signal.throwIfAborted();
        // About a second's worth at a time.
        size = Math.max(SMALLEST_PART, Math.min(LARGEST_PART, performance.now() - began < 1000 ? 2 * size : size / 2));
      }
    }
  },

  arrived(name) {
    const replaced = this.name;
    memory.set("upload", (this.name = name));
    // Whoever is writing about the open scene keeps it.
    const writing = editor.isOpen || $("#question textarea").value.trim();
    this.note(writing ? '<p class="leo-note leo-good" role="status">Your upload is ready, at the top of the list.</p>' : "");
    if (!writing) replay.open({ upload: name });
    replay.list(replay.page);
    if (replaced) this.discard(replaced);
  },

  async discard(name) {
    while (replay.subject?.upload === name || saves.unsaved.some(({ subject }) => subject.upload === name)) await sleep(0.5);
    server.call("discard", { name });
  },

  remember(time) {
    memory.set("playhead", (this.playhead = time));
  },
};

actions.chooseFiles = () => $("#upload input").click();

document.addEventListener("change", ({ target }) => {
  if (!target.matches("#upload input") || !target.files.length) return;
  uploads.take([...target.files]);
  target.value = ""; // Or the same file could not be chosen again.
});

// Media events do not bubble, so these listen on the way down.
document.addEventListener("loadedmetadata", ({ target: video }) => {
  const upload = video.closest("[data-steps]");
  if (upload) video.currentTime = uploads.playhead ?? Number(upload.dataset.start);
}, true);

for (const name of ["timeupdate", "pause"]) {
  document.addEventListener(name, ({ target: video }) => {
    if (!video.closest("[data-steps]") || !video.readyState) return;
    uploads.remember(video.currentTime);
    if (video.paused) replay.see();
  }, true);
}

addEventListener("beforeunload", (leaving) => uploads.sending && leaving.preventDefault());
