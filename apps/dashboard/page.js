// What the page does by itself: passing clicks to Gradio, moving the playhead, and the review keys.
window.leo = {
  // Each of the given events is fired by a click on an element that names it in data-event.
  connect(element, trigger, events) {
    element.addEventListener("click", (click) => {
      const source = click.target.closest("[data-event]");
      if (events.includes(source?.dataset.event)) trigger(source.dataset.event, { value: source.dataset.value });
    });
    if (!events.includes("move_playhead")) return;
    for (const name of ["seeked", "pause"]) {
      const report = ({ target }) => {
        if (target.closest("[data-follows]")) trigger("move_playhead", { value: target.currentTime });
      };
      element.addEventListener(name, report, true);
    }
  },

  // An upload is paused when it is asked about, so that the picture stays the one in question.
  playhead() {
    const video = document.querySelector("#player [data-follows] video");
    video?.pause();
    return video?.readyState ? video.currentTime : null;
  },

  // Gradio draws a field some frames after the event that reveals it.
  focus(selector, frames = 120) {
    const field = document.querySelector(`${selector} :is(textarea, input)`);
    if (field?.offsetParent) {
      field.focus();
      field.select();
    } else if (frames) requestAnimationFrame(() => leo.focus(selector, frames - 1));
  },

  // Keeps the open scene or row in sight, and starts a list that has none of them at its top.
  reveal(element) {
    const current = element.querySelector('[aria-current="true"]');
    if (current) current.scrollIntoView({ block: "nearest" });
    else element.querySelector(".leo-scenes, .leo-rows, .leo-questions")?.scrollTo(0, 0);
  },
};

document.addEventListener("click", ({ target }) => {
  if (target.closest("[data-theme]")) document.body.classList.toggle("dark");
  if (target.closest("[data-correct]")) leo.focus("#review-answer");
  // A row of the scene that is already open leaves the player as it is, so it is started by hand.
  const replay = target.closest(".leo-rows tbody tr") && document.querySelector("#review-player video");
  if (replay) replay.load();
  const still = target.closest("[data-seek]");
  if (!still) return;
  const video = still.closest(".leo-player").querySelector("video");
  video.pause();
  // Just past the frame's start, which rounding could otherwise put in the frame before.
  video.currentTime = Number(still.dataset.seek) + 0.002;
});

document.addEventListener("keydown", (press) => {
  if (press.key === "Escape" && press.target.closest("#review-editor")) press.target.blur();
  const typing = press.target.closest('textarea, input:not([type="radio"])');
  if (typing || press.ctrlKey || press.metaKey || press.altKey) return;
  const button = document.querySelector(`#review-item [data-key="${CSS.escape(press.key.toLowerCase())}"]`);
  if (!button?.offsetParent) return;
  press.preventDefault();
  // A key held down may skim through rows, but must not accept them unseen.
  if (!press.repeat || button.dataset.event === "open_row") button.click();
});

// Media events do not bubble, so these listen on the way down.
document.addEventListener("timeupdate", ({ target: video }) => {
  const stills = [...(video.closest(".leo-player")?.querySelectorAll("[data-seek]") ?? [])];
  const shown = stills.findLast((still) => Number(still.dataset.seek) <= video.currentTime + 0.05);
  for (const still of stills) still.classList.toggle("leo-now", still === shown);
}, true);

document.addEventListener("error", async ({ target }) => {
  if (target.tagName === "IMG") target.classList.add("leo-broken");
  if (target.tagName !== "VIDEO") return;
  const source = target.src;
  const reply = await fetch(source, { headers: { Range: "bytes=0-0" } }).catch(() => null);
  let reason = "The dashboard does not answer; see whether it is still running.";
  if (reply) reason = reply.ok ? "This browser cannot play H.264 video." : await reply.text();
  if (target.src === source) target.nextElementSibling.textContent = reason;
}, true);
