"""Sends notifications through Apprise, in a process of its own. With no arguments, it checks addresses.

Apprise's messages may quote an address, so none of them is passed on.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import logging
import os
import re
import signal
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbexec.configuration import secrets
from nbexec.errors import NbexecError, suggest
from nbexec.states import JobState
from nbexec.store import JobFolder, Outcome, files, job_kinds, open_store
from nbexec.store.notifications import LONGEST_TRY_S, Notification, Try, ending_of
from nbexec.system import processes
from nbexec.system.units import format_duration, shorten
from nbexec.worker.tracebacks import last_line_of

_LONGEST_LINE = 400
_WAIT_S = 0.25
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_INSTALL = "Install nbexec with the extra [notify], from its folder or git URL, or run `pip install apprise`."


class Message(NamedTuple):
    title: str
    body: str
    notify_type: str


def main(argv: Sequence[str]) -> int:
    logging.getLogger("apprise").propagate = False
    if not argv:
        print(problem := _problem_with(json.load(sys.stdin)))
        return bool(problem)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler that ends the job signals this process too
    store = open_store(argv[0])
    store.clients.pinning = False
    store.check()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    due = [Notification(store, name) for name in argv[1:]]
    while due := [each for each in due if not _take_turn(each)]:
        time.sleep(_WAIT_S)  # a try that is under way may fail where this one would not
    return 0


def _take_turn(notification: Notification) -> bool:
    """Try to send it. Return False if another process is at it."""
    with contextlib.suppress(OSError):  # its jobs were removed, or the disk is full
        if notification.is_pending and not (last := notification.last_try()).is_handed_over:
            if not (own := notification.begin(last)):
                return False
            signal.alarm(LONGEST_TRY_S)
            try:
                _try(notification, own)
            finally:
                signal.alarm(0)
    return True


def _problem_with(addresses: Sequence[str]) -> str:
    try:
        apprise = importlib.import_module("apprise")
    except ImportError:
        return f"`notify` needs Apprise, which this Python cannot import. {_INSTALL}"
    for number, address in enumerate(addresses, 1):
        if apprise.Apprise.instantiate(address) is None:
            scheme = address.partition(":")[0].lower()
            which = (
                f"address {number} ({scheme}://...)" if len(addresses) > 1 else f"this {scheme}:// address"
            )
            return f"Bad value for 'notify': Apprise does not take {which}.{_advice(apprise, scheme)}"
    return ""


def _advice(apprise: Any, scheme: str) -> str:
    if scheme in ("http", "https"):
        return f" For a plain webhook, write json{scheme[4:]}:// in place of {scheme}://."
    services = {
        name: service
        for service in apprise.Apprise().details(show_disabled=True)["schemas"]
        for name in (*(service["protocols"] or ()), *(service["secure_protocols"] or ()))
    }
    if scheme not in services:
        return f" It has no such service.{suggest(scheme, services)}"
    if not services[scheme]["enabled"]:
        return " That service needs a package that is not installed, or another system."
    forms = [form.replace("{schema}", scheme) for form in services[scheme]["details"]["templates"]]
    return f" One looks like {forms[0]}." if forms else ""


# Sending


def _try(notification: Notification, own: Try) -> None:
    if not notification.is_pending:  # the last try has just closed it
        notification.end(own, is_last=True)
        return
    problem = ""
    try:
        addresses, message = notification.unsettled(own), message_for(notification.jobs())
        apprise = importlib.import_module("apprise")
    except ImportError:
        problem = f"The notification was not sent from {processes.HOST}: {sys.executable} has no Apprise."
    except (NbexecError, OSError) as error:
        problem = f"The notification was not sent: its jobs cannot be read. {error}"
    else:
        for key, address in addresses.items():
            what = f"The notification to {address.partition(':')[0]}://..."
            doubt = f"{what} may not have arrived: {processes.HOST} got no answer in time."
            own.settled[key] = doubt  # should this process be killed now, nobody sends it again
            notification.save(own)
            failure = _send(apprise, address, message)
            if failure is None:
                own.settled[key] = ""
            elif not failure.may_have_arrived:
                del own.settled[key]
                problem = f"{what} was not sent from {processes.HOST}: {failure.why}."
    own.problem = problem  # until now, the card has shown that of the last try
    notification.end(own, is_last=not problem)
    for trouble in filter(None, [own.problem, *own.settled.values()]):
        if trouble not in notification.lead.read_launch_log():
            files.append(notification.lead.launch_log, os.fsencode(f"nbexec: {trouble}\n"))


class _Failure(logging.Handler):
    """Works out why a send failed. Apprise only logs that, while it handles the exception."""

    why = "Apprise could not deliver it"
    may_have_arrived = False

    def emit(self, record: logging.LogRecord) -> None:
        if status := re.search(r"error=(\d{3})\b", record.getMessage()):
            self.why = f"the service answered with the status {status[1]}"
        chain = [sys.exc_info()[1]]
        while chain[-1] and (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
            chain.append(cause)
        kinds = {type(error).__name__ for error in chain}
        if kinds & {"ReadTimeout", "ReadTimeoutError", "RemoteDisconnected"}:
            self.may_have_arrived = True
        elif first := chain[-1]:
            self.why = getattr(first, "strerror", None) or type(first).__name__


def _send(apprise: Any, address: str, message: Message) -> _Failure | None:
    failure, log = _Failure(logging.WARNING), logging.getLogger("apprise")
    log.addHandler(failure)
    try:
        target = apprise.Apprise(asset=apprise.AppriseAsset(app_id="nbexec", async_mode=False))
        is_sent = target.add(address) and target.notify(**message._asdict(), body_format="text")
    except Exception as error:
        is_sent, failure.why = False, f"Apprise raised {type(error).__name__}"
    finally:
        log.removeHandler(failure)
    return None if is_sent else failure


# What it says


def message_for(jobs: Sequence[JobFolder]) -> Message:
    hopeful: set[str] = set()
    endings = {job: outcome for job in jobs if job.exists() and (outcome := ending_of(job, hopeful))}
    if not endings:
        raise NbexecError("They have been removed.")
    order = [JobState.FAILED, JobState.CANCELLED, JobState.DONE]
    states = {job: JobState.FAILED if each.notes.item_error else each.state for job, each in endings.items()}
    worst = min(states, key=lambda job: order.index(states[job]))
    state, record = states[worst], worst.record
    name, sweep = record.group["name"] if record.group else record.name, record.group
    lines = [f"{'Sweep' if sweep else 'Job'} {name} ({sweep['id'] if sweep else record.id}): {state}"]
    if starts := [outcome.started for outcome in endings.values() if outcome.started]:
        ended = max(outcome.ended for outcome in endings.values() if outcome.started)
        lines[0] += f", ran {format_duration(max(0.0, ended - min(starts)))}"
    else:
        lines[0] += ", from the cache" if record.cached_from else ", did not run"
    if sweep:
        counts = Counter(states.values())
        some = (
            f"{len(endings)} of its {sweep['size']} jobs ran" if len(endings) < sweep["size"] else "Its jobs"
        )
        lines.append(f"{some}: {', '.join(f'{counts[each]} {each}' for each in order[::-1] if counts[each])}")
    if state is not JobState.DONE:
        lines.append(f"{record.name}: " * bool(sweep) + _last_line(worst, endings[worst]))
    kind = dict(zip(order, ("failure", "warning", "success"), strict=True))[state]
    title, body = (text.encode(errors="replace").decode() for text in (f"{name}: {state}", "\n".join(lines)))
    return Message(f"nbexec: {title}", body, kind)


def _last_line(job: JobFolder, outcome: Outcome) -> str:
    error = outcome.error
    if outcome.notes.item_error:
        line = f"an item raised {outcome.notes.item_error}"
    elif error and outcome.reason.startswith(error["type"]):
        line = last_line_of(error)
        if job_kinds.of(job.record).result_is_output:
            line = ": ".join([line, *job.read_log("stderr", outcome.attempt, 2000).strip().splitlines()[-1:]])
    else:
        line = "".join(outcome.reason.strip().splitlines()[-1:])
    with contextlib.suppress(NbexecError, OSError):  # clean-up has dropped its environment
        given = job.read_environment()
        line = secrets.here(given.kernel, given.env, secrets.named(given.notify)).in_code(line)
    return shorten(_COLOURS.sub("", line), _LONGEST_LINE)
