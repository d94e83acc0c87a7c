"""What a saved notebook shows in the place of a widget whose kernel is gone.

JupyterLab ignores a widget's HTML in a trusted notebook, and says "Error displaying widget". So a script in
the next output puts that HTML there. In an untrusted notebook no script runs, and none is needed.
"""

from __future__ import annotations

import json

from nbexec.notebook.widgets.markup import Bundle

# The widget's place is the nearest one above. An output that is out of view may not be in the page yet.
_SCRIPT = """(page => {
  const mend = () => {
    let output = element.closest(".jp-OutputArea-child"), place;
    while (!place && (output = output?.previousElementSibling))
      place = output.querySelector(".jupyter-widgets")
        || (/^Loading widget/.test(output.textContent) && output);
    const isDead = place && !place.childElementCount && /^Error/.test(place.textContent);
    if (isDead) place.innerHTML = page;
    else if ((!place || place === output) && ++tries < 3000) setTimeout(mend, tries < 100 ? 100 : 1000);
  };
  let tries = 0;
  if (typeof element !== "undefined" && element?.closest) mend();
})(%s);"""


def for_widget(html: str) -> Bundle:
    script = _SCRIPT % json.dumps(html).replace("</", "<\\/")
    return {"application/javascript": script, "text/html": ""}, {}
