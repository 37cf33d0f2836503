"""The dashboard over HTTP: its files, its API, and the checks before both."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec
import orjson
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from semel.dashboard import api
from semel.dashboard.access import Access
from semel.dashboard.monitor import Monitor
from semel.drivers.text import one_line
from semel.errors import SemelError, StaleVersion, Unavailable, UsageError
from semel.monitoring.logs import log_uncaught
from semel.operations.jsonable import jsonable
from semel.operations.status import promptly
from semel.runtime.services import Services

_PAGE = Path(__file__).with_name("page")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"  # the browser refuses innerHTML
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_LARGEST_REQUEST = 8 * 2**20
_LONGEST_QUESTION = 45.0
"""Seconds. It is below the page's deadline, which would blame this server."""


def application(services: Services, monitor: Monitor, access: Access) -> web.Application:
    app = web.Application(
        middlewares=[_explained, _guard(access)], client_max_size=_LARGEST_REQUEST
    )
    app.on_response_prepare.append(_add_headers)
    app.add_routes(_files())
    for route, kinds in ((web.get, api.QUESTIONS), (web.post, api.CHANGES)):
        app.add_routes(
            route(f"/api/{name}", partial(_answer, kind, services, monitor))
            for name, kind in kinds.items()
        )
    return app


def _files() -> Iterator[web.RouteDef]:
    for file in _PAGE.rglob("*"):
        if kind := _TYPES.get(file.suffix):
            path = file.relative_to(_PAGE).as_posix().removesuffix("index.html")
            yield web.get(f"/{path}", partial(_file, file.read_bytes(), kind))


async def _file(body: bytes, kind: str, request: web.Request) -> web.Response:
    return web.Response(body=body, content_type=kind, charset="utf-8")


async def _answer(
    kind: type[api.Request], services: Services, monitor: Monitor, request: web.Request
) -> web.Response:
    is_change = request.method == "POST"
    try:
        if is_change:
            asked = msgspec.json.decode(await request.read(), type=kind)
        else:
            asked = msgspec.convert(dict(request.query), kind, strict=False)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise UsageError(f"the request is not valid: {one_line(str(error))}.") from None
    if not is_change:
        return _json(await promptly("store", asked.answer(services, monitor), _LONGEST_QUESTION))
    try:
        return _json(await asked.answer(services, monitor))
    finally:  # a change that failed may have been made in part
        monitor.hurry()


def _guard(access: Access) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        if not access.knows_host(host):
            return _refusal(403, "this host name is not known. Pass it to --allow-host.")
        if origin is not None and not access.knows_origin(origin, host):
            return _refusal(403, "the request comes from another site's page.")
        # The files hold no data, and they are what asks for the token.
        is_api = request.path.startswith("/api/")
        if is_api and not access.admits(request.headers.get("Authorization", "")):
            return _refusal(401, "the token is missing or wrong.")
        # Another site's page cannot send this type without asking first, and is never allowed.
        if request.method == "POST" and request.content_type != "application/json":
            return _refusal(415, "a change must be sent as application/json.")
        return await handler(request)

    return guard


@web.middleware
async def _explained(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:
        return _refusal(error.status, f"{error.reason}.")
    except UsageError as error:
        return _refusal(400, str(error))
    except Unavailable as error:
        return _refusal(503, str(error))
    except StaleVersion as error:
        return _refusal(412, str(error))
    except SemelError as error:
        return _refusal(409, str(error))
    except Exception as error:
        log_uncaught(error)
        return _refusal(500, "the dashboard failed. Its log has the traceback.")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _refusal(status: int, error: str) -> web.Response:
    return _json({"error": error}, status)


def _json(value: object, status: int = 200) -> web.Response:
    body = orjson.dumps(jsonable(value))
    return web.Response(body=body, status=status, content_type="application/json")
