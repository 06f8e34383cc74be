// The Review tab. The page holds the rows around the open one, so a key acts at once, and on what is on screen.
const ROWS_A_PAGE = 50;
const ROWS_IN_HAND = 60;

const review = {
  filters: { show: "", filter: "", order: "" },
  started: false,
  reading: false,
  wanted: null,
  rows: [],
  before: 0, // How many of the list's rows come before those in hand, and after them.
  after: 0,
  row: null,
  history: [],
  touches: 0,
  fetching: false,
  filled: "",

  get field() {
    return $("#review-answer textarea");
  },

  // The name of the open row's draft.
  get draft() {
    return JSON.stringify(this.row?.key);
  },

  start({ scene, question } = {}) {
    this.started = true;
    this.load(scene && [scene, question]);
  },

  // While rows are still being read, a visitor who has done nothing is kept on the first, or taken to the linked one.
  reload() {
    if (this.started) this.load(this.row && (this.touches || !this.reading) ? this.row.key : this.wanted);
  },

  filter(changes) {
    if (same({ ...this.filters, ...changes }, this.filters)) return;
    Object.assign(this.filters, changes);
    address.write();
    if (this.started) this.load();
  },

  async fetch(key, before, after) {
    this.fetching = true;
    const [scene, question] = key ?? [];
    const reply = await server.latest("rows", "rows", { ...this.filters, scene, question, before, after });
    if (!reply) return null;
    this.fetching = false;
    if (reply.error) return notices.say(reply.error);
    for (const row of reply.rows) {
      row.player = reply.players[row.key[0]];
      saves.learn(row.key, row.saved, reply.time);
    }
    this.drawFrame(reply);
    return reply;
  },

  // What lies around the rows, which is known only once they are read.
  drawFrame({ empty, reading, shows, orders, notes, head, keys, verdicts }) {
    this.reading = reading;
    document.body.classList.toggle("leo-no-review", empty);
    Object.assign(address.defaults, { show: shows.offered[0], order: orders.offered[0] });
    const radios = shows.offered.map((name) => `<label><input type="radio" name="show" value="${name}">${name}</label>`);
    draw($("#show .leo-slot"), `<div class="leo-radios" role="radiogroup" aria-label="Show">${radios.join("")}</div>`);
    const options = orders.offered.map((name) => `<option>${name}</option>`);
    draw($("#order .leo-slot"), `<select aria-label="Order" ${options.length > 1 ? "" : "hidden"}>${options.join("")}</select>`);
    $(`#show [value="${shows.chosen}"]`).checked = true;
    $("#order select").value = orders.chosen;
    draw($("#review-notes"), notes);
    draw($(".leo-rows thead tr"), head);
    draw($("#review-item .leo-keys"), keys);
    draw($("#verdicts"), verdicts);
    draw($(".leo-rows > .leo-empty"), reading ? "Reading the answers…" : "No row passes these filters.");
  },

  // Lists the rows afresh, on a question or else from the top. A row that is being worked on is never taken away.
  async load(key) {
    const touches = this.touches;
    this.wanted = key;
    const reply = await this.fetch(key, ROWS_IN_HAND, ROWS_IN_HAND);
    if (!reply) return;
    const held = this.row && (touches !== this.touches || document.activeElement === this.field);
    const wanted = held ? this.row.key : key;
    const row = wanted && reply.rows.find(({ key }) => key[0] === wanted[0] && (wanted[1] ?? key[1]) === key[1]);
    if (!row && !same(wanted, key)) return this.load(wanted);
    // A restarted dashboard may have other rows, which wait until the typing is over.
    if (document.activeElement === this.field && !this.isOpen(row)) {
      return this.field.addEventListener("blur", () => setTimeout(() => this.reload()), { once: true });
    }
    if (!row && wanted && reply.reading && this.touches) return this.draw(); // It may be further on in the file.
    if (!row && key?.[1] && !reply.reading) notices.say(`These answers have no question “${key[1]}” of the scene “${key[0]}”.`);
    Object.assign(this, { rows: reply.rows, before: reply.before, after: reply.after });
    this.open(row || this.rows[0] || null);
  },

  async fetchMore() {
    const place = this.rows.indexOf(this.row);
    const forwards = this.after > 0 && this.rows.length - place <= ROWS_IN_HAND;
    if (this.fetching || !(forwards || (this.before > 0 && place < ROWS_IN_HAND))) return;
    const edge = this.rows.at(forwards ? -1 : 0);
    const reply = await this.fetch(edge.key, forwards ? 0 : ROWS_IN_HAND, forwards ? ROWS_IN_HAND : 0);
    if (!reply) return;
    const more = reply.rows.filter((row) => !same(row.key, edge.key));
    if (forwards) Object.assign(this, { rows: [...this.rows, ...more], after: reply.after });
    else Object.assign(this, { rows: [...more, ...this.rows], before: reply.before });
    this.draw();
    this.fetchMore();
  },

  isOpen(row) {
    return same(...[this.row, row].map((one) => one && [one.subject, one.key, one.question]));
  },

  open(row) {
    const stays = this.isOpen(row);
    this.row = row;
    if (!stays) {
      this.field.blur();
      this.filled = "";
      this.field.value = drafts.all.get(this.draft)?.answer ?? "";
      drafts.shownIn("review", this.draft);
    }
    this.draw();
    reveal($(".leo-rows"), $('.leo-rows [aria-current="true"]'), 34);
    address.write();
    this.fetchMore();
    clearTimeout(this.warming);
    this.warming = setTimeout(() => this.warm(), 100);
  },

  warm() {
    const coming = this.rows.slice(this.rows.indexOf(this.row) + 1);
    const players = new Set(coming.map((row) => row.player).filter((html) => html !== this.row.player));
    [...players].slice(0, 2).forEach((html, place) => player.warm(html, place === 0));
    if (coming.length) player.warm(coming[0].drawings);
  },

  step(count) {
    const place = this.rows.indexOf(this.row) + count;
    const row = this.rows[Math.max(0, Math.min(place, this.rows.length - 1))];
    if (row === this.row && (count > 0 ? this.after : this.before)) notices.say("The next rows have not come yet.");
    this.open(row ?? null);
  },

  // A label that a person wrote stays a person's when it is accepted again.
  saveOf(answer) {
    const { subject, key, question, answers, taken_in } = this.row;
    return { subject, key, question_id: key[1], question, answer, said: taken_in?.source === "user" ? [] : answers };
  },

  label(row) {
    return saves.label(row.key) ?? row.taken_in;
  },

  typed() {
    const { value } = this.field;
    if (value.trim() && value !== this.filled) drafts.keep(this.draft, this.saveOf(value));
    else drafts.take(this.draft);
  },

  // With no answer, what the field holds. Accepting another leaves what was typed as a draft.
  save(answer) {
    if (!this.row) return;
    const draft = drafts.all.get(this.draft);
    const save = saves.add(answer === undefined ? (draft ?? this.saveOf(this.field.value)) : this.saveOf(answer));
    if (!save) return;
    this.history.push(save);
    // Leaving the field gives the keys back to the rows.
    document.activeElement.blur();
    if (answer === undefined || !draft) {
      drafts.take(this.draft);
      this.field.value = this.filled = "";
    }
    if (this.row === this.rows.at(-1) && !this.after) notices.say("That was the last row of this list.", "leo-good");
    this.step(1);
  },

  undo() {
    const save = this.history.pop();
    if (!save) return;
    saves.undo(save);
    const row = this.rows.find(({ key }) => same(key, save.key));
    if (row) this.open(row);
    else this.load(save.key);
  },

  draw() {
    if (!this.started) return;
    this.drawTable();
    const { row, field } = this;
    player.show($("#review-player .leo-slot"), row?.player ?? '<p class="leo-empty">A row’s scene plays here.</p>', row?.drawings);
    draw($(".leo-item"), row?.item ?? "");
    if (!row) return;
    const label = this.label(row);
    draw($(".leo-item [data-mark]"), label ? `<h4 class="leo-saved">${saves.word(label)}</h4><p>${text(label.answer)}</p>` : "");
    // No reply changes a text that is being written.
    if (document.activeElement !== field && field.value === this.filled) {
      field.value = label?.answer ?? row.answers.find(Boolean) ?? "";
      this.filled = field.value;
    }
    for (const button of $$('[data-do="accept"]')) button.disabled = !row.answers[button.dataset.value];
    $('#review [data-key="p"]').disabled = row === this.rows[0] && !this.before;
    $('#review [data-key="n"]').disabled = row === this.rows.at(-1) && !this.after;
    $('#review [data-key="u"]').disabled = !this.history.length;
  },

  drawTable() {
    const place = this.before + Math.max(0, this.rows.indexOf(this.row));
    const [start, total] = [place - (place % ROWS_A_PAGE), this.before + this.rows.length + this.after];
    const rows = this.rows.slice(Math.max(0, start - this.before), start + ROWS_A_PAGE - this.before);
    drawEach($(".leo-rows tbody"), "tr", rows.map((row) => row.cells)).forEach((line, number) => {
      const label = this.label(rows[number]);
      Object.assign(line.dataset, { go: "openRow", value: JSON.stringify(rows[number].key) });
      line.ariaCurrent = rows[number] === this.row;
      draw(line.querySelector("[data-mark]"), label ? `<b class="leo-saved">${saves.word(label)}</b>` : "");
    });
    $(".leo-rows > .leo-empty").hidden = total > 0;
    drawPager($("#review-table .leo-pager"), start, Math.min(start + ROWS_A_PAGE, total), total);
  },
};

saves.watchers.push(() => review.draw());

document.addEventListener("input", ({ target }) => {
  if (target === review.field && review.row) review.typed();
  if (target.matches("#show input")) review.filter({ show: target.value });
  if (!target.matches("#order select")) return;
  review.filter({ order: target.value });
  target.blur(); // Or the keys would choose among the orders.
});

Object.assign(actions, {
  openRow(key) {
    review.open(review.rows.find((row) => JSON.stringify(row.key) === key));
    // A row of the scene that is already open leaves the player as it is, so it is started by hand.
    $("#review-player video")?.load();
    bringIntoSight($("#review-stage"));
  },
  step: (count) => review.step(Number(count)),
  turnRows: (count) => review.step(count * ROWS_A_PAGE - ((review.before + review.rows.indexOf(review.row)) % ROWS_A_PAGE)),
  accept: (column) => review.save(review.row.answers[column]),
  saveRow: () => review.save(),
  undoRow: () => review.undo(),
  correct() {
    review.field.focus();
    review.field.select();
  },
});
