// The Search tab. The list follows every mark and verdict, but the open event stays as it was opened.
const EVENTS_A_PAGE = 24;

const search = {
  offered: false, // Whether the dashboard was given a search's folder.
  sought: null,
  show: "Best",
  count: EVENTS_A_PAGE,
  reply: {},
  events: [],
  event: null,
  wanted: null,
  moments: [],
  passed: new Set(),
  history: [],

  get address() {
    return this.sought && { q: this.sought.query, like: this.sought.like, events: this.show };
  },

  // The chat is about the open event.
  get subject() {
    return this.event?.subject ?? null;
  },
  shown() {
    return this.subject;
  },
  drawUnder(drawings) {
    player.drawUnder($("#event-player .leo-slot"), drawings);
  },

  async start({ scene } = {}) {
    if (!this.offered) return;
    const [first] = await this.listQueries();
    if (this.sought) return;
    this.show = $$('[name="events"]').some(({ value }) => value === linked.events) ? linked.events : "Best";
    const query = linked.q ?? first;
    if (query) return this.seek({ query, like: linked.like ?? null }, scene);
    this.draw();
    $("#sought textarea").focus();
  },

  async listQueries() {
    const { queries = [] } = (await server.latest("queries", "queries", {})) ?? {};
    this.queries = [...new Set([...queries, ...(this.queries ?? [])])];
    return queries;
  },

  seek(sought, wanted = null) {
    Object.assign(this, { sought, wanted, count: EVENTS_A_PAGE, reply: { loading: true }, events: [], passed: new Set() });
    $("#sought textarea").value = sought.query;
    checking.reset();
    this.open(null);
    this.rank();
  },

  // One request at a time, so that quick verdicts cannot keep every reply from being shown.
  async rank() {
    this.stale = true;
    if (this.ranking || !this.sought) return;
    for (this.ranking = true; this.stale; ) {
      this.stale = false;
      const asked = () => ({ sought: this.sought, show: this.show, count: this.count });
      const sent = asked();
      const reply = await server.call("rank", sent).catch((error) => ({ error: error.message }));
      if (same(sent, asked())) this.take(reply);
    }
    this.ranking = false;
  },

  take(reply) {
    Object.assign(this, { reply, events: reply.events ?? [] });
    for (const event of this.events) saves.learn(event.key, event.saved, reply.time);
    if (reply.events) this.queries = [...new Set([...(this.queries ?? []), this.sought.query])];
    if (reply.unchecked) checking.startOnce();
    if (this.event || !this.events.length) return this.draw();
    this.open(this.events.find(({ key }) => key[0] === this.wanted) ?? this.unmarked() ?? this.events[0]);
  },

  // The listed event that holds the open one, whose best moment a verdict or a mark may have moved.
  get place() {
    const { key, recording, times } = this.event ?? {};
    const exact = this.events.findIndex((one) => same(one.key, key));
    if (exact >= 0 || !key || saves.label(key)) return exact;
    return this.events.findIndex((one) => one.recording === recording && one.times[0] <= times[1] && times[0] <= one.times[1]);
  },

  // The best that is neither marked nor passed over.
  unmarked() {
    return this.events.find(({ key }) => !saves.label(key) && !this.passed.has(key[0]));
  },

  async open(event) {
    const slot = $("#event-player .leo-slot");
    Object.assign(this, { event, moments: [] });
    server.waiting.watch?.abort();
    if (event) player.blank(slot, event.recording, event.picture);
    else player.show(slot, '<p class="leo-empty">An event plays here.</p>');
    if (chat.host === this) chat.follow();
    this.draw();
    reveal($(".leo-found"), $('.leo-events [aria-current="true"]'));
    reveal($(".leo-timelines"), $(".leo-timelines i:not([hidden])"));
    address.write();
    const reply = event && (await server.latest("watch", "watch", { subject: event.subject }));
    if (!reply) return;
    player.show(slot, reply.player ?? problem(reply.error));
    this.moments = reply.moments ?? [];
  },

  step(count) {
    const next = this.events[Math.max(0, this.place + count)];
    if (this.event) this.passed.add(this.event.key[0]);
    if (next) this.open(next);
  },

  mark(answer) {
    if (!this.event) return;
    const { subject, key, question } = this.event;
    const held = this.events[this.place];
    if (held) this.passed.add(held.key[0]);
    this.history.push([saves.add({ subject, key, question_id: key[1], question, answer }), this.event, this.sought]);
    const next = this.show === "Marked" ? this.events[this.events.indexOf(held) + 1] : this.unmarked();
    if (next) this.open(next);
    else this.draw();
  },

  undo() {
    if (!this.history.length) return;
    const [save, event, sought] = this.history.pop();
    saves.undo(save);
    if (sought.query !== this.sought.query) this.seek(sought);
    this.passed.delete(event.key[0]);
    this.open(event);
  },

  // From the frame that the player was stopped on, or else from the event's best one.
  moreLike() {
    if (!this.event) return;
    const video = $("#event-player video");
    const stopped = video?.paused && video.currentTime > 0;
    const nearest = (one, other) => Math.abs(one[0] - video.currentTime) - Math.abs(other[0] - video.currentTime);
    const like = (stopped && this.moments.toSorted(nearest)[0]?.[1]) || this.event.key[0];
    this.seek({ query: this.sought.query, like });
  },

  draw() {
    if (!this.offered) return;
    foundViews.draw(this);
    checking.draw();
  },
};

// Once the file holds a mark, one's own or another's, the ranking learns from it.
saves.watchers.push(() => {
  search.draw();
  if (!saves.queue.length) search.rank();
});

// It comes to rest on the picture that a mark and the chat are about. Media events do not bubble.
document.addEventListener("ended", ({ target: video }) => {
  const best = video.closest("#event-player") && search.moments.find(([, id]) => id === search.event.key[0]);
  if (best) video.currentTime = best[0] + 0.002;
}, true);

document.addEventListener("input", ({ target }) => {
  if (!target.matches('[name="events"]')) return;
  search.show = target.value;
  target.blur(); // Or the arrows would choose among these.
  address.write();
  search.rank();
});

Object.assign(actions, {
  seek(query) {
    const field = $("#sought textarea");
    if (!(query ??= field.value.trim())) return field.focus();
    field.blur(); // That gives the keys to the events.
    search.seek({ query, like: null });
  },
  seekWords: () => actions.seek(search.sought.query),
  openEvent(scene) {
    search.open(search.events.find(({ key }) => key[0] === scene));
    bringIntoSight($("#event-stage"));
  },
  async pickMoment(recording, { target, clientX }) {
    const [{ left, width }, { sought }] = [target.closest("[data-go]").getBoundingClientRect(), search];
    const share = Math.max(0, Math.min(1, (clientX - left) / width));
    const reply = await server.latest("pick", "pick", { sought, recording, share });
    if (!reply || sought !== search.sought) return;
    if (reply.error) return notices.say(reply.error);
    saves.learn(reply.event.key, reply.event.saved, reply.time);
    search.open(reply.event);
    bringIntoSight($("#event-stage"));
  },
  moreEvents() {
    search.count += EVENTS_A_PAGE;
    search.rank();
  },
  stepEvent: (count) => search.step(Number(count)),
  markEvent: (answer) => search.mark(answer),
  undoMark: () => search.undo(),
  moreLike: () => search.moreLike(),
});
