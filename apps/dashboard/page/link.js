// What every script uses: drawing, the page's memory, its notices, and the link to the server.
const $ = (selector) => document.querySelector(selector);
const $$ = (selector) => [...document.querySelectorAll(selector)];
const text = (value) => String(value).replace(/[&<>"']/g, (sign) => `&#${sign.charCodeAt(0)};`);
const same = (one, other) => JSON.stringify(one) === JSON.stringify(other);
const token = () => crypto.getRandomValues(new Uint32Array(4)).join("-").padEnd(16, "-");
const clock = (seconds) => `${Math.floor(seconds / 60)}:${(Math.floor((seconds % 60) * 10 + 0.01) / 10).toFixed(1).padStart(4, "0")}`;
const sleep = (seconds) => new Promise((wake) => setTimeout(wake, seconds * 1000));

// Gradio draws its components one by one.
function mounted(...selectors) {
  return new Promise((resolve) => {
    const check = () => selectors.every($) && resolve(observer.disconnect());
    const observer = new MutationObserver(check);
    observer.observe(document.body, { childList: true, subtree: true });
    check();
  });
}

// What buttons do, by the name in their data-go or data-do.
const actions = {};

// Leaves alone what has not changed, so a video plays on and a button stays under the pointer.
function draw(element, html) {
  if (element.drawn === html) return false;
  element.innerHTML = element.drawn = html;
  return true;
}

function drawEach(parent, tag, items) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  return items.map((html, place) => {
    const child = parent.children[place] ?? parent.appendChild(document.createElement(tag));
    draw(child, html);
    return child;
  });
}

function drawPager(pager, start, end, total) {
  const [first, last, all] = [start + 1, end, total].map((number) => number.toLocaleString("en"));
  const [label, back, on] = pager.children;
  label.textContent = total ? `${first}–${last} of ${all}` : "";
  [back.disabled, on.disabled] = [start === 0, end === total];
  back.hidden = on.hidden = back.disabled && on.disabled;
}

// Scrolls a list alone: scrollIntoView would move a phone's whole page.
function reveal(list, item, margin = 0) {
  if (!item) return list.scrollTo(0, 0);
  const [frame, box] = [list.getBoundingClientRect(), item.getBoundingClientRect()];
  list.scrollTop += Math.min(box.top - frame.top - margin, Math.max(0, box.bottom - frame.bottom));
}

// On a phone the lists lie below what they open.
function bringIntoSight(stage) {
  if (matchMedia("(max-width: 980px)").matches) stage.scrollIntoView({ block: "start" });
}

// Kept for this browser tab, through a reload.
const memory = {
  get(name) {
    try {
      return JSON.parse(sessionStorage.getItem(`leo-${name}`));
    } catch {
      return null;
    }
  },
  set(name, value) {
    try {
      sessionStorage.setItem(`leo-${name}`, JSON.stringify(value));
    } catch (error) {
      console.warn(`This tab's storage refused the ${name}, which a reload will lose.`, error);
    }
  },
};

const notices = {
  shown: new Map(),

  // With no html, the notice goes.
  show(name, html, tone = "leo-bad") {
    if (html) this.shown.set(name, [html, tone]);
    else if (!this.shown.delete(name)) return;
    const all = [...this.shown.values()];
    drawEach($("#notices"), "div", all.map(([html]) => html)).forEach((box, place) => (box.className = all[place][1]));
  },

  say(message, tone = "leo-unsure") {
    this.show("said", text(message), tone);
    clearTimeout(this.fading);
    this.fading = setTimeout(() => this.show("said"), 8000);
  },
};

// The server's own "no", which asking again would not change.
class Refusal extends Error {}

const server = {
  trouble: "",

  report(trouble) {
    if (trouble === this.trouble) return;
    this.trouble = trouble;
    saves.drawNotices();
    if (!trouble) player.retry();
  },

  offline() {
    this.report("<b>Offline.</b> The dashboard does not answer. This page goes on when it is back.");
  },

  // Tries until `read` has had a whole reply. Every request may safely be sent twice.
  async call(route, body, { signal, read = (reply) => reply.json(), patience } = {}) {
    const bytes = body instanceof ArrayBuffer;
    const content = bytes ? body : JSON.stringify(body, (_, value) => value?.toWellFormed?.() ?? value);
    for (;;) {
      try {
        const reply = await fetch(`leo/${route}`, {
          method: "POST",
          headers: { "Content-Type": bytes ? "application/octet-stream" : "application/json" },
          body: content,
          signal: patience ? AbortSignal.timeout(patience * 1000) : signal,
        });
        if (reply.ok) {
          this.report("");
          return await read(reply);
        }
        if (reply.status === 401) this.report('<b>Logged out.</b> <a class="leo-link" href="#" data-go="logIn">Log in</a> to go on.');
        else if (reply.status > 500) this.offline();
        else throw new Refusal(await reply.text());
      } catch (error) {
        if (error instanceof Refusal || signal?.aborted) throw error;
        this.offline();
      }
      await sleep(1);
    }
  },

  // The reply is a line of JSON for each piece of news, and the last has one of the stages that end it.
  follow(route, body, signal, take) {
    const read = async (reply) => {
      const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = ""; ; ) {
        const { value, done } = await reader.read();
        if (done || signal.aborted) throw new Error("The reply broke off.");
        const lines = (rest + value).split("\n");
        rest = lines.pop();
        const news = lines.map((line) => JSON.parse(line));
        take(news);
        if (["done", "failed"].includes(news.at(-1)?.stage)) return;
      }
    };
    return this.call(route, body, { signal, read });
  },

  // For a panel: only the latest request under a name is answered, and the others give null.
  waiting: {},
  async latest(name, route, body) {
    this.waiting[name]?.abort();
    const { signal } = (this.waiting[name] = new AbortController());
    const reply = await this.call(route, body, { signal }).catch((error) => ({ error: error.message }));
    return signal.aborted ? null : reply;
  },
};

const problem = (message) => `<p class="leo-error" role="alert">${text(message)}</p>`;
