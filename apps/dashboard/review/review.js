// The Review tab. The page holds the rows around the open one, so a key acts at once, and on what is on screen.
const ROWS_A_PAGE = 50;
const ROWS_IN_HAND = 60;

const review = {
  filters: {},
  started: false,
  wanted: null,
  progress: "",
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

  async start({ scene, question } = {}) {
    await mounted(".leo-rows", "#review-player .leo-slot", "#review-answer");
    this.started = true;
    this.load(scene && [scene, question]);
  },

  reload() {
    if (this.started) this.load(this.row?.key ?? this.wanted);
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
    draw($("#verdicts"), reply.verdicts);
    return reply;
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
    if (!row && key?.[1]) notices.say(`These answers have no question “${key[1]}” of the scene “${key[0]}”.`);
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
    if (!this.isOpen(row)) {
      this.field.blur();
      this.field.value = this.filled = "";
      $(".leo-item").scrollTo(0, 0);
    }
    this.row = row;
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
    if (coming.length) player.warm(coming[0].tagged);
  },

  step(count) {
    const place = this.rows.indexOf(this.row) + count;
    const row = this.rows[Math.max(0, Math.min(place, this.rows.length - 1))];
    if (row === this.row && (count > 0 ? this.after : this.before)) notices.say("The next rows have not come yet.");
    this.open(row ?? null);
  },

  save(answer) {
    if (!this.row) return;
    const { subject, key, question, answers } = this.row;
    const save = saves.add({ subject, key, question_id: key[1], question, answer }, answers);
    if (!save) return;
    this.history.push(save);
    // Leaving the field gives the keys back to the rows.
    document.activeElement.blur();
    this.field.value = this.filled = "";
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

  drawProgress(html) {
    this.progress = html;
    if (this.started) draw($(".leo-destination"), html);
  },

  draw() {
    if (!this.started) return;
    this.drawProgress(this.progress);
    this.drawTable();
    const { row, field } = this;
    player.show($("#review-player .leo-slot"), row?.player ?? '<p class="leo-empty">A row’s scene plays here.</p>', row?.tagged);
    draw($(".leo-item"), row?.item ?? "");
    if (!row) return;
    const label = saves.label(row.key);
    draw($(".leo-item [data-mark]"), label ? `<h4 class="leo-saved">${saves.word(label)}</h4><p>${text(label.answer)}</p>` : "");
    // No reply changes a text that is being written.
    if (document.activeElement !== field && field.value === this.filled) {
      field.value = label?.answer ?? row.answers.find(Boolean) ?? "";
      this.filled = field.value;
    }
    for (const button of $$('[data-do="accept"]')) button.disabled = !row.answers[button.dataset.value];
    $('[data-key="p"]').disabled = row === this.rows[0] && !this.before;
    $('[data-key="n"]').disabled = row === this.rows.at(-1) && !this.after;
    $('[data-key="u"]').disabled = !this.history.length;
  },

  drawTable() {
    const place = this.before + Math.max(0, this.rows.indexOf(this.row));
    const [start, total] = [place - (place % ROWS_A_PAGE), this.before + this.rows.length + this.after];
    const rows = this.rows.slice(Math.max(0, start - this.before), start + ROWS_A_PAGE - this.before);
    drawEach($(".leo-rows tbody"), "tr", rows.map((row) => row.cells)).forEach((line, number) => {
      const label = saves.label(rows[number].key);
      Object.assign(line.dataset, { go: "openRow", value: JSON.stringify(rows[number].key) });
      line.ariaCurrent = rows[number] === this.row;
      draw(line.querySelector("[data-mark]"), label ? `<b class="leo-saved">${saves.word(label)}</b>` : "");
    });
    $(".leo-rows > .leo-empty").hidden = total > 0 || !$("#verdicts").drawn;
    drawPager($("#review-table .leo-pager"), start, Math.min(start + ROWS_A_PAGE, total), total);
  },
};

Object.assign(actions, {
  openRow(key) {
    review.open(review.rows.find((row) => JSON.stringify(row.key) === key));
    // A row of the scene that is already open leaves the player as it is, so it is started by hand.
    $("#review-player video")?.load();
  },
  step: (count) => review.step(Number(count)),
  turnRows: (count) => review.step(count * ROWS_A_PAGE - ((review.before + review.rows.indexOf(review.row)) % ROWS_A_PAGE)),
  accept: (column) => review.save(review.row.answers[column]),
  saveRow: () => review.save(review.field.value),
  undoRow: () => review.undo(),
  correct() {
    review.field.focus();
    review.field.select();
  },
});
