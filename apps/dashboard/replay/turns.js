// How the chat's turns look.
const turnViews = {
  // What streams is written into its place, so that a fold stays open and can be clicked meanwhile.
  draw(log, turns) {
    if (!turns.length) return drawEach(log, "div", [this.welcome()]);
    drawEach(log, "div", turns.map((turn, place) => this.turn(turn, place, turns[place - 1]))).forEach((box, place) => {
      const { answer, reasoning, stage, unfolded } = turns[place];
      const latest = stage in UNDER_WAY && !answer ? reasoning.slice(-160).replace(/\s+/g, " ") : "";
      for (const [part, words] of [[".leo-answer", answer], [".leo-reasoning p", reasoning], [".leo-latest bdi", latest]]) {
        const element = box.querySelector(part);
        if (element && element.textContent !== words) element.textContent = words;
      }
      box.querySelector("details")?.toggleAttribute("open", Boolean(unfolded));
    });
  },

  welcome() {
    const [title, more] = chat.modelError
      ? ["The model could not be loaded", `${problem(chat.modelError)}Scenes can still be browsed and reviewed.`]
      : chat.host?.subject?.upload
        ? ["Ask about this moment", "Move the playhead, then type a question. The model is shown what leads up to it."]
        : chat.host === replay
          ? ["Ask about this scene", "It is encoded once, for the first question, so the later ones are quick."]
          : ["Ask about this event", "The model is shown its best moment."];
    return `<div class="leo-empty"><b>${title}</b>${more}</div>`;
  },

  turn(turn, place, last) {
    const { at } = turn.subject;
    const moved = at !== undefined && at !== last?.subject.at;
    return `${moved ? `<p class="leo-moment">At ${clock(at).replace(/\.0$/, "")}</p>` : ""}
      <article class="leo-turn" data-stage="${turn.stage}">
        <p class="leo-asked">${text(turn.question)}</p>
        ${turn.error ? problem(turn.error) : this.reply(turn, place)}
      </article>`;
  },

  reply(turn, place) {
    const { verdict, references = [] } = turn;
    const judged = verdict && `<span class="leo-verdict ${verdict.correct ? "leo-good" : "leo-bad"}" title="${text(verdict.by)}">${
      verdict.correct ? "Right" : "Wrong"}${verdict.probability === null ? "" : ` · ${verdict.probability.toFixed(2)}`}</span>`;
    const unanswered = turn.reasoning ? "It never ended its reasoning" : "An empty answer";
    const notes = [
      turn.cut_short && "Cut short by --max-new-tokens",
      turn.refused ? "The model declined to answer" : turn.stage === "done" && !turn.answer && unanswered,
      turn.note,
    ];
    const paragraphs = (texts, kind = "") => texts.filter(Boolean).map((one) => `<p class="${kind}">${text(one)}</p>`).join("");
    const heading = references.length > 1 ? "References" : "Reference";
    const reasoning = `<details class="leo-reasoning">
      <summary data-go="fold" data-value="${place}">Reasoning<span class="leo-latest"><bdi></bdi></span></summary><p></p></details>`;
    return `<div class="leo-reply">
      <div class="leo-pair">
        <div><h4>Model ${judged ?? ""}</h4><p class="leo-answer"></p>${paragraphs(notes, "leo-quiet")}</div>
        ${references.length ? `<div class="leo-references"><h4>${heading}</h4>${paragraphs(references)}</div>` : ""}
      </div>
      ${turn.reasoning ? reasoning : ""}
      <footer>${this.footer(turn, place)}</footer>
    </div>`;
  },

  footer(turn, place) {
    const stage = turn.stage === "answering" && turn.reasoning && !turn.answer ? "Reasoning" : UNDER_WAY[turn.stage];
    if (stage) return `<span class="leo-working">${stage}</span>`;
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
      editor.savesOf.has(turn) && button("undoTurn", "Undo"),
      turn.stage === "done" && turn.answer && label?.answer !== turn.answer.trim() && button("acceptTurn", "Accept"),
      button("correctTurn", "Correct"),
    ];
    const other = label && label.answer !== turn.answer.trim() ? `<p class="leo-instead">Saved: <q>${text(label.answer)}</q></p>` : "";
    return `${other}<span class="leo-time">${times.filter(Boolean).join(" · ")}</span>
      <span class="leo-actions">${parts.filter(Boolean).join("")}</span>`;
  },
};

actions.fold = (place) => {
  chat.turns[place].unfolded = !chat.turns[place].unfolded;
  chat.draw();
};
