"""Telling which of vLLM's replies are streamed as plain text, with no tool-call or reasoning parser.

Several of those parsers lose text, or break a call's JSON, when one delta has several tokens.
"""

import logging
from functools import wraps
from importlib import import_module
from typing import Any

from ..preconditions import warn_if_incompatible
from .patching import run_after

_COMPLETION_PREFIX, _CHAT_PREFIX = "cmpl-", "chatcmpl-"
"""How vLLM starts the request IDs of its Completions API, which never parses, and of its Chat Completions API."""

_log = logging.getLogger("vllm.gemm_dispatch")


class ParserWatch:
    """Watches the parsers that vLLM's API server chooses as it starts. In any doubt, a reply counts as parsed."""

    def __init__(self) -> None:
        self._chosen: set[type | None] = set()
        # The parsers are slow to import. Only a front end makes an OutputProcessor, and it does so before it chooses.
        run_after(import_module("vllm.v1.engine.output_processor").OutputProcessor, "__init__", self._watch)

    def is_plain_text(self, request_id: str) -> bool:
        """Return whether a request's reply is known to meet no parser."""
        if request_id.startswith(_CHAT_PREFIX):
            return self._chosen == {None}
        return request_id.startswith(_COMPLETION_PREFIX)

    def _watch(self, *_: Any, **__: Any) -> None:
        with warn_if_incompatible(_log, "its streaming of chats"):
            manager = import_module("vllm.parser.parser_manager").ParserManager
            get_parser = manager.get_parser.__func__

            @wraps(get_parser)
            def get_and_note_parser(*arguments: Any, **options: Any) -> Any:
                parser_class = get_parser(*arguments, **options)
                self._chosen.add(parser_class)
                return parser_class

            manager.get_parser = classmethod(get_and_note_parser)
