// Saves wait here, in order and through a reload, until the server says that the file holds them.
// A save is {subject, question_id, question, answer, source}, with the `key` of its question where that is known.
const saves = {
  queue: memory.get("queue") ?? [],
  refused: memory.get("refused") ?? [],
  known: new Map(),
  sending: false,

  // `time` is the server's, so that a slow reply cannot undo what a later one said.
  learn(key, label, time) {
    const name = JSON.stringify(key);
    if (!(this.known.get(name)?.time > time)) this.known.set(name, { label, time });
  },

  // A question's answer as it will be once the queue is through.
  label(key) {
    const waiting = this.queue.findLast((save) => same(save.key, key));
    if (!waiting) return this.known.get(JSON.stringify(key))?.label ?? null;
    return waiting.answer === null ? null : { answer: waiting.answer, source: waiting.source, waiting: true };
  },

  word: (label) => (label.waiting ? "Saving…" : label.source === "model" ? "Accepted" : "Corrected"),

  // `said` holds the models' answers that were on screen. Returns null if there is nothing to save.
  add(save, said) {
    const plain = (answer) => answer.replace(/\r\n?/g, "\n").trim();
    if (!save.question.trim() || !plain(save.answer)) {
      notices.say(`The ${save.question.trim() ? "answer" : "question"} is empty; write one to save.`);
      return null;
    }
    const source = said.map(plain).includes(plain(save.answer)) ? "model" : "user";
    return this.push({ ...save, source, before: this.label(save.key) });
  },

  undo(save) {
    const undoing = { ...save, answer: null, ...save.before, undoes: true };
    if (!this.refused.includes(save)) return this.push((save.undoneBy = undoing));
    this.refused = this.refused.filter((other) => other !== save);
    this.changed();
  },

  push(save) {
    this.refused = this.refused.filter((other) => !(save.key && same(other.key, save.key)));
    this.queue.push(save);
    this.changed();
    this.send();
    return save;
  },

  async send() {
    if (this.sending) return;
    this.sending = true;
    while (this.queue.length) {
      // An undo waits for the reply to its save, which says what the file held before.
      const undo = this.queue.findIndex((save, place) => place && save.undoes);
      const changes = this.queue.slice(0, undo < 0 ? undefined : undo);
      const read = async (reply, again) => ({ ...(await reply.json()), again });
      const reply = await server.call("save", { changes }, { read }).catch(({ message }) => ({
        results: changes.map(() => ({ error: message })),
      }));
      this.queue.splice(0, changes.length);
      changes.forEach((save, place) => this.settle(save, reply.results[place], reply));
      if (reply.progress) review.drawProgress(reply.progress);
      this.changed();
    }
    this.sending = false;
  },

  settle(save, { error, key, before }, reply) {
    if (error) return this.refused.push(Object.assign(save, { error }));
    // A second try may find its own first in the file.
    if (!reply.again) save.before = before;
    if (save.undoneBy) Object.assign(save.undoneBy, { answer: null }, save.before);
    this.learn(key, save.answer === null ? null : { answer: save.answer.trim(), source: save.source }, reply.time);
    if (!save.key) notices.say(`Saved the answer to “${save.question}”.`, "leo-good");
  },

  async drained() {
    while (this.queue.length) await sleep(0.2);
  },

  changed() {
    memory.set("queue", this.queue);
    memory.set("refused", this.refused);
    this.drawNotices();
    review.draw();
    chat.draw();
  },

  drawNotices() {
    const line = (save) => `<p>${text(save.question)} ${save.answer === null ? "(undone)" : `<q>${text(save.answer)}</q>`}</p>`;
    const waiting = this.queue.length ? `<p>Not saved yet, but kept:</p>${this.queue.map(line).join("")}` : "";
    notices.show("link", server.trouble && server.trouble + waiting, "leo-unsure");
    const refused = this.refused.map((save) => `${line(save)}<p class="leo-quiet">${text(save.error)}</p>`).join("");
    const buttons = `<button class="leo-link" data-do="saveAgain">Try again</button>
      <button class="leo-link" data-do="discardSaves">Discard</button>`;
    notices.show("refused", refused && `<b>Not saved.</b>${refused}${buttons}`);
  },
};

Object.assign(actions, {
  saveAgain: () => saves.refused.splice(0).forEach((save) => saves.push(save)),
  discardSaves() {
    saves.refused = [];
    saves.changed();
  },
});

addEventListener("beforeunload", (leaving) => {
  if (saves.queue.length || saves.refused.length) leaving.preventDefault();
});
