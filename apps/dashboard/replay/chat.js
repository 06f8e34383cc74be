// The chat. The page holds each scene's turns, and sends every question with the history that it is to see.
const KEPT_CHATS = 20;
const UNDER_WAY = {
  queued: "Waiting",
  loading: "Waiting for the model to load",
  waiting: "Waiting for another question",
  encoding: "Encoding the scene",
  answering: "Answering",
};

const chat = {
  kept: new Map(memory.get("chats")),
  turns: [],
  host: null, // The tab that the chat is in, which has a `subject`, `shown` and `drawUnder`.
  modelError: "",
  asking: null,

  moveTo(host, place) {
    if (host === this.host) return;
    this.host = host;
    place.append($(".leo-chat"));
    this.follow();
  },

  // Takes up the turns about what its tab now shows.
  follow() {
    const name = JSON.stringify(this.host.subject);
    if (this.turns === this.kept.get(name)) return;
    this.stop();
    editor.close();
    this.turns = this.kept.get(name) ?? [];
    this.kept.delete(name);
    this.kept = new Map([...this.kept, [name, this.turns]].slice(-KEPT_CHATS));
    this.stop(); // A reload may have cut a turn short.
  },

  // `earlier` holds the places of the turns that it follows.
  add(subject, question, earlier, question_id = null) {
    return this.turns.push({ subject, question, question_id, earlier, stage: "queued", answer: "", reasoning: "" }) - 1;
  },

  // A typed question sees every earlier turn that was about the same frames.
  askTyped() {
    const field = $("#question textarea");
    const question = field.value.trim();
    if (!question) return;
    const subject = this.host.shown();
    if (!subject) return notices.say("Nothing is open to ask about.");
    field.value = "";
    this.add(subject, question, this.turns.flatMap((turn, place) => (same(turn.subject, subject) ? [place] : [])));
    this.work();
  },

  // A scene's own question sees only those that it follows up, which are asked first if need be.
  askOwn(id) {
    const path = [];
    for (let step = replay.own.get(id); step; step = replay.own.get(step.parent)) path.unshift(step);
    const earlier = [];
    for (const step of path) {
      const usable = ({ question_id, stage }) =>
        question_id === step.id && (stage in UNDER_WAY || (stage === "done" && step.id !== id));
      const place = this.turns.findLastIndex(usable);
      earlier.push(place < 0 ? this.add(replay.shown(), step.question, [...earlier], step.id) : place);
    }
    replay.choose(id);
    this.work();
  },

  async work() {
    this.draw();
    this.remember();
    const turn = this.turns.find(({ stage }) => stage in UNDER_WAY);
    if (!turn || this.asking) return;
    const { signal } = (this.asking = new AbortController());
    const history = turn.earlier.map((place) => this.turns[place]).filter(({ answer }) => answer);
    const { subject, question, question_id } = turn;
    const asked = { subject, question, question_id, history: history.map((one) => [one.question, one.answer]) };
    try {
      await server.follow("ask", asked, signal, (news) => this.take(turn, news));
    } catch (error) {
      if (!signal.aborted) Object.assign(turn, { stage: "failed", error: error.message });
    }
    const field = $("#question textarea");
    if (turn.stage === "failed" && question_id === null && !field.value) field.value = question;
    this.asking = null;
    this.work();
  },

  take(turn, news) {
    for (const { saved, drawings, more_reasoning = "", ...changes } of news) {
      Object.assign(turn, changes);
      turn.reasoning += more_reasoning;
      if (saved) saves.learn(turn.label.key, saved.label, saved.time);
      if (drawings !== undefined) this.host.drawUnder(drawings);
    }
    this.draw();
  },

  stop() {
    for (const turn of this.turns) if (turn.stage in UNDER_WAY) turn.stage = "stopped";
    this.asking?.abort();
    this.draw();
  },

  remember() {
    memory.set("chats", [...this.kept]);
  },

  // The questions of the chats that a reload brought back.
  get keys() {
    return [...this.kept.values()].flat().flatMap(({ label }) => (label ? [label.key] : []));
  },

  draw() {
    const busy = this.turns.some(({ stage }) => stage in UNDER_WAY);
    [$("#ask").hidden, $("#stop").hidden] = [busy, !busy];
    turnViews.draw($("#chat > div"), this.turns);
  },
};

saves.watchers.push(() => chat.draw());

Object.assign(actions, {
  ask: () => chat.askTyped(),
  askOwn: (id) => chat.askOwn(id),
  stop: () => chat.stop(),
  newChat() {
    chat.stop();
    chat.turns.length = 0;
    chat.work();
  },
});
