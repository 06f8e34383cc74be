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
  modelError: "",
  asking: null,
  correcting: null,
  savesOf: new WeakMap(),

  open(subject) {
    const name = JSON.stringify(subject);
    if (this.turns === this.kept.get(name)) return;
    this.stop();
    this.closeEditor();
    this.turns = this.kept.get(name) ?? [];
    this.kept.delete(name);
    this.kept = new Map([...this.kept, [name, this.turns]].slice(-KEPT_CHATS));
    this.stop(); // A reload may have cut a turn short.
  },

  // `earlier` holds the places of the turns that it follows.
  add(subject, question, earlier, question_id = null) {
    return this.turns.push({ subject, question, question_id, earlier, stage: "queued", answer: "" }) - 1;
  },

  // A typed question sees every earlier turn that was about the same frames.
  askTyped() {
    const field = $("#question textarea");
    const [subject, question] = [replay.shown(), field.value.trim()];
    if (!subject || !question) return;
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
    const turn = this.turns.find(({ stage }) => stage in UNDER_WAY);
    if (!turn || this.asking) return this.remember();
    const { signal } = (this.asking = new AbortController());
    const history = turn.earlier.map((place) => this.turns[place]).filter(({ answer }) => answer);
    const { subject, question, question_id } = turn;
    const asked = { subject, question, question_id, history: history.map((one) => [one.question, one.answer]) };
    this.remember();
    try {
      await server.call("ask", asked, { signal, read: (reply) => this.read(turn, reply, signal) });
    } catch (error) {
      if (!signal.aborted) Object.assign(turn, { stage: "failed", error: error.message });
    }
    const field = $("#question textarea");
    if (turn.stage === "failed" && question_id === null && !field.value) field.value = question;
    this.asking = null;
    this.work();
  },

  // The reply is a line of JSON for each change to the turn.
  async read(turn, reply, signal) {
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ""; turn.stage in UNDER_WAY; ) {
      const { value, done } = await reader.read();
      if (done || signal.aborted) throw new Error("The reply broke off.");
      const lines = (rest + value).split("\n");
      rest = lines.pop();
      for (const { saved, tagged, ...news } of lines.map((line) => JSON.parse(line))) {
        Object.assign(turn, news);
        if (saved) saves.learn(turn.label.key, saved.label, saved.time);
        if (tagged !== undefined) replay.tag(tagged);
      }
      this.draw();
    }
  },

  stop() {
    for (const turn of this.turns) if (turn.stage in UNDER_WAY) turn.stage = "stopped";
    this.asking?.abort();
    this.draw();
  },

  remember() {
    memory.set("chats", [...this.kept]);
  },

  // An answer to a turn's question or, with no turn or in other words, to the question that has these words.
  save(turn, question, answer) {
    const subject = turn?.subject ?? replay.shown();
    if (!subject) return null;
    if (!turn?.label || question.trim() !== turn.question.replace(/\r\n?/g, "\n").trim()) {
      return saves.add({ subject, question, answer }, []);
    }
    const { key } = turn.label;
    const save = saves.add({ subject, key, question_id: key[1], question: turn.label.question, answer }, [turn.answer]);
    if (save) this.savesOf.set(turn, save);
    this.draw();
    return save;
  },

  openEditor(turn) {
    this.correcting = turn;
    $("#editor").hidden = false;
    const [question, answer] = $$("#editor textarea");
    question.value = turn?.question ?? "";
    answer.value = (turn?.label && saves.label(turn.label.key)?.answer) ?? turn?.answer ?? "";
    (turn ? answer : question).focus();
    (turn ? answer : question).select();
  },

  closeEditor() {
    $("#editor").hidden = true;
    this.correcting = null;
  },

  draw() {
    const busy = this.turns.some(({ stage }) => stage in UNDER_WAY);
    [$("#ask").hidden, $("#stop").hidden] = [busy, !busy];
    const turns = this.turns.map((turn, place) => this.turnHtml(turn, place));
    drawEach($("#chat > div"), "div", turns.length ? turns : [this.welcomeHtml()]);
  },

  welcomeHtml() {
    const [title, more] = this.modelError
      ? ["The model could not be loaded", `${problem(this.modelError)}Scenes can still be browsed and reviewed.`]
      : replay.subject?.upload
        ? ["Ask about this moment", "Move the playhead, then type a question. The model is shown what leads up to it."]
        : ["Ask about this scene", "It is encoded once, for the first question, so the later ones are quick."];
    return `<div class="leo-empty"><b>${title}</b>${more}</div>`;
  },

  turnHtml(turn, place) {
    const { at } = turn.subject;
    const moved = at !== undefined && at !== this.turns[place - 1]?.subject.at;
    const clock = `${Math.floor(at / 60)}:${(at % 60).toFixed(1).padStart(4, "0")}`.replace(/\.0$/, "");
    return `${moved ? `<p class="leo-moment">At ${clock}</p>` : ""}
      <article class="leo-turn" data-stage="${turn.stage}">
        <p class="leo-asked">${text(turn.question)}</p>
        ${turn.error ? problem(turn.error) : this.replyHtml(turn, place)}
      </article>`;
  },

  replyHtml(turn, place) {
    const { verdict, references = [] } = turn;
    const judged = verdict && `<span class="leo-verdict ${verdict.correct ? "leo-good" : "leo-bad"}" title="${text(verdict.by)}">${
      verdict.correct ? "Right" : "Wrong"}${verdict.probability === null ? "" : ` · ${verdict.probability.toFixed(2)}`}</span>`;
    const notes = [
      turn.cut_short && "Cut short by --max-new-tokens",
      turn.refused ? "The model declined to answer" : turn.stage === "done" && !turn.answer && "An empty answer",
      turn.note,
    ];
    const paragraphs = (texts, kind = "") => texts.filter(Boolean).map((one) => `<p class="${kind}">${text(one)}</p>`).join("");
    const heading = references.length > 1 ? "References" : "Reference";
    return `<div class="leo-reply">
      <div class="leo-pair">
        <div><h4>Model ${judged ?? ""}</h4><p class="leo-answer">${text(turn.answer)}</p>${paragraphs(notes, "leo-quiet")}</div>
        ${references.length ? `<div class="leo-references"><h4>${heading}</h4>${paragraphs(references)}</div>` : ""}
      </div>
      <footer>${this.footerHtml(turn, place)}</footer>
    </div>`;
  },

  footerHtml(turn, place) {
    if (turn.stage in UNDER_WAY) return `<span class="leo-working">${UNDER_WAY[turn.stage]}</span>`;
    const seconds = (time) => `${time.toFixed(time < 1 ? 2 : 1)} s`;
    const times = turn.stage !== "done" ? ["Stopped"] : [
      seconds(turn.total_time),
      turn.first_token_time && `first token ${seconds(turn.first_token_time)}`,
      turn.encode_time === null ? "scene cached" : `encoding ${seconds(turn.encode_time)}`,
    ];
    const label = turn.label && saves.label(turn.label.key);
    const button = (action, name) => `<button data-do="${action}" data-value="${place}">${name}</button>`;
    const parts = [
      label && `<b class="leo-saved" title="${text(label.answer)}">${saves.word(label)}</b>`,
      this.savesOf.has(turn) && button("undoTurn", "Undo"),
      turn.stage === "done" && turn.answer && label?.answer !== turn.answer.trim() && button("acceptTurn", "Accept"),
      button("correctTurn", "Correct"),
    ];
    return `<span class="leo-time">${times.filter(Boolean).join(" · ")}</span>
      <span class="leo-actions">${parts.filter(Boolean).join("")}</span>`;
  },
};

Object.assign(actions, {
  ask: () => chat.askTyped(),
  askOwn: (id) => chat.askOwn(id),
  stop: () => chat.stop(),
  newChat() {
    chat.stop();
    chat.turns.length = 0;
    chat.work();
  },
  addLabel: () => chat.openEditor(null),
  closeEditor: () => chat.closeEditor(),
  correctTurn: (place) => chat.openEditor(chat.turns[place]),
  acceptTurn: (place) => chat.save(chat.turns[place], chat.turns[place].question, chat.turns[place].answer),
  undoTurn(place) {
    const save = chat.savesOf.get(chat.turns[place]);
    chat.savesOf.delete(chat.turns[place]);
    saves.undo(save);
  },
  saveLabel() {
    const [question, answer] = $$("#editor textarea").map((field) => field.value);
    if (!$("#editor").hidden && chat.save(chat.correcting, question, answer)) chat.closeEditor();
  },
});
