// What has been typed and not saved. A draft is a save that waits for its writer, and is listed once its field has gone.
const drafts = {
  all: new Map(memory.get("drafts")),
  inFields: {},

  // A draft replaces the answer that was on screen when the typing began.
  keep(name, save) {
    const seen = this.all.has(name) ? this.all.get(name).seen : (saves.label(save.key)?.answer ?? null);
    this.all.set(name, { ...save, seen });
    this.changed();
  },

  take(name) {
    const draft = this.all.get(name);
    if (this.all.delete(name)) this.changed();
    return draft;
  },

  // One's own later save is no surprise.
  follow({ key, answer }) {
    for (const draft of this.all.values()) if (key && same(draft.key, key)) draft.seen = answer;
    this.changed();
  },

  // Says which draft a field now holds, if any.
  shownIn(field, name) {
    this.inFields[field] = name;
    this.changed();
  },

  changed() {
    memory.set("drafts", [...this.all]);
    const left = [...this.all].filter(([name]) => !Object.values(this.inFields).includes(name));
    const lines = left.map(([name, draft]) =>
      `${saves.line(draft)}${saves.button("saveDraft", "Save", name)}${saves.button("discardDraft", "Discard", name)}`);
    notices.show("drafts", lines.length && `<b>Typed, but not saved.</b>${lines.join("")}`, "leo-unsure");
  },
};

Object.assign(actions, {
  saveDraft(name) {
    if (saves.add(drafts.all.get(name))) actions.discardDraft(name);
  },
  discardDraft(name) {
    drafts.take(name);
    saves.changed();
  },
});
