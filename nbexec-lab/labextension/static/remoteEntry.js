// JupyterLab loads this as a prebuilt extension. It only fetches the real one from the server's own nbexec
// (nbexec/lab/static), so the two never differ in version, and an editable install serves edits at once.
(() => {
  /** @type {Record<string, Record<string, {loaded?: boolean, get(): Promise<() => any>}>>} */
  let scope;

  /** Give the page's own copy of one of JupyterLab's packages. @param {string} name */
  async function shared(name) {
    const versions = Object.values(scope[name]);
    return (await (versions.find((each) => each.loaded) ?? versions[0]).get())();
  }

  async function plugins() {
    try {
      const { PageConfig } = await shared("@jupyterlab/coreutils");
      const main = await import(`${PageConfig.getBaseUrl()}nbexec/static/main.js`);
      return await main.plugins(shared);
    } catch (error) {
      console.warn("nbexec's extension is off. Run `nbexec doctor` to see why.", error);
      return [];
    }
  }

  /** @type {any} */ (window)._JUPYTERLAB ??= {};
  /** @type {any} */ (window)._JUPYTERLAB.nbexec = {
    /** @param {typeof scope} given */
    init(given) {
      scope = given;
    },
    async get() {
      const all = await plugins();
      return () => ({ __esModule: true, default: all });
    },
  };
})();
