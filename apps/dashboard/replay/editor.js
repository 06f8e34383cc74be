// Saving from the chat: a turn's answer as it is, a correction, or a label of one's own.
const editor = {
  turn: null,
  draft: null,
  savesOf: new WeakMap(),

  get isOpen() {
    return this.draft !== null;
  },

  // An answer to a turn's question or, with no turn or in other words, to the question that has these words.
  saveFor(turn, question, answer) {
    const subject = turn?.subject ?? chat.host.shown();
    if (!turn?.label || question.trim() !== turn.question.replace(/\r\n?/g, "\n").trim()) return { subject, question, answer };
    const { key } = turn.label;
    return { subject, key, question_id: key[1], question: turn.label.question, answer, said: [turn.answer] };
  },

  typed() {
    return this.saveFor(this.turn, ...$$("#editor textarea").map((field) => field.value));
  },

  send(turn, wanted) {
    const save = saves.add(wanted);
    if (save?.key) this.savesOf.set(turn, save);
    chat.draw();
    return save;
  },

  open(turn) {
    if (!turn && !chat.host.subject) return notices.say("Nothing is open to label.");
    this.turn = turn;
    drafts.shownIn("editor", (this.draft = token()));
    $("#editor").hidden = false;
    const [question, answer] = $$("#editor textarea");
    question.value = turn?.question ?? "";
    answer.value = (turn?.label && saves.label(turn.label.key)?.answer) ?? turn?.answer ?? "";
    this.seen = turn?.label ? (saves.label(turn.label.key)?.answer ?? null) : null;
    (turn ? answer : question).focus();
    (turn ? answer : question).select();
  },

  // What was typed stays as a draft.
  close() {
    $("#editor").hidden = true;
    this.turn = null;
    drafts.shownIn("editor", (this.draft = null));
  },

  cancel() {
    drafts.take(this.draft);
    this.close();
  },
};

document.addEventListener("input", ({ target }) => target.closest("#editor") && drafts.keep(editor.draft, editor.typed()));

Object.assign(actions, {
  addLabel: () => editor.open(null),
  cancelLabel: () => editor.cancel(),
  correctTurn: (place) => editor.open(chat.turns[place]),
  acceptTurn(place) {
    const turn = chat.turns[place];
    editor.send(turn, editor.saveFor(turn, turn.question, turn.answer));
  },
  undoTurn(place) {
    const save = editor.savesOf.get(chat.turns[place]);
    editor.savesOf.delete(chat.turns[place]);
    saves.undo(save);
  },
  saveLabel() {
    const seen = drafts.all.has(editor.draft) ? drafts.all.get(editor.draft).seen : editor.seen;
    if (editor.isOpen && editor.send(editor.turn, { ...editor.typed(), seen })) editor.cancel();
  },
});
