"""A chat with a server: Headrace's, its router, or any other that has vLLM's `/tokenize`."""

import json
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from headrace.cli.chat.conversation import Messages, Piece
from headrace.errors import PromptTooLongError, UserError

_MAX_ERROR_BYTES = 2**14


class RemoteModel:
    def __init__(self, url: str, *, name: str | None, api_key: str | None, temperature: float | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise UserError(f"--url is an address such as http://127.0.0.1:8000, not {url!r}")
        self._url = url.rstrip("/").removesuffix("/v1")
        self._api_key = api_key or os.environ.get("VLLM_API_KEY")
        self._temperature = temperature
        with self._ask("/v1/models") as response:
            limits = {card["id"]: card["max_model_len"] for card in json.load(response)["data"]}
            self._name = name or next(iter(limits))
        if self._name not in limits:
            raise UserError(f"{self._url} serves {', '.join(limits)}, not {self._name}")
        self.max_model_len: int = limits[self._name]

    def count_tokens(self, messages: Messages) -> int:
        with self._ask("/tokenize", {"model": self._name, "messages": messages}) as response:
            return json.load(response)["count"]

    def stream(self, messages: Messages, max_tokens: int) -> Generator[Piece, None, None]:
        body = {
            "model": self._name,
            "messages": messages,
            "max_tokens": max_tokens,
            "temperature": self._temperature,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        with self._ask("/v1/chat/completions", body) as response:
            for chunk in _chunks_of(response):
                for choice in chunk["choices"]:
                    yield Piece(
                        text=choice["delta"].get("content") or "",
                        num_tokens=chunk["usage"]["completion_tokens"],
                        finish_reason=choice.get("finish_reason"),
                        reasoning=choice["delta"].get("reasoning") or "",
                    )

    @contextmanager
    def _ask(self, path: str, body: dict[str, Any] | None = None) -> Iterator[HTTPResponse]:
        """Make a request. A failure, or a reply that the block cannot read, becomes a `UserError`."""
        url = self._url + path
        try:
            request = Request(url, headers={"Content-Type": "application/json"})
            if body is not None:
                request.data = json.dumps(body).encode()
            if self._api_key:
                request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
            with urlopen(request) as response:
                yield response
        except HTTPError as error:
            with error:
                raise _refusal(url, error) from None
        except UserError:
            raise
        except (OSError, HTTPException) as error:
            raise UserError(f"no answer from {url}: {getattr(error, 'reason', error)}") from None
        except (ValueError, LookupError, TypeError, StopIteration) as error:
            raise UserError(f"{url} does not answer as Headrace or vLLM would: {error!r}") from None


def _chunks_of(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    for line in response:
        if not line.startswith(b"data:"):
            continue
        data = line.removeprefix(b"data:").strip()
        if data == b"[DONE]":
            response.read()  # Hanging up before the end would show in the server's log.
            return
        chunk = json.loads(data)
        if "error" in chunk:
            raise UserError(f"the server failed: {chunk['error']['message']}")
        yield chunk
    raise UserError("the server's answer broke off")


def _refusal(url: str, error: HTTPError) -> UserError:
    try:
        message = json.loads(error.read(_MAX_ERROR_BYTES))["error"]["message"]
    except (ValueError, LookupError, TypeError):  # A proxy's page, perhaps.
        message = error.reason
    if "maximum context length" in message:
        return PromptTooLongError(message)
    return UserError(f"{url} answered {error.code}: {message}")
