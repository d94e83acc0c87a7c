"""What a front end would show, worked out from a kernel's messages."""

import html
import re

VIEW = "application/vnd.jupyter.widget-view+json"


def words(markup):
    return html.unescape(re.sub(r"<[^>]*>|\x1b\[[0-9;]*m", "", re.sub(r"</(div|pre)>", "\n", markup)))


class Screen:
    def __init__(self, kernel, cell):
        self.kernel, self.cell = kernel, cell

    @property
    def bundles(self):
        """The cell's outputs that hold something, after every update."""
        latest = {}
        for message in self.kernel.messages:
            if message["msg_type"] in ("display_data", "update_display_data"):
                latest[message["content"]["transient"].get("display_id")] = message["content"]["data"]
        shown = []
        for output in self.cell.outputs:
            if output["type"] == "stream":
                shown.append({"text/plain": output["text"]})
            elif output["type"] in ("display_data", "execute_result"):
                name = output.get("transient", {}).get("display_id")
                shown.append(latest[name] if name else output["data"])
        return [bundle for bundle in shown if any(bundle.values())]

    def _tree(self, bundle):
        states = self.kernel.widgets
        pending = [bundle[VIEW]["model_id"]] if VIEW in bundle else []
        while pending:
            name = pending.pop()
            yield name, states[name]
            pending += [
                child.removeprefix("IPY_MODEL_") for child in reversed(states[name].get("children", ()))
            ]

    @property
    def widgets(self):
        return [widget for bundle in self.bundles for widget in self._tree(bundle)]

    @property
    def html(self):
        parts = []
        for bundle in self.bundles:
            if VIEW in bundle:
                for _, state in self._tree(bundle):
                    parts += [state["value"]] if state["_model_name"] == "HTMLModel" else []
                    parts += [self._static(output["data"]) for output in state.get("outputs", ())]
            else:
                parts.append(self._static(bundle))
        return "".join(parts)

    @staticmethod
    def _static(bundle):
        if "image/png" in bundle:
            return f'<img src="data:image/png;base64,{bundle["image/png"]}">'
        return bundle.get("text/html") or f"<pre>{html.escape(bundle.get('text/plain', ''))}</pre>"

    @property
    def text(self):
        return words(re.sub(r"<img [^>]*>", "[figure]\n", self.html))

    def shows(self, pattern):
        try:
            return self.kernel.until(lambda: re.search(pattern, self.text, re.S))
        except TimeoutError:
            raise AssertionError(f"{pattern!r} never showed in:\n{self.text}") from None

    def labelled(self, label):
        return [name for name, state in self.widgets if state.get("description") == label]

    def click(self, label):
        self.kernel.click(self.kernel.until(lambda: self.labelled(label), what=label)[0])

    def set(self, label, **state):
        name = self.kernel.until(lambda: self.labelled(label), what=label)[0]
        self.kernel.send_to_widget(name, {"method": "update", "state": state, "buffer_paths": []})
