"""Reads an instance's reply, or passes it on to the client."""

import aiohttp
from aiohttp import hdrs, web

from headrace.router.instances import UNREACHABLE, Instance
from headrace.server.apis import error_events
from headrace.server.errors import ApiError
from headrace.server.request_log import RECORD
from headrace.server.sending import EVENT_STREAM, STREAM_HEADERS, ResponseWriter, Sender

_END_OF_EVENT = b"\n\n"
_MAX_HELD_BYTES = 2**16


class Reply:
    """A response whose headers have arrived."""

    def __init__(self, instance: Instance, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self._instance = instance
        self._response = response

    async def read(self) -> bytes:
        async with self._instance.awaited():
            return await self._response.read()

    async def whole(self) -> web.Response:
        return web.Response(body=await self.read(), status=self.status, content_type=self._response.content_type)

    async def relay(self, request: web.Request, sender: Sender) -> web.StreamResponse:
        """Pass the reply on. It raises one of UNREACHABLE only if the client has been sent nothing."""
        request[RECORD].details["worker"] = self._instance.name
        if self._response.content_type == EVENT_STREAM:
            async with sender.open(request, STREAM_HEADERS) as writer:
                await self._copy_events(writer, request)
        elif self._response.content_length is None:  # It is too long to hold.
            headers: dict[str, str] = {hdrs.CONTENT_TYPE: self._response.content_type}
            async with sender.open(request, headers, self.status) as writer:
                await self._copy_body(writer)
        else:
            return await self.whole()
        return writer.response

    async def _copy_body(self, writer: ResponseWriter) -> None:
        try:
            async with self._instance.awaited():
                async for data in self._response.content.iter_any():
                    await writer.write(data)
        except UNREACHABLE:
            raise self._failure() from None

    async def _copy_events(self, writer: ResponseWriter, request: web.Request) -> None:
        """Hold back an unfinished event, unless it is long, so that an error can follow where the source breaks off."""
        held = b""
        num_events = 0
        try:
            async with self._instance.awaited():
                async for data in self._response.content.iter_any():
                    events, separator, held = (held + data).rpartition(_END_OF_EVENT)
                    num_events += events.count(_END_OF_EVENT) + bool(separator)
                    await writer.write(events + separator)
                    if len(held) > _MAX_HELD_BYTES:
                        await writer.write(held[:-1])  # The last byte may be half of the event's end.
                        held = held[-1:]
        except UNREACHABLE:
            failure = self._failure()
            request[RECORD].fail(failure)
            await writer.write(_END_OF_EVENT + error_events(request.path, failure, num_events))

    def _failure(self) -> ApiError:
        message = f"the {self._instance.role} instance failed"
        return ApiError(502, message, cause=message)
