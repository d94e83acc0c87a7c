// The Jobs panel lists a folder's jobs, pilots and residents. It needs no kernel.

/** @typedef {import("./server.js").Status & import("./server.js").Place & {html: string, buttons: string}} Row */

const LOOK_MS = 1000;
const HIDDEN_LOOK_MS = 10000; // only for the notices
const STILL_MS = 3000; // after a click no row moves, so that a second click finds the same button
const ICON = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" width="16">
  <path class="jp-icon3" fill="#616161" d="M3 4h10v4H3zM7 10h14v4H7zM11 16h7v4h-7z"/></svg>`;

/** @param {string} tag @param {string} className */
const make = (tag, className) => Object.assign(document.createElement(tag), { className });

/** @type {WeakMap<Element, string>} */
const written = new WeakMap();

/** An element that is left alone keeps its focus, and a click that has begun. @param {Element} element @param {string} html */
function put(element, html) {
  if (written.get(element) !== html) element.innerHTML = html;
  written.set(element, html);
}

export class JobsPanel {
  #search = Object.assign(document.createElement("input"), { type: "search", placeholder: "Search jobs" });
  #heading = make("h2", "");
  #list = make("div", "nbexec-jobs");
  #footer = make("div", "nbexec-footer");
  /** @type {Map<string, {row: Row, element: HTMLElement}>} */
  #shown = new Map();
  #shownFolder = "";
  #stillUntil = 0;
  #wake = () => {};

  /**
   * @param {import("./main.js").Lab} lab
   * @param {import("./server.js").Server} server
   * @param {() => string} folder Gives the folder that the user is in.
   */
  constructor(lab, server, folder) {
    this.server = server;
    this.folder = folder;
    const wake = () => this.#wake();
    this.widget = new (class extends lab.widgets.Widget {
      onAfterShow() {
        wake();
      }
    })();
    this.widget.id = "nbexec-jobs";
    this.widget.title.caption = "Jobs";
    this.widget.title.icon = new lab.ui.LabIcon({ name: "nbexec:jobs", svgstr: ICON });
    this.widget.node.append(this.#heading, this.#search, this.#list, this.#footer);
    this.#search.ariaLabel = "Search jobs";
    this.#search.addEventListener("input", () => ((this.#stillUntil = 0), wake()));
    this.#list.addEventListener("click", (event) => {
      this.#stillUntil = Date.now() + STILL_MS;
      void server.click(event, this.#shownFolder, (key) => this.#shown.has(key));
    });
    void this.#keep();
  }

  async #keep() {
    await this.server.app.restored;
    for (;;) {
      const woken = new Promise((resolve) => (this.#wake = () => resolve(null)));
      await this.#look().catch((error) => {
        written.delete(this.#footer);
        this.#footer.textContent = `The jobs cannot be listed: ${error.message}`;
      });
      setTimeout(this.#wake, this.widget.isVisible ? LOOK_MS : HIDDEN_LOOK_MS);
      await woken;
    }
  }

  async #look() {
    const folder = this.folder();
    /** @type {{rows: Row[], footer: string}} */
    const { rows, footer } = await this.server.call("jobs", { folder, search: this.#search.value });
    const before = this.#shown;
    const now = new Map(rows.map((row) => [row.key, { row, element: this.#draw(row, before.get(row.key)?.element) }]));
    rows.forEach((row) => this.server.note(row));
    if (Date.now() < this.#stillUntil && folder === this.#shownFolder) return;
    this.#shown = now;
    this.#shownFolder = folder;
    this.#heading.textContent = `Jobs in /${folder}`;
    put(this.#footer, footer);
    const elements = [...now.values()].map(({ element }) => element);
    const old = this.#list.children;
    if (old.length !== elements.length || elements.some((each, index) => each !== old[index])) {
      this.#list.replaceChildren(...elements);
    }
  }

  /** @param {Row} row @param {HTMLElement} [element] */
  #draw(row, element) {
    if (!element) {
      const text = make("div", "nbexec-text");
      if (row.notebook || row.cell) {
        Object.assign(text, { role: "link", tabIndex: 0, title: "Go to its cell" });
        text.addEventListener("click", () => this.server.show(row));
        text.addEventListener("keydown", (event) => event.key === "Enter" && this.server.show(row));
      }
      element = make("div", "nbexec-job");
      element.append(text, make("div", ""));
    }
    put(element.children[0], row.html);
    put(element.children[1], row.buttons);
    return element;
  }
}
