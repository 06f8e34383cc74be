// The Replay tab: the list of scenes, the open one, and the visitor's upload.
const replay = {
  subject: null,
  own: new Map(),
  objects: "",
  question: null,
  search: "",
  page: null,
  upload: memory.get("upload"),

  // What a question or a label is about, at this very moment.
  shown() {
    if (!this.subject?.upload) return this.subject;
    const at = player.playhead();
    return at === undefined ? null : { ...this.subject, at };
  },

  // With no page, the one that holds the open scene.
  async list(page = null) {
    const { search, upload } = this;
    const reply = await server.latest("scenes", "scenes", { search, page, upload, scene: this.subject?.scene });
    if (!reply) return;
    if (reply.error) return notices.say(reply.error);
    this.page = reply.page;
    const start = reply.page * reply.size;
    drawPager($("#scenes .leo-pager"), start, Math.min(start + reply.size, reply.total), reply.total);
    if (draw($(".leo-scenes"), reply.list)) this.markOpen();
  },

  markOpen() {
    for (const entry of $$(".leo-scene")) entry.ariaCurrent = same(JSON.parse(entry.dataset.value), this.subject);
    reveal($(".leo-scenes"), $('.leo-scene[aria-current="true"]'));
  },

  // The old scene leaves the screen at once, so nothing can be asked or saved about it by mistake.
  open(subject) {
    if (same(subject, this.subject)) return;
    this.enter(subject);
    this.question = null;
    const title = `<div class="leo-title"><h2>${text(subject.scene ?? "Your upload")}</h2></div>`;
    player.show($("#player .leo-slot"), `<div class="leo-player">${title}<div class="leo-screen"></div></div>`);
    draw($("#sees .leo-slot"), '<section class="leo-sees"><div class="leo-heading"><h3>What the model sees</h3></div><p class="leo-quiet"></p></section>');
    draw($("#questions"), "");
    this.load(subject);
  },

  enter(subject) {
    this.subject = subject;
    chat.open(subject);
    this.markOpen();
    address.write();
  },

  // Whatever the file now holds under this id. Resolves to the server's refusal, if any.
  async load({ scene, upload }) {
    const reply = await server.latest("open", "open", { subject: { scene, upload } });
    if (!reply) return;
    player.show($("#player .leo-slot"), reply.player ?? problem(reply.error));
    draw($("#questions"), reply.questions ?? "");
    if (reply.error) {
      draw($("#sees .leo-slot"), "");
      return reply.error;
    }
    this.own = new Map(reply.own.map((question) => [question.id, question]));
    this.objects = reply.tagged;
    this.tag("");
    this.enter(reply.subject);
    this.choose(this.question);
    this.see();
  },

  choose(id) {
    this.question = id;
    for (const button of $$("#questions button")) {
      button.ariaCurrent = button.dataset.value === id;
      if (button.dataset.value === id) button.closest("details")?.setAttribute("open", "");
    }
    address.write();
  },

  // A turn's objects, or else all of the scene's.
  tag(tagged) {
    player.tag($("#player .leo-slot"), tagged || this.objects);
  },

  async see() {
    const subject = this.shown();
    const reply = subject && (await server.latest("sees", "sees", { subject }));
    if (reply && same({ ...subject, at: 0 }, { ...this.subject, at: 0 })) {
      draw($("#sees .leo-slot"), reply.sees ?? problem(reply.error));
    }
  },

  // A new upload replaces the last.
  async take(files) {
    const note = $("#upload-note .leo-slot");
    const name = crypto.getRandomValues(new Uint32Array(4)).join("-").padEnd(16, "-");
    for (let reply = { share: 0 }; !reply.ready; ) {
      draw(note, `<p class="leo-note leo-working" role="status">Preparing the replay · ${Math.floor(100 * reply.share)}%</p>`);
      reply = await server.latest("upload", "upload", { name, files: files.map(({ path }) => path) });
      if (!reply) return;
      if (reply.error) return draw(note, problem(reply.error));
    }
    draw(note, "");
    const replaced = this.upload;
    memory.set("upload", (this.upload = name));
    this.open({ upload: name });
    this.list(this.page);
    if (replaced) saves.drained().then(() => server.call("discard", { name: replaced }));
  },
};

Object.assign(actions, {
  openScene: (subject) => replay.open(JSON.parse(subject)),
  turnScenes: (step) => replay.list(Math.max(0, replay.page + Number(step))),
});
