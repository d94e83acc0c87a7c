"""The server's addresses. Each takes Jupyter's own authentication, and does its reading on a thread."""

from __future__ import annotations

import asyncio
import functools
import importlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler, FileFindHandler
from jupyter_server.utils import url_path_join
from tornado import web

from nbexec.errors import NbexecError
from nbexec.lab.stores import Stores
from nbexec.store.pages import Runtime


class _Part:
    """Has one thread, so that it needs no lock, and a large store's list holds up no card."""

    def __init__(self, module: str, name: str, stores: Stores) -> None:
        self._thread = ThreadPoolExecutor(1, f"nbexec-{name}")
        # Imported at the first request, so that the server starts no slower.
        self._get = functools.cache(lambda: getattr(importlib.import_module(module), name)(stores))

    async def call(self, method: str, body: dict[str, Any]) -> Any:
        return await asyncio.wrap_future(self._thread.submit(lambda: getattr(self._get(), method)(**body)))


class _Handler(APIHandler):
    def initialize(self, part: _Part, method: str) -> None:
        self._part, self._method = part, method

    async def _answer(self) -> None:
        try:
            answer = await self._part.call(self._method, self.get_json_body() or {})
        except NbexecError as error:
            self.set_status(409)
            answer = {"message": str(error)}
        except (TypeError, KeyError) as error:
            raise web.HTTPError(400, f"The request is not as nbexec's page makes it: {error!r}") from error
        await self.finish(json.dumps(answer))


class _Reading(_Handler):
    @web.authenticated
    @authorized(action="read", resource="contents")
    async def post(self) -> None:
        await self._answer()


class _Asking(_Handler):
    @web.authenticated
    @authorized(action="execute", resource="kernels")
    async def post(self) -> None:
        await self._answer()


class _Page(APIHandler):
    def initialize(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @web.authenticated
    @authorized(action="execute", resource="kernels")
    def post(self) -> None:
        self._runtime.add_page(str((self.get_json_body() or {}).get("session", "")))
        self.finish("{}")


def add_to(server: Any) -> None:
    runtime = Runtime(getattr(server.kernel_manager, "connection_dir", "") or server.runtime_dir)
    runtime.add_server()
    stores = Stores(server.root_dir, runtime)
    cards, jobs = _Part("nbexec.lab.cards", "Cards", stores), _Part("nbexec.lab.jobs", "Jobs", stores)
    scripts = {"path": os.path.join(os.path.dirname(__file__), "static"), "no_cache_paths": ["/"]}
    routes = [
        ("page", _Page, {"runtime": runtime}),
        ("cards", _Reading, {"part": cards, "method": "look"}),
        ("unsaved", _Reading, {"part": cards, "method": "find_unsaved"}),
        ("jobs", _Reading, {"part": jobs, "method": "look"}),
        ("request", _Asking, {"part": jobs, "method": "request"}),
        (r"static/(\w+\.(?:js|css))", FileFindHandler, scripts),
    ]
    base = url_path_join(server.base_url, "nbexec")
    server.web_app.add_handlers(".*$", [(f"{base}/{path}", *rest) for path, *rest in routes])
