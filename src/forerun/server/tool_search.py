"""Tools that join or leave in the course of a conversation.

A deferred tool is not in the prompt until a search finds it. Its definition then stands where it was found, and not
with the other tools, so that all that comes before is still reused.
"""

import json
from collections.abc import Iterable

from forerun.frontend.chat import ChatJob, Function
from forerun.server import limits
from forerun.server.errors import ApiError
from forerun.utils.log import notice_once


class ToolSet:
    """Each change returns the words that tell the model of it."""

    def __init__(self, tools: Iterable[tuple[Function, bool]], client_searches: bool) -> None:
        """Each tool comes with whether it is deferred."""
        self._known: dict[str, Function] = {}
        self._first: set[str] = set()  # those that the template writes
        for tool, is_deferred in tools:
            if tool.name in self._known:
                raise ApiError(f"two tools have the name {tool.name}", param="tools")
            self._known[tool.name] = tool
            if is_deferred and not client_searches:
                notice_once(
                    "Forerun runs no tool search of its own, so the model sees the deferred tools from the start"
                )
            if not (is_deferred and client_searches):
                self._first.add(tool.name)
        self._seen, self._removed = set(self._first), set[str]()

    def load(self, name: str) -> str:
        if name not in self._known:
            return f"The tool {name} is not available."
        self._removed.discard(name)
        if name in self._seen:
            return f"You can call the tool {name}."
        self._seen.add(name)
        definition = json.dumps(self._known[name].for_template()["function"], ensure_ascii=False)
        return f"You can now call this tool, as you call the others: {definition}"

    def add(self, tool: Function) -> str:
        if self._known.get(tool.name) != tool:
            self._known[tool.name] = tool
            self._seen.discard(tool.name)
        return self.load(tool.name)

    def remove(self, name: str) -> str:
        self._removed.add(name)
        return f"The tool {name} is no longer available."

    def give_to(self, job: ChatJob) -> ChatJob:
        """After the last change. A tool that `tool_choice` names is shown, even if no search has found it."""
        first = self._first | (set(job.allowed or ()) - self._seen)
        job.tools = [tool for name, tool in self._known.items() if name in first or name in self._seen]
        if len(job.tools) > limits.MAX_TOOLS:
            raise ApiError(f"there are {len(job.tools)} tools, and the limit is {limits.MAX_TOOLS}", param="tools")
        if first:  # without any, the template would not say how to write a call
            job.deferred = self._seen - first
        if self._removed and job.allowed is None:
            job.allowed = [tool.name for tool in job.tools if tool.name not in self._removed]
        return job
