// The player in any tab: its controls, its strip, the car's state, what is drawn under it, and an upload's playhead.
const player = {
  show(slot, html, drawings = "") {
    // Or the old video would go on loading, and hold one of the browser's few connections.
    const old = slot.querySelector("video");
    if (draw(slot, html) && old) {
      old.removeAttribute("src");
      old.load();
    }
    this.drawUnder(slot, drawings);
  },

  // Until the server's comes, so that nothing is asked or saved about the last scene by mistake.
  blank(slot, title, picture) {
    this.show(slot, `<div class="leo-player"><div class="leo-title"><h2>${text(title)}</h2></div>
      <div class="leo-view"><div class="leo-screen">${picture ? `<img src="${text(picture)}" alt="">` : ""}</div></div></div>`);
  },

  drawUnder(slot, drawings) {
    const place = slot.querySelector(".leo-drawings");
    if (place) draw(place, drawings);
  },

  // Fetches a player's pictures, and its video if asked, before they are needed.
  warm(html, withVideo) {
    const parts = Object.assign(document.createElement("template"), { innerHTML: html }).content;
    const video = parts.querySelector("video");
    const pictures = [...parts.querySelectorAll("img, image")].map((one) => one.getAttribute("src") ?? one.getAttribute("href"));
    for (const link of [video?.getAttribute("poster"), ...pictures, withVideo && video?.getAttribute("src")]) {
      if (!link || this.warmed.has(link)) continue;
      this.warmed.add(link);
      fetch(link, { priority: "low" }).then((reply) => reply.blob(), () => this.warmed.delete(link));
    }
  },
  warmed: new Set(),

  // An upload's time, on a tenth of a second or on an image. With `stop` it is paused there, so that picture and question agree.
  playhead(stop) {
    const upload = $("#player [data-steps]");
    const video = upload?.querySelector("video");
    if (!video?.readyState) return uploads.playhead ?? Number(upload?.dataset.start ?? 0);
    const time = this.stepBefore(upload, video.currentTime);
    if (stop) video.pause();
    if (stop && Math.abs(video.currentTime - time) > 0.003) video.currentTime = time + 0.001;
    return time;
  },

  stepBefore: ({ dataset: { last, steps } }, time) => Math.floor(Math.min(time, last) * steps + 0.01) / steps,

  // A question leaves an upload on its last step, which is a little short of the video's end.
  atEnd(video) {
    const upload = video.closest("[data-steps]");
    return video.ended || (video.paused && upload && video.currentTime >= this.stepBefore(upload, Infinity));
  },

  toggle(video) {
    if (!video.paused) return video.pause();
    if (this.atEnd(video)) video.currentTime = 0;
    video.play().catch(() => {}); // A video that cannot be played says so itself.
  },

  // From the end, forward is the start again.
  step(video, seconds) {
    const time = seconds > 0 && this.atEnd(video) ? 0 : video.currentTime + seconds;
    video.pause();
    video.currentTime = Math.max(0, time);
  },

  // True if the key was the player's.
  press(video, { key, shiftKey }) {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (direction) this.step(video, direction * (shiftKey ? 0.1 : 1));
    else if (key === " ") this.toggle(video);
    return Boolean(direction) || key === " ";
  },

  // Everything that follows the playhead.
  follow(video) {
    const [own, time] = [video.closest(".leo-player"), video.currentTime];
    const stills = [...own.querySelectorAll("[data-seek]")];
    const shown = stills.findLast((still) => Number(still.dataset.seek) <= time + 0.05);
    for (const still of stills) still.classList.toggle("leo-now", still === shown);
    const state = own.querySelector(".leo-state");
    if (state) {
      state.readings ??= JSON.parse(state.dataset.readings);
      const [, values] = state.readings.findLast(([from]) => from <= time + 0.01) ?? state.readings[0];
      state.querySelectorAll("dd").forEach((value, place) => (value.textContent = values[place]));
    }
    const [button, slider, label] = own.querySelector(".leo-controls")?.children ?? [];
    if (!button || !video.duration) return;
    button.ariaLabel = video.paused ? "Play" : "Pause";
    Object.assign(slider, { max: video.duration, value: time });
    label.textContent = `${clock(time)} / ${clock(video.duration)}`;
  },

  retry() {
    for (const video of $$(".leo-screen video")) {
      if (!video.error) continue;
      video.nextElementSibling.textContent = "";
      video.load();
    }
    for (const picture of $$("img.leo-broken")) {
      picture.classList.remove("leo-broken");
      picture.src = picture.getAttribute("src");
    }
  },
};

document.addEventListener("click", ({ target }) => {
  const own = target.closest(".leo-player");
  const video = own?.querySelector("video");
  if (!video) return;
  if (target === video || target.closest("[data-play]")) player.toggle(video);
  if (target.closest("[data-enlarge]")) document.fullscreenElement ? document.exitFullscreen() : own.requestFullscreen?.();
  const still = target.closest("[data-seek]");
  if (!still) return;
  video.pause();
  // Just past the frame's start, which rounding could otherwise put in the frame before.
  video.currentTime = Number(still.dataset.seek) + 0.002;
});

document.addEventListener("input", ({ target }) => {
  const video = target.closest(".leo-controls")?.parentElement.querySelector("video");
  video?.pause();
  if (video) video.currentTime = target.value;
});

// Media events do not bubble, so these listen on the way down.
for (const name of ["timeupdate", "seeking", "play", "pause", "durationchange"]) {
  document.addEventListener(name, ({ target }) => target.closest(".leo-player") && player.follow(target), true);
}

document.addEventListener("error", async ({ target }) => {
  if (target.tagName === "IMG") target.classList.add("leo-broken");
  if (target.tagName !== "VIDEO") return;
  const source = target.src;
  const reply = await fetch(source, { headers: { Range: "bytes=0-0" } }).catch(() => null);
  let reason = "The dashboard does not answer; see whether it is still running.";
  if (reply) reason = reply.ok ? "This browser cannot play H.264 video." : await reply.text();
  if (target.src === source) target.nextElementSibling.textContent = reason;
}, true);
