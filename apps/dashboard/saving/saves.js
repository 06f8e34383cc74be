// Saves wait here, in order and through a reload, until the server says that the file holds them.
// A save is {subject, question_id, question, answer}, with the `key` of its question where that is known.
const GLANCE = 700; // Milliseconds in which nobody can have read what came on screen.

const saves = {
  queue: memory.get("queue") ?? [],
  refused: memory.get("refused") ?? [],
  conflicts: memory.get("conflicts") ?? [],
  known: new Map(),
  sending: false,
  user: null,
  watchers: [],

  // `time` is the server's, so that a slow reply cannot undo what a later one said. True if it is news.
  learn(key, label, time, own = false) {
    const name = JSON.stringify(key);
    const old = this.known.get(name);
    if (old?.time > time) {
      // Another reply overtook this save's, while the save was still what the screen showed.
      if (own) old.change = { at: performance.now(), from: label };
      return false;
    }
    const news = !same(old?.label ?? null, label);
    const change = news && old && !own ? { at: performance.now(), from: old.label } : own ? null : old?.change;
    this.known.set(name, { label, time, change });
    return news;
  },

  // A question's answer as it will be once the queue is through.
  label(key) {
    const waiting = key && this.queue.findLast((save) => same(save.key, key));
    if (!waiting) return this.known.get(JSON.stringify(key))?.label ?? null;
    return waiting.answer === null ? null : { answer: waiting.answer, source: waiting.source, waiting: true };
  },

  // The saved answer that someone who decides now has seen.
  seen(key) {
    const [label, change] = [this.label(key), this.known.get(JSON.stringify(key))?.change];
    return (!label?.waiting && performance.now() - change?.at < GLANCE ? change.from : label)?.answer ?? null;
  },

  by: (label) => (label.reviewer && label.reviewer !== saves.user ? ` by ${text(label.reviewer)}` : ""),
  word: (label) => (label.waiting ? "Saving…" : `${label.source === "model" ? "Accepted" : "Corrected"}${saves.by(label)}`),

  // `said` holds the models' answers that were on screen. Returns null if there is nothing to save.
  add({ said = [], ...save }) {
    const plain = (answer) => answer.replace(/\r\n?/g, "\n").trim();
    if (!save.question.trim() || !plain(save.answer)) {
      notices.say(`The ${save.question.trim() ? "answer" : "question"} is empty; write one to save.`);
      return null;
    }
    const source = said.map(plain).includes(plain(save.answer)) ? "model" : "user";
    return this.push({ seen: this.seen(save.key), ...save, source, before: this.label(save.key), token: token() });
  },

  undo(save) {
    if (this.forget((other) => other.token === save.token)) return this.changed();
    const { answer = null, source } = save.before ?? {};
    this.push({ ...save, answer, source, seen: save.answer, undoes: save.token, token: token() });
  },

  // Takes saves that went wrong off their lists. True if there were any.
  forget(matches) {
    const count = this.refused.length + this.conflicts.length;
    this.refused = this.refused.filter((save) => !matches(save));
    this.conflicts = this.conflicts.filter((save) => !matches(save));
    return this.refused.length + this.conflicts.length < count;
  },

  push(save) {
    if (save.key && !save.undoes) this.forget((other) => same(other.key, save.key));
    this.queue.push(save);
    drafts.follow(save);
    this.changed();
    this.send();
    return save;
  },

  async send() {
    if (this.sending) return;
    this.sending = true;
    while (this.queue.length) {
      const changes = [...this.queue];
      const reply = await server.call("save", { changes }).catch(({ message }) => ({
        results: changes.map(() => ({ error: message })),
      }));
      this.queue.splice(0, changes.length);
      changes.forEach((save, place) => this.settle(save, reply.results[place], reply.time));
      if (reply.progress) this.drawProgress(reply.progress);
      this.changed();
    }
    this.sending = false;
  },

  settle(save, { error, conflict, key, label }, time) {
    if (key) this.learn(key, label, time, true);
    if (save.undoes && this.forget((other) => other.token === save.undoes)) return;
    if (error) this.refused.push(Object.assign(save, { error }));
    else if (conflict && save.undoes) notices.say(`Not undone: the answer to “${save.question}” has been changed since${label?.reviewer ? `, by ${label.reviewer}` : ""}.`);
    else if (conflict) this.conflicts = [...this.conflicts.filter((other) => !same(other.key, key)), Object.assign(save, { key, theirs: label })];
    else if (!save.key) notices.say(`Saved the answer to “${save.question}”.`, "leo-good");
  },

  get unsaved() {
    return [...this.queue, ...this.refused, ...this.conflicts, ...drafts.all.values()];
  },

  changed() {
    for (const list of ["queue", "refused", "conflicts"]) memory.set(list, this[list]);
    this.drawNotices();
    for (const watcher of this.watchers) watcher();
  },

  drawProgress(html) {
    for (const place of $$(".leo-destination")) draw(place, html);
  },

  line: (save) => `<p>${text(save.question)} ${save.answer === null ? "(undone)" : `<q>${text(save.answer)}</q>`}</p>`,
  button: (action, name, value = "") => `<button class="leo-link" data-do="${action}" data-value="${text(value)}">${name}</button>`,

  drawNotices() {
    const { line, button } = this;
    const waiting = this.queue.length ? `<p>Not saved yet, but kept:</p>${this.queue.map(line).join("")}` : "";
    notices.show("link", server.trouble && server.trouble + waiting, "leo-unsure");
    const refused = this.refused.map((save) => `${line(save)}<p class="leo-quiet">${text(save.error)}</p>`).join("");
    notices.show("refused", refused && `<b>Not saved.</b>${refused}${button("saveAgain", "Try again")}${button("discardSaves", "Discard")}`);
    const conflicts = this.conflicts.map(({ question, answer, theirs, token }) => `<p>${text(question)}</p>
      <div class="leo-choice">
        <span>${text(theirs.reviewer ?? "Theirs")}</span><q>${text(theirs.answer)}</q>${button("keepTheirs", "Keep theirs", token)}
        <span>Yours</span><q>${text(answer)}</q>${button("saveMine", "Save mine", token)}
      </div>`).join("");
    notices.show("conflicts", conflicts && `<b>Someone else saved another answer first.</b>${conflicts}`, "leo-unsure");
  },
};

Object.assign(actions, {
  saveAgain: () => saves.refused.splice(0).forEach((save) => saves.push(save)),
  discardSaves() {
    saves.refused = [];
    saves.changed();
  },
  keepTheirs(chosen) {
    saves.forget((save) => save.token === chosen);
    saves.changed();
  },
  saveMine(chosen) {
    const save = saves.conflicts.find((other) => other.token === chosen);
    saves.push(Object.assign(save, { seen: save.theirs.answer, before: save.theirs }));
  },
  // A reload keeps the address and all that is not saved yet, so the browser need not ask.
  logIn() {
    saves.leaving = true;
    location.reload();
  },
});

addEventListener("beforeunload", (leaving) => {
  if (saves.unsaved.length && !saves.leaving) leaving.preventDefault();
});
