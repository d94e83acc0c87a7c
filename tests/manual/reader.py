"""Does what a page says, as its reader would.

| block | what happens |
|---|---|
| any language with `title="PATH"` | is saved as that file |
| `python` | runs as a cell. If a `text` block follows, the cell must print that |
| `python new-kernel` | likewise, after a restart of the kernel |
| `sh` | runs in bash, and must succeed |
| `console` | each `$ ` line runs in bash, must succeed, and must print the lines below it |
| `ssh-config` | goes into the reader's ssh config |

In an output, `...` stands for any text and a job id for any job id, and spacing is free.
"""

import doctest
import re
import subprocess
import sys
from pathlib import Path

from tests.support.kernel import Kernel

LANGUAGES = ("python", "sh", "console", "ssh-config")
_JOB_ID = re.compile(r"\b[0-9a-f]{12}\b")


def expect(stated, printed):
    wanted, got = (_JOB_ID.sub("ID", " ".join(text.split())) for text in (stated, printed))
    if not doctest.OutputChecker().check_output(wanted.replace("... ", "..."), got, doctest.ELLIPSIS):
        raise AssertionError(f"The page says:\n{stated}\nIt printed:\n{printed}")


class Reader:
    """Works in the current folder, with this process's environment."""

    ssh_config: Path | None = None
    python = sys.executable
    _kernel = None

    @property
    def kernel(self):
        if self._kernel is None:
            self._kernel = Kernel(Path.cwd(), load=False, python=self.python)
        return self._kernel

    def follow(self, blocks):
        for block in blocks:
            if block.file:
                Path(block.file).parent.mkdir(parents=True, exist_ok=True)
                Path(block.file).write_text(block.text)
            else:
                getattr(self, f"_{block.language.replace('-', '_')}")(block)

    def _python(self, block):
        if block.is_in_new_kernel:
            self.kernel.restart()
        cell = self.kernel.run(block.text)
        if block.prints is not None:
            expect(block.prints, cell.stdout)

    def _sh(self, block):
        self.shell(block.text)

    def _console(self, block):
        before, *commands = re.split(r"^\$ ", block.text, flags=re.MULTILINE)
        assert commands and not before, f"{block.name} must start with a command"
        for command in commands:
            line, _, stated = command.partition("\n")
            expect(stated, self.shell(line))

    def _ssh_config(self, block):
        # ssh takes ~ from the password file and not from HOME, and the real home is not the test's to write.
        text = block.text.replace("~", str(Path.home()))
        self.ssh_config.write_text(text + self.ssh_config.read_text())

    def shell(self, script):
        """What it printed. That goes to a file, since a shared ssh connection would hold a pipe open."""
        log = Path.home() / "terminal"
        with log.open("w") as terminal:
            done = subprocess.run(
                ["bash", "-ec", script], stdin=subprocess.DEVNULL, stdout=terminal, stderr=terminal
            )
        printed = log.read_text(errors="replace")
        assert done.returncode == 0, f"This exited with {done.returncode}:\n{script}\n{printed}"
        return printed

    def close(self):
        if self._kernel:
            self._kernel.close()
