// How the Search tab's lists look.
const foundViews = {
  draw(search) {
    const { sought, reply, events, event, place } = search;
    const chip = (query) => `<button data-do="seek" data-value="${text(query)}" aria-current="${query === sought?.query}">${text(query)}</button>`;
    draw($("#queries"), (search.queries ?? []).map(chip).join(""));
    $("#found-heading").hidden = !reply.events;
    draw($("#found-summary"), reply.summary ?? "");
    $(`[name="events"][value="${search.show}"]`).checked = true;
    drawEach($(".leo-events"), "button", events.map(({ card }) => card)).forEach((card, number) => {
      Object.assign(card.dataset, { go: "openEvent", value: events[number].key[0] });
      card.ariaCurrent = number === place;
      draw(card.querySelector("[data-mark]"), this.mark(saves.label(events[number].key)));
    });
    draw($("#found-note"), this.note(search));
    draw($(".leo-timelines"), reply.timelines ?? "");
    for (const line of $$(".leo-timelines [data-seconds]")) this.drawPlace(line, event);

    $("#marking").hidden = !event;
    draw($("#marked"), event ? `<b>${text(event.question)}</b>${this.mark(saves.label(event.key))}` : "");
    $('#marking [data-key="p"]').disabled = place <= 0;
    $('#marking [data-key="n"]').disabled = place >= events.length - 1;
    $('#marking [data-key="u"]').disabled = !search.history.length;
  },

  // The answer itself is shown, since that is what is saved.
  mark(label) {
    if (!label) return "";
    const tone = /^\W*yes\b/i.test(label.answer) ? "leo-good" : /^\W*no\b/i.test(label.answer) ? "leo-bad" : "leo-unsure";
    return `<span class="leo-verdict ${tone}">${label.waiting ? "Saving" : "Saved"}: ${text(label.answer)}${saves.by(label)}</span>`;
  },

  note({ sought, reply, events }) {
    if (!sought) return '<p class="leo-empty"><b>What are you looking for?</b>Name a thing that can be seen, and press Enter.</p>';
    if (reply.error) return problem(reply.error);
    if (reply.loading) return '<p class="leo-empty leo-working">Searching</p>';
    if (reply.more) return '<button class="leo-button" data-go="moreEvents">Show more</button>';
    return events.length ? "" : '<p class="leo-empty">There is no such event.</p>';
  },

  // Where on its recording's timeline the open event lies.
  drawPlace(line, event) {
    const marker = line.lastElementChild;
    marker.hidden = line.dataset.value !== event?.recording;
    if (marker.hidden) return;
    const [[start, end], { seconds, every }] = [event.times, line.dataset];
    Object.assign(marker.style, { left: `${(100 * start) / seconds}%`, right: `${(100 * (seconds - every - end)) / seconds}%` });
  },
};
