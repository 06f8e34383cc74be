// The answering model's verdicts on the listed events. They start by themselves, once for each search.
const checking = {
  running: null,
  started: false,
  error: "",

  reset() {
    this.stop();
    Object.assign(this, { started: false, error: "" });
  },

  startOnce() {
    if (!this.started && !chat.modelError) this.start();
  },

  async start() {
    const running = (this.running = new AbortController());
    Object.assign(this, { started: true, error: "" });
    this.draw();
    const take = (news) => {
      this.error = news.at(-1)?.error ?? "";
      search.rank();
    };
    await server.follow("check", { sought: search.sought, count: search.count }, running.signal, take).catch((error) => {
      if (!running.signal.aborted) this.error = error.message;
    });
    if (this.running === running) this.stop();
  },

  stop() {
    this.running?.abort();
    this.running = null;
    this.draw();
  },

  draw() {
    const { button } = saves;
    const again = search.reply.unchecked && !chat.modelError ? button("startChecking", "Ask the model") : "";
    const idle = `${this.error ? `<span class="leo-failed" title="${text(this.error)}">No verdicts: ${text(this.error)}</span>` : ""}${again}`;
    draw($("#checking"), this.running ? `<span class="leo-working">The model is checking</span>${button("stopChecking", "Stop")}` : idle);
  },
};

Object.assign(actions, {
  startChecking: () => checking.start(),
  stopChecking: () => checking.stop(),
});
