"""The few things that templates spell differently: a tool's role and result, reasoning, and a call's arguments.

A message is given to the template as its row spelled it. Only where the template would lose that spelling, as a small
trial chat shows, does it get another.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from support.rows.messages import REASONING_KEYS, SPELLED, Message
from support.rows.values import as_json

CALL_ID = "123456789"  # Mistral's template insists on nine characters

_WORD = "Zq1Zq"  # no template has it of its own
_TOOL_ROLES = ("tool", "observation", "ipython")
_PLAIN_ROLES = ("system", "user", "assistant")


def _call(arguments: Any, content: str | None = "") -> Message:
    call = {"id": CALL_ID, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


class Spelling:
    def __init__(self, trial: Callable[[list[Message]], str], has_tool_role: bool) -> None:
        """`trial` renders some messages after a question. `has_tool_role` says that the template means to write one."""
        self.trial = trial
        self.has_tool_role = has_tool_role
        self.role = cache(self._role)
        self.reasoning_key = cache(self._reasoning_key)
        self.takes_an_object = cache(self._takes_an_object)
        self.call_form = cache(self._call_form)

    def of(self, message: Message) -> Message:
        if len(message) == 2 and message["role"] in _PLAIN_ROLES:
            return message

        message = dict(message)
        spelled = message.pop(SPELLED, {})
        if message["role"] in ("tool", "developer"):
            message["role"] = self.role(spelled.get("role", message["role"]), spelled.get("is_translated", False))
        if "result" in spelled and self.takes_an_object(message["role"], isinstance(spelled["result"], list)):
            message["content"] = spelled["result"]
        if message.get("reasoning_content"):
            key = self.reasoning_key(spelled.get("reasoning", "reasoning_content"))
            message[key] = message.pop("reasoning_content")
        if "tool_calls" in message:
            self._respell_calls(message, spelled.get("arguments"))
        return message

    def _respell_calls(self, message: Message, strings: list[str | None] | None) -> None:
        calls = []
        for index, call in enumerate(message["tool_calls"]):
            string = strings[index] if strings else None
            takes_string, no_content = self.call_form(string is not None)
            if takes_string:
                function = call["function"]
                call = call | {"function": function | {"arguments": string or as_json(function["arguments"])}}
            calls.append(call)
            message["content"] = message["content"] or no_content
        message["tool_calls"] = calls

    def _role(self, spelled: str, is_translated: bool) -> str:
        roles = [spelled, "system"] if spelled == "developer" else [spelled, *_TOOL_ROLES]

        # Many templates write any role that they are given. That does not show that the model knows ShareGPT's.
        if is_translated and self.has_tool_role:
            roles.insert(0, "tool")

        for role in roles:
            if _WORD in self._with_a_message_of(role, _WORD):
                return role
        return spelled

    def _with_a_message_of(self, role: str, content: Any) -> str:
        message = {"role": role, "content": content, "tool_call_id": CALL_ID, "name": "f"}
        if role in ("system", "developer"):
            return self.trial([message])
        return "".join(self.trial([reply, message]) for reply in self._replies())

    def _replies(self) -> list[Message]:
        """Some templates write a tool's result, or reasoning, only beside a call."""
        return [{"role": "assistant", "content": "a"}, self.of(_call({}))]

    def _takes_an_object(self, role: str, is_list: bool) -> bool:
        """As a tool's result. One that only prints it would write Python, and is better given JSON."""
        result = {"x": _WORD}
        text = self._with_a_message_of(role, [result] if is_list else result)
        return _WORD in text and str(result) not in text

    def _reasoning_key(self, spelled: str) -> str:
        for key in (spelled, *REASONING_KEYS):
            if any(_WORD in self.trial([reply | {key: _WORD}]) for reply in self._replies()):
                return key
        return spelled

    def _call_form(self, is_string: bool) -> tuple[bool, str | None]:
        """Whether arguments are to be a string, and the content of a message that has only calls."""
        arguments = {"x": _WORD}
        string = as_json(arguments)
        for as_string in (is_string, not is_string):
            for no_content in ("", None):
                text = self.trial([_call(string if as_string else arguments, no_content)])

                # A template that wants an object may quote a string again, or put it between braces of its own.
                keeps_string = string in text and f"{{{string}}}" not in text
                if keeps_string if as_string else _WORD in text:
                    return as_string, no_content
        return False, ""
