// The extension's two plugins. All that they show is written by the server (nbexec/lab).
import { CellKeeper } from "./cells.js";
import { JobsPanel } from "./panel.js";
import { Server } from "./server.js";

/**
 * The page's own copies of JupyterLab's packages.
 * @typedef {object} Lab
 * @property {typeof import("@jupyterlab/apputils")} apputils
 * @property {typeof import("@jupyterlab/filebrowser")} filebrowser
 * @property {typeof import("@jupyterlab/notebook")} notebook
 * @property {typeof import("@jupyterlab/services")} services
 * @property {typeof import("@jupyterlab/ui-components")} ui
 * @property {typeof import("@lumino/coreutils")} coreutils
 * @property {typeof import("@lumino/widgets")} widgets
 */

const PACKAGES = {
  apputils: "@jupyterlab/apputils",
  filebrowser: "@jupyterlab/filebrowser",
  notebook: "@jupyterlab/notebook",
  services: "@jupyterlab/services",
  ui: "@jupyterlab/ui-components",
  coreutils: "@lumino/coreutils",
  widgets: "@lumino/widgets",
};

/**
 * @param {(name: string) => Promise<any>} shared
 * @returns {Promise<import("@jupyterlab/application").JupyterFrontEndPlugin<void>[]>}
 */
export async function plugins(shared) {
  const loading = Object.entries(PACKAGES).map(async ([key, name]) => [key, await shared(name)]);
  /** @type {Lab} */
  const lab = Object.fromEntries(await Promise.all(loading));
  const href = new URL("style.css", import.meta.url).href;
  document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));

  /** @type {Server} */
  let server;
  const common = { autoStart: true, requires: [lab.notebook.INotebookTracker] };
  return [
    {
      ...common,
      id: "nbexec:cells",
      description: "Puts the outputs of jobs under their cells.",
      /** @param {import("@jupyterlab/notebook").INotebookTracker} notebooks */
      activate(app, notebooks) {
        server ??= new Server(lab, app, notebooks);
        notebooks.forEach((panel) => new CellKeeper(lab, server, panel));
        notebooks.widgetAdded.connect((_, panel) => new CellKeeper(lab, server, panel));
      },
    },
    {
      ...common,
      id: "nbexec:panel",
      description: "Lists the folder's jobs in the side bar.",
      optional: [lab.filebrowser.IDefaultFileBrowser],
      /**
       * @param {import("@jupyterlab/notebook").INotebookTracker} notebooks
       * @param {import("@jupyterlab/filebrowser").IDefaultFileBrowser | null} files
       */
      activate(app, notebooks, files) {
        server ??= new Server(lab, app, notebooks);
        const { widget } = new JobsPanel(lab, server, () => {
          const open = notebooks.currentWidget;
          const isInFront = open && (open === app.shell.currentWidget || !files);
          return isInFront ? open.context.localPath.replace(/\/?[^/]*$/, "") : (files?.model.path ?? "");
        });
        app.shell.add(widget, "left", { rank: 250 });
      },
    },
  ];
}
