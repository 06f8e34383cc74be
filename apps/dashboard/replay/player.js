// The player in either tab: its strip, its objects, and an upload's playhead.
const player = {
  show(slot, html, tagged = "") {
    // Or the old video would go on loading, and hold one of the browser's few connections.
    const old = slot.querySelector("video");
    if (draw(slot, html) && old) {
      old.removeAttribute("src");
      old.load();
    }
    this.tag(slot, tagged);
  },

  tag(slot, tagged) {
    const place = slot.querySelector(".leo-tagged");
    if (place) draw(place, tagged);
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

  // Pauses an upload on a tenth of a second, or on an image, and returns that time: picture and question agree.
  playhead() {
    const upload = $("#player [data-steps]");
    if (!upload) return undefined;
    const { start, last, steps } = upload.dataset;
    const video = upload.querySelector("video");
    if (!video.readyState) return Number(start);
    const time = Math.floor(Math.min(video.currentTime, last) * steps + 0.01) / steps;
    video.pause();
    if (Math.abs(video.currentTime - time) > 0.003) video.currentTime = time + 0.001;
    return time;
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
  const still = target.closest("[data-seek]");
  if (!still) return;
  const video = still.closest(".leo-player").querySelector("video");
  video.pause();
  // Just past the frame's start, which rounding could otherwise put in the frame before.
  video.currentTime = Number(still.dataset.seek) + 0.002;
});

// Media events do not bubble, so these listen on the way down.
for (const name of ["seeked", "pause"]) {
  document.addEventListener(name, ({ target }) => target.paused && target.closest("[data-steps]") && replay.see(), true);
}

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
