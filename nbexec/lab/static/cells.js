// Keeps each card's place in its cell as the server says it should be.
//
// A card's own outputs have a mark in their metadata, and its job's outputs stand between the first and the
// last of those. Running a cell again clears the marks, so nothing is ever written to such a cell.
import { runErrand } from "./server.js";

/**
 * @typedef {import("@jupyterlab/nbformat").IOutput} Output
 * @typedef {import("@jupyterlab/cells").CodeCell} Cell
 * @typedef {{card: string, job: string, body: string, toEnd?: boolean}} Mark
 * @typedef {import("./server.js").Status & {
 *   above?: Output[], body: Output[] | null, below: Output[], number: number | null,
 *   isForeign: boolean, isSettled?: boolean, errand?: string | null}} View
 */

const LOOK_MS = 1000;
const SILENCE_MS = 5000; // while it has an unfinished card, a kernel sends something every second

/** @param {any} output @returns {Mark | undefined} */
const markOf = (output) => (output.metadata?.nbexec?.card ? output.metadata.nbexec : undefined);

/** @param {Cell} cell */
function marksIn(cell) {
  const { outputs } = cell.model;
  /** @type {Map<string, Mark>} */
  const marks = new Map();
  for (let index = 0; index < outputs.length; index++) {
    const mark = markOf(outputs.get(index));
    if (mark) marks.set(mark.card, mark);
  }
  return marks;
}

export class CellKeeper {
  /** The body with which each card needs no further look, unless the kernel names it. @type {Map<string, string>} */
  #settled = new Map();
  /** The cards that have been here. One that the user has cleared stays away. @type {Set<string>} */
  #known = new Set();
  /** The jobs whose cards are here. @type {Set<string>} */
  #keys = new Set();
  /** The errands that this kernel has run. @type {Set<string>} */
  #errands = new Set();
  /** How each run of a cell on this page stands. @type {WeakMap<object, "running" | "whole" | "cut">} */
  #runs = new WeakMap();
  /** The cards that the kernel has named since the last look. @type {Set<string>} */
  #named = new Set();
  #heard = 0;
  #hasBeenFree = false;
  #wake = () => {};
  #isDue = false;
  #isSaving = false;

  /**
   * @param {import("./main.js").Lab} lab
   * @param {import("./server.js").Server} server
   * @param {import("@jupyterlab/notebook").NotebookPanel} panel
   */
  constructor(lab, server, panel) {
    this.lab = lab;
    this.server = server;
    this.panel = panel;
    const { sessionContext } = panel;
    sessionContext.kernelChanged.connect(() => this.#meetKernel());
    sessionContext.statusChanged.connect((_, status) => status.endsWith("starting") && this.#forgetKernel());
    sessionContext.iopubMessage.connect((_, message) => this.#hear(message));
    panel.context.saveState.connect((_, state) => (this.#isSaving = state === "started"));
    panel.node.addEventListener("click", async (event) => {
      await server.click(event, this.#path.replace(/\/?[^/]*$/, ""), (key) => this.#keys.has(key));
    });
    this.#meetKernel();
    void this.#keep();
  }

  get #path() {
    return this.panel.context.localPath;
  }

  get #kernel() {
    return this.panel.sessionContext.session?.kernel;
  }

  get #cells() {
    return /** @type {Cell[]} */ (this.panel.content.widgets.filter((cell) => cell.model.type === "code"));
  }

  #forgetKernel() {
    this.#errands.clear();
    this.#settled.clear();
  }

  async #meetKernel() {
    this.#forgetKernel();
    this.#hasBeenFree = false;
    this.#heard = Date.now();
    const kernel = this.#kernel;
    if (!kernel) return;
    // Once before any cell can run, and again when the kernel's messages begin to reach this page.
    const greet = () => this.server.call("page", { session: kernel.clientId }).catch(console.warn);
    kernel.connectionStatusChanged.connect((_, status) => status === "connected" && greet());
    await greet();
    await this.#probe();
  }

  /** After a reload, widgets cannot be drawn until the kernel is free to tell of them. */
  async #probe() {
    const kernel = this.#kernel;
    await kernel?.requestCommInfo({ target_name: "nbexec" }).catch(() => {});
    if (kernel !== this.#kernel) return;
    this.#hasBeenFree = true;
    this.#heard = Date.now();
  }

  /** @param {import("@jupyterlab/services").KernelMessage.IMessage} message */
  #hear({ header, content }) {
    // A kernel may send its status while it is stuck.
    if (header.msg_type !== "status" && this.#hasBeenFree) this.#heard = Date.now();
    const { card } = /** @type {{card?: string}} */ (content);
    if (`${header.msg_type}` === "nbexec_card" && card) {
      this.#named.add(card);
      this.#lookSoon();
    }
  }

  #lookSoon() {
    this.#isDue = true;
    this.#wake();
  }

