// What the cells and the panel share: calls to the server, the buttons, and the notices.

/**
 * What the server says of a job or a sweep, on a card and in the panel.
 * @typedef {{key: string, hasEnded?: boolean, notice?: Notice | null}} Status
 * @typedef {{text: string, kind: "success" | "warning" | "error"}} Notice
 * @typedef {{notebook?: string | null, cell?: string | null}} Place
 * @typedef {import("@jupyterlab/services").Kernel.IKernelConnection} Kernel
 */

const DOUBLE_CLICK_MS = 2000;

/** Run code unseen. @param {Kernel} kernel @param {string} code */
export function runErrand(kernel, code) {
  return kernel.requestExecute({ code, silent: true, store_history: false, stop_on_error: false }).done;
}

export class Server {
  /** The jobs that this page has seen unfinished. @type {Set<string>} */
  #awaited = new Set();
  /** When each button was last clicked. @type {Map<string, number>} */
  #clicked = new Map();

  /**
   * @param {import("./main.js").Lab} lab
   * @param {import("@jupyterlab/application").JupyterFrontEnd} app
   * @param {import("@jupyterlab/notebook").INotebookTracker} notebooks
   */
  constructor(lab, app, notebooks) {
    this.lab = lab;
    this.app = app;
    this.notebooks = notebooks;
  }

  /** @param {string} route @param {object} body @returns {Promise<any>} */
  async call(route, body) {
    const { ServerConnection } = this.lab.services;
    const settings = this.app.serviceManager.serverSettings;
    // A hub ends idle servers, and a look at the store is no sign of a user.
    const url = `${settings.baseUrl}nbexec/${route}?no_track_activity=1`;
    const reply = await ServerConnection.makeRequest(url, { method: "POST", body: JSON.stringify(body) }, settings);
    if (!reply.ok) throw await ServerConnection.ResponseError.create(reply);
    return reply.json();
  }

  /**
   * Act on a click, if it was on Stop, Cancel or Release.
   * @param {Event} event
   * @param {string} folder
   * @param {(key: string) => boolean} isShown Any HTML in a notebook can look like a button.
   */
  async click(event, folder, isShown) {
    const button = event.target instanceof Element && event.target.closest(".nbexec-buttons button");
    if (!(button instanceof HTMLButtonElement) || !isShown(button.value)) return;
    const { name: verb, value: key } = button;
    // The second half of a double click must not interrupt the code that cleans up after the first.
    if (Date.now() < (this.#clicked.get(verb + key) ?? 0) + DOUBLE_CLICK_MS) return;
    this.#clicked.set(verb + key, Date.now());
    try {
      const { errand } = await this.call("request", { folder, key, verb });
      if (errand) await this.#inNewKernel(folder, errand);
    } catch (error) {
      this.lab.apputils.Notification.error(`${/** @type {Error} */ (error).message}`, { autoClose: 10000 });
    }
  }

  /** The notebook's own kernel may be gone or stuck. @param {string} folder @param {string} code */
  async #inNewKernel(folder, code) {
    const { sessions, kernelspecs } = this.app.serviceManager;
    const name = this.notebooks.currentWidget?.model?.defaultKernelName || kernelspecs.specs?.default;
    const path = `${folder ? `${folder}/` : ""}nbexec-${this.lab.coreutils.UUID.uuid4()}`;
    const session = await sessions.startNew({ path, type: "nbexec", name: "nbexec", kernel: { name } });
    try {
      const content = session.kernel && (await runErrand(session.kernel, code)).content;
      if (content?.status === "error") throw new Error(`The request has not reached the job: ${content.evalue}`);
    } finally {
      await session.shutdown();
    }
  }

  /** Tell the user, once, of a long job that has ended before this page's eyes. @param {Status & Place} job */
  note(job) {
    if (!job.hasEnded) return void this.#awaited.add(job.key);
    if (!this.#awaited.delete(job.key) || !job.notice) return;
    this.lab.apputils.Notification.emit(job.notice.text, job.notice.kind, {
      autoClose: document.hasFocus() ? 10000 : false,
      actions: job.notebook ? [{ label: "Show", callback: () => this.show(job) }] : [],
    });
  }

  /** Go to a job's cell. Its notebook may have another name by now. @param {Place} place */
  async show({ notebook, cell }) {
    /** @param {import("@jupyterlab/notebook").NotebookPanel} panel */
    const indexIn = (panel) => panel.content.widgets.findIndex((each) => each.model.id === cell);
    const panel =
      this.notebooks.find((each) => each.context.localPath === notebook) ??
      this.notebooks.find((each) => indexIn(each) >= 0) ??
      (notebook && (await this.app.commands.execute("docmanager:open", { path: notebook })));
    if (!(panel instanceof this.lab.notebook.NotebookPanel)) return;
    this.app.shell.activateById(panel.id);
    await Promise.all([panel.context.ready, panel.revealed]);
    const index = indexIn(panel);
    if (index < 0) return;
    panel.content.deselectAll();
    panel.content.activeCellIndex = index;
    await panel.content.scrollToItem(index, "start");
  }
}
