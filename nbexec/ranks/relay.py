"""A client knows only the job's folder. The leader carries requests to the ranks, and their news back."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from nbexec.store import JobFolder, gpus, requests
from nbexec.store.layout import format_ranks
from nbexec.store.ranks import RankFolder
from nbexec.store.requests import Notice, Phase

_STACK_PATIENCE_S = 8.0
_USAGE_S = 1.0


class Relay:
    def __init__(self, job: JobFolder, attempt: int, ranks: Sequence[RankFolder]) -> None:
        self._job, self._attempt, self._ranks = job, attempt, ranks
        self._asked: dict[str, tuple[float, dict[int, bytes | None]]] = {}  # by token: when, and who answers
        self._notice = Notice()
        self._paused = 0
        self._next_usage = 0.0
        self._peak = 0

    def tick(self, noticed: Sequence[RankFolder], ended: set[int]) -> None:
        """Pass on what is new. `noticed` are the ranks that have a notice."""
        self._pass_notices(noticed)
        self._pass_questions(ended)
        if time.monotonic() >= self._next_usage:
            self._next_usage = time.monotonic() + _USAGE_S
            self.sum_usage(ended)

    def _pass_notices(self, noticed: Sequence[RankFolder]) -> None:
        notices = {each.rank: requests.read_notice(each, self._attempt) for each in noticed}
        paused = [rank for rank, notice in notices.items() if notice.phase == Phase.PAUSED]
        # The debugger stays with one rank until that goes on, and while it takes a step.
        is_talking = any(self._paused in answers for _, answers in self._asked.values())
        if paused and self._paused not in paused and not is_talking:
            self._paused = min(paused)
        notice = notices.get(0, Notice())
        if self._paused in paused:
            notice = Notice(Phase.PAUSED.value, f"rank {self._paused} {notices[self._paused].text}")
        if notice != self._notice:
            if notice.phase:
                requests.write_notice(self._job, self._attempt, Phase(notice.phase), notice.text)
            else:
                requests.clear_notice(self._job, self._attempt)
            self._notice = notice

    def _pass_questions(self, ended: set[int]) -> None:
        questions = requests.questions(self._job)
        for token in self._asked.keys() - questions.keys():  # it is answered, or the asker has given up
            for rank in self._asked.pop(token)[1]:
                requests.withdraw(self._ranks[rank], token)
        for token, question in questions.items():
            if token not in self._asked:
                self._ask(token, question, ended)
            since, answers = self._asked[token]
            for rank in [rank for rank, answer in answers.items() if answer is None]:
                answers[rank] = requests.read_answer(self._ranks[rank], token)
            if question["do"] == "stack":
                is_whole = all(answer is not None or rank in ended for rank, answer in answers.items())
                if is_whole or time.monotonic() > since + _STACK_PATIENCE_S:
                    requests.answer(self._job, token, self._stacks(answers, ended).encode())
            elif answer := next(iter(answers.values())):
                requests.answer(self._job, token, answer)
            elif question["do"] == "peek" and 0 in ended:
                requests.refuse_peek(self._job, token, "Rank 0 has ended, and `peek` looks only there.")

    def _ask(self, token: str, question: dict[str, Any], ended: set[int]) -> None:
        whom = {"stack": range(len(self._ranks)), "debug": [self._paused]}.get(question["do"], [0])
        self._asked[token] = time.monotonic(), dict.fromkeys(whom)
        for rank in set(whom) - ended:
            requests.ask(self._ranks[rank], question, token)

    def _stacks(self, answers: dict[int, bytes | None], ended: set[int]) -> str:
        """Ranks that stand in the same place are shown once."""
        places: dict[str, list[int]] = {}
        for rank, answer in answers.items():
            silent = (
                "It gives no answer." if self._ranks[rank].start_of(self._attempt) else "It has not started."
            )
            text = answer.decode().rstrip() if answer else "It has ended." if rank in ended else silent
            places.setdefault(text, []).append(rank)
        return "\n".join(f"--- {format_ranks(ranks)}\n{text}\n" for text, ranks in places.items())

    def sum_usage(self, ended: set[int]) -> None:
        """Write the job's usage. The other nodes also take its changes as a sign that this node lives."""
        each = {folder.rank: folder.read_usage(self._attempt) or {} for folder in self._ranks}
        running = [usage for rank, usage in each.items() if rank not in ended]
        usage: dict[str, Any] = {key: sum(one.get(key, 0) for one in running) for key in ("cpu", "memory")}
        self._peak = max(self._peak, usage["memory"])
        usage["cpu_seconds"] = sum(one.get("cpu_seconds", 0) for one in each.values())
        asked = self._job.record.options.get("gpus", 0) * self._job.record.options.get("nodes", 1)
        usage["gpus"] = gpus.joined((gpu for one in each.values() for gpu in gpus.of_usage(one)), asked, sum)
        self._job.write_usage(self._attempt, {**usage, "peak_memory": self._peak, "time": time.time()})