  async #keep() {
    const { context } = this.panel;
    await context.ready;
    const savedAt = Date.parse(context.contentsModel?.last_modified ?? "") / 1000;
    // Until the page has found the notebook's kernel, each card would seem to have lost it.
    await Promise.race([context.sessionContext.ready, new Promise((resolve) => setTimeout(resolve, SILENCE_MS))]);
    let mayLackCards = true;
    for (let failures = 0; !this.panel.isDisposed; ) {
      this.#isDue = false;
      try {
        for (const cell of this.#cells) for (const card of marksIn(cell).keys()) this.#known.add(card);
        for (const card of this.#named) {
          this.#settled.delete(card);
          mayLackCards ||= !this.#known.has(card); // an earlier page may have run its cell
        }
        this.#named.clear();
        if (mayLackCards && savedAt) await this.#findUnsaved(savedAt);
        mayLackCards = false;
        await this.#look();
        failures = 0;
      } catch (error) {
        if (!this.panel.isDisposed && !failures++) console.warn("nbexec could not look at its jobs.", error);
      }
      if (this.#isDue && !failures) continue;
      await new Promise((resolve) => {
        this.#wake = () => resolve(null);
        setTimeout(resolve, LOOK_MS * Math.min(2 ** failures, 16));
      });
    }
  }

  /** Mark the cells that were run after the file was last saved. @param {number} since */
  async #findUnsaved(since) {
    const codeOf = (/** @type {Cell} */ cell) => cell.model.sharedModel.getSource();
    const hosts = this.#cells.filter((cell) => /^\s*%%/.test(codeOf(cell)));
    if (hosts.every((cell) => cell.outputArea.future)) return;
    const cells = hosts.map((cell) => ({ id: cell.model.id, code: codeOf(cell) }));
    /** @type {({card: string, outputs: Output[]} | null)[]} */
    const found = await this.server.call("unsaved", { notebook: this.#path, since, cells });
    hosts.forEach((cell, index) => {
      const its = found[index];
      if (!its || cell.isDisposed || cell.outputArea.future || this.#known.has(its.card)) return;
      this.#quietly(() => {
        cell.model.sharedModel.setOutputs(its.outputs);
        cell.model.executionCount = null;
      });
    });
  }

  /** @param {Cell} cell */
  #runOf(cell) {
    const { future } = cell.outputArea;
    if (future && !this.#runs.has(future)) {
      this.#runs.set(future, "running");
      const end = (/** @type {"whole" | "cut"} */ how) => (this.#runs.set(future, how), this.#lookSoon());
      future.done.then(() => end("whole"), () => end("cut"));
    }
    return future && this.#runs.get(future);
  }

  async #look() {
    // A cell that still runs has display ids and prompts, which a rewrite would lose.
    const wanted = this.#cells
      .filter((cell) => this.#runOf(cell) !== "running")
      .flatMap((cell) => [...marksIn(cell).values()].map((mark) => ({ cell, mark })))
      .filter(({ mark }) => this.#settled.get(mark.card) !== mark.body);
    if (!wanted.length) return;
    const kernel = this.#kernel;
    // A request that comes just as a cell ends can lie unread until the next one.
    if (!this.#hasBeenFree && kernel?.status === "idle") void this.#probe();
    /** @type {(View | null)[]} */
    const views = await this.server.call("cards", {
      notebook: this.#path,
      kernel: kernel?.id ?? null,
      answers: Date.now() < this.#heard + SILENCE_MS,
      cards: wanted.map(({ cell, mark: { card, job, body } }) => {
        return { card, job, body, whole: this.#runOf(cell) === "whole" };
      }),
    });
    if (kernel !== this.#kernel || this.panel.isDisposed) return;
    const wasSaved = !this.panel.context.model.dirty;
    let isWorthSaving = false;
    wanted.forEach(({ cell, mark }, index) => {
      const view = views[index];
      if (!view || view.isSettled) this.#settled.set(mark.card, (markOf(view?.above?.[0] ?? {}) ?? mark).body);
      if (!view?.key || cell.isDisposed || this.#runOf(cell) === "running") return;
      if (view.hasEnded) isWorthSaving = this.#fill(cell, mark, view) || isWorthSaving;
      else this.#quietly(() => this.#fill(cell, mark, view));
      this.#keys.add(view.key);
      this.server.note({ ...view, notebook: this.#path, cell: cell.model.id });
      const { errand } = view;
      if (errand && cell.model.trusted && kernel?.status === "idle" && !this.#errands.has(mark.card)) {
        this.#errands.add(mark.card);
        runErrand(kernel, errand).catch(() => this.#errands.delete(mark.card));
      }
    });
    // The user's own changes are for the user, or for autosave, to save.
    if (isWorthSaving && wasSaved) await this.#save();
  }

  /** Save, unless that would ask about a file that another tab or program has changed. */
  async #save() {
    const { context } = this.panel;
    const file = await this.server.app.serviceManager.contents.get(context.path, { content: false });
    if (this.#isSaving || !file.writable || file.last_modified !== context.contentsModel?.last_modified) return;
    // Of two saves at once, the second takes the first for another program's. So the user's waits for this one.
    const { save } = context;
    const ours = context.save().finally(() => (context.save = save));
    context.save = () => ours.catch(() => {}).then(() => context.save());
    await ours;
  }

  /** Make a change that is not worth saving, since the next look would make it again. @param {() => unknown} change */
  #quietly(change) {
    const { model } = this.panel.context;
    const wasDirty = model.dirty;
    change();
    model.dirty = wasDirty;
  }

  /**
   * Put a view in its card's place, and return whether that changed anything.
   * @param {Cell} cell @param {Mark} mark @param {View} view
   */
  #fill(cell, mark, { above, body, below, number, isForeign }) {
    const { model } = cell;
    const old = model.outputs.toJSON();
    const isOwn = old.map((output) => markOf(output)?.card === mark.card);
    const start = isOwn.indexOf(true);
    if (!above || start < 0) return false;
    const end = mark.toEnd ? old.length : isOwn.lastIndexOf(true) + 1;
    body ??= old.slice(start, end).filter((_, index) => !isOwn[start + index]);
    const wanted = [...old.slice(0, start), ...above, ...body, ...below, ...old.slice(end)];
    /** @type {(a: any, b: any) => boolean} */
    const isSame = this.lab.coreutils.JSONExt.deepEqual;
    if (isSame(old, wanted)) return false;
    if (isForeign) {
      model.trusted = false;
      model.setMetadata("trusted", false); // or else the next save would sign the notebook
    }
    model.executionCount ??= number;
    // Outputs that stay are not drawn again, where the others can be replaced one by one.
    const changed = [...wanted.keys()].filter((index) => !isSame(old[index] ?? null, wanted[index]));
    const areDisplays = changed.every((i) => [old[i], wanted[i]].every((o) => o?.output_type === "display_data"));
    if (old.length === wanted.length && areDisplays) {
      for (const index of changed) model.outputs.set(index, wanted[index]);
    } else {
      model.sharedModel.setOutputs(wanted);
    }
    return true;
  }
}
