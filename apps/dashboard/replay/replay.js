// The Replay tab: the list of scenes, the open one, and what the model sees of it.
const UNSEEN = '<section class="leo-sees"><div class="leo-heading"><h3>What the model sees</h3></div><p class="leo-quiet"></p></section>';

const replay = {
  subject: null,
  own: new Map(),
  objects: "",
  question: null,
  search: "",
  page: null,
  seen: null,

  // What a question or a label is about, at this very moment. `stop` pauses an upload there.
  shown(stop = true) {
    return this.subject?.upload ? { ...this.subject, at: player.playhead(stop) } : this.subject;
  },

  async start(place = {}) {
    this.question = place.question;
    const refusal = await this.load(place);
    if (refusal && !this.subject && (place.scene || place.upload)) {
      notices.say(refusal);
      await this.load({});
    }
    await this.list();
  },

  // With no page, the one that holds the open scene.
  async list(page = null) {
    const reply = await server.latest("scenes", "scenes", { search: this.search, page, upload: uploads.name, scene: this.subject?.scene });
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

  open(subject) {
    if (same(subject, this.subject)) return;
    player.blank($("#player .leo-slot"), subject.scene ?? "Your upload");
    draw($("#questions"), "");
    uploads.remember(null);
    if (subject.upload) uploads.note("");
    this.question = null;
    this.enter(subject);
    this.load(subject);
  },

  // All that belongs to the last scene leaves the screen at once.
  enter(subject) {
    if (!same(subject, this.subject)) draw($("#sees .leo-slot"), UNSEEN);
    server.waiting.sees?.abort();
    Object.assign(this, { subject, seen: null });
    chat.follow();
    this.markOpen();
    address.write();
  },

  // Whatever the file now holds under this id. Resolves to the server's refusal, if any.
  async load({ scene, upload }) {
    const reply = await server.latest("open", "open", { subject: { scene, upload } });
    if (!reply) return;
    // A search that has only made its index has no scenes, which is no fault.
    const lack = scene || upload || !search.offered ? problem(reply.error) : '<p class="leo-empty">A scene or an upload plays here.</p>';
    player.show($("#player .leo-slot"), reply.player ?? lack, reply.drawings);
    draw($("#questions"), reply.questions ?? "");
    if (reply.error) {
      draw($("#sees .leo-slot"), "");
      return reply.error;
    }
    this.own = new Map(reply.own.map((question) => [question.id, question]));
    this.objects = reply.drawings;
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

  // What a turn points at, or else all of the scene's objects.
  drawUnder(drawings) {
    player.drawUnder($("#player .leo-slot"), drawings || this.objects);
  },

  async see() {
    const [subject, slot] = [this.shown(false), $("#sees .leo-slot")];
    if (!subject || same(subject, this.seen)) return;
    this.seen = subject;
    slot.ariaBusy = true;
    const reply = await server.latest("sees", "sees", { subject });
    if (!reply) return;
    draw(slot, reply.sees ?? problem(reply.error));
    slot.ariaBusy = false;
  },
};

Object.assign(actions, {
  openScene(subject) {
    replay.open(JSON.parse(subject));
    bringIntoSight($("#stage"));
  },
  turnScenes: (step) => replay.list(Math.max(0, replay.page + Number(step))),
});
