"""Puts a conversation into a shape that its chat template takes.

A repair changes only the place where it is needed, so the prompt of a later turn still starts with that of an earlier.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from forerun.text.probes import ChatTemplate, Message

Numbered = tuple[int, Message]  # with its place in the conversation as it was given, from 1

INSTRUCTING = ("system", "developer")
NO_RESULT = "This call has no result."
_MOST_CALLS = 64  # in one message. Gemma 4's template reads all of them again for each result
_STRICTEST = {"uAU", "UbU"}  # the shapes that are taken for granted when the probes have misled


class Arrangement(NamedTuple):
    numbered: list[Numbered]
    changes: list[str]  # each says what the template cannot take, and what was done


def arrangements(template: ChatTemplate, messages: list[Message], is_open: bool) -> Iterator[Arrangement]:
    """First as the probes advise, and then as the strictest templates want it. `is_open` if a new reply follows."""
    tried = []
    for takes in (template.takes, {"SU", *_STRICTEST}.__contains__, _STRICTEST.__contains__):
        arrangement = _Repairs(template, takes, is_open).of(messages)
        if arrangement.numbered not in tried:
            tried.append(arrangement.numbered)
            yield arrangement


class _Repairs:
    def __init__(self, template: ChatTemplate, takes: Callable[[str], bool], is_open: bool) -> None:
        self._template, self._takes, self._is_open = template, takes, is_open
        self._changes: dict[str, None] = {}
        self._joining: set[int] = set()  # instructions that have become the user's words, by number

    def of(self, messages: list[Message]) -> Arrangement:
        numbered = list(enumerate(messages, 1))
        count = sum(1 for _ in itertools.takewhile(lambda one: one["role"] in INSTRUCTING, messages))
        first, rest = self._first_instructions(numbered[:count]), numbered[count:]
        rest = self._with_results(self._later_instructions(rest))
        rest = self._in_turns(self._from_the_user(rest))
        if first and first[0][1]["role"] == "user":
            is_joined = bool(rest) and rest[0][1]["role"] == "user"
            first, rest = [_joined(first + rest[:is_joined])], rest[is_joined:]
        return Arrangement(first + rest, list(self._changes))

    def _note(self, change: str) -> None:
        self._changes[change] = None

    def _first_instructions(self, numbered: list[Numbered]) -> list[Numbered]:
        shape = "".join(one["role"][0].upper() for _, one in numbered[:3])
        if not shape or (("D" not in shape or self._knows_developers) and self._takes(f"{shape}U")):
            return numbered if self._knows_developers else [(n, one | {"role": "system"}) for n, one in numbered]
        numbered = [(n, one | {"role": "system"}) for n, one in numbered]
        if self._takes(f"{'S' * len(shape)}U"):
            return numbered
        number, joined = _joined(numbered)
        if self._takes("SU"):
            self._note("several system messages at the start, so they are joined into one")
            return [(number, joined)]
        self._note("a system message, so it is put at the start of the user's first message")
        return [(number, joined | {"role": "user"})]

    @property
    def _knows_developers(self) -> bool:
        return bool(self._template.remembered("developer", lambda: "developer" in self._template.source))

    @property
    def _has_calls(self) -> bool:
        return self._template.writes_calls and self._template.takes("UCT")

    def _later_instructions(self, numbered: list[Numbered]) -> list[Numbered]:
        """Agents add reminders as they go. Some templates refuse those, and some would move them to the top."""
        kept, last = [], ""
        for number, message in numbered:
            if message["role"] in INSTRUCTING:
                shape = ("S" if self._takes("SU") else "") + ("UCT_CT" if last == "tool" else "U_A_U")
                is_developer = message["role"] == "developer" and self._knows_developers
                roles = ["developer", "system"] if is_developer else ["system"]
                role = next((role for role in roles if self._takes(shape.replace("_", role[0].upper()))), "user")
                message = message | {"role": role}
                if role == "user":
                    self._note("a system message after the start, so it is put into the user's turn")
                    self._joining.add(number)
            else:
                last = message["role"]
            kept.append((number, message))
        return kept

    def _with_results(self, numbered: list[Numbered]) -> list[Numbered]:
        starts = [at for at, (_, one) in enumerate(numbered) if at == 0 or one["role"] == "assistant"]
        kept: list[Numbered] = []
        for start, end in itertools.pairwise([*starts, len(numbered)]):
            if "tool_calls" in numbered[start][1] and self._has_calls:
                is_written = (
                    end == start + 1 == len(numbered) and not self._is_open
                )  # nothing follows, not even a reply
                kept += self._round(numbered[start], numbered[start + 1 : end], is_written)
            else:
                kept += map(self._without_a_call, numbered[start:end])
        return kept

    def _without_a_call(self, numbered: Numbered) -> Numbered:
        """A client that shortens its history may cut between a call and its result."""
        number, message = numbered
        if message["role"] != "tool" or self._takes("UATAU") or not self._has_calls:
            return numbered
        self._note("a tool's result that follows no call, so it is put into the user's turn")
        self._joining.add(number)
        return number, {"role": "user", "content": f"A tool's result:\n{message['content']}"}

    def _round(self, calling: Numbered, after: list[Numbered], is_written: bool) -> list[Numbered]:
        """A message with calls, and all up to the assistant's next."""
        number, message = calling
        calls = message["tool_calls"]
        if any(map(_is_cut, calls)) and not self._takes("UXT"):
            self._note("the arguments of a call that was cut off, so they are left out")
            calls = [one | {"function": one["function"] | {"arguments": {}}} if _is_cut(one) else one for one in calls]
            message = message | {"tool_calls": calls}
        if message["content"].strip() and not self._template.takes("UWT"):
            self._note("words beside a call, so they get a message of their own")
            words = {key: value for key, value in message.items() if key != "tool_calls"}
            rest = number, {"role": "assistant", "content": "", "tool_calls": calls}
            return [(number, words), *self._round(rest, after, is_written)]
        after = self._with_known_ids(calls, after)
        results = [one for one in after if one[1]["role"] == "tool"]
        others = [one for one in after if one[1]["role"] != "tool"]
        if after[: len(results)] != results and (others[0][0] in self._joining or not self._takes("UCUT")):
            self._note("a message between a call and its result, so it is put after the result")
            after = results + others
        is_split = len(calls) > _MOST_CALLS or (len(calls) > 1 and not self._takes("UMTT"))
        is_missing = len(results) < len(calls) and not is_written
        is_filled = is_missing and (not self._takes("UCU") or self._template.awaits_results())
        if not (is_split or is_filled):
            return [(number, message), *after]
        answers, extra = _matched(calls, results)
        if is_missing:
            self._note("a call without a result, so it is given one that says so")
            answers = [found or [(number, _no_result(call))] for call, found in zip(calls, answers, strict=True)]
        if is_split:
            self._note("that many calls in a message, so each gets a message of its own, before its result")
            firsts = [message, *[{"role": "assistant", "content": ""}] * (len(calls) - 1)]
            each = zip(firsts, calls, answers, strict=True)
            kept = [one for first, call, found in each for one in ((number, first | {"tool_calls": [call]}), *found)]
        else:
            kept = [(number, message), *itertools.chain(*answers)]
        if not results and others and others[0][1]["role"] == "user" and not self._takes("UCTU") and self._takes("UbU"):
            extra = [(number, {"role": "assistant", "content": " "})]  # so that the user's words stay the user's
        return kept + extra + others

    def _with_known_ids(self, calls: list[Any], after: list[Numbered]) -> list[Numbered]:
        """Gemma 4's template finds a result's function by the id, and fails if no call has that id."""
        ids, results = {_id(call, "id") for call in calls}, [one for one in after if one[1]["role"] == "tool"]
        strays = {number for number, one in results if _id(one, "tool_call_id") not in ids and "name" not in one}
        if not strays or self._template.takes("UCTT"):
            return after
        self._note("a result with an id that no call has, so it goes with a call that lacks one")
        paired = {n: call for call, found in zip(calls, _matched(calls, results)[0], strict=True) for n, _ in found}
        fields = {n: {"tool_call_id": _id(paired[n], "id")} if n in paired else {"name": "unknown"} for n in strays}
        return [(number, one | fields.get(number, {})) for number, one in after]

    def _from_the_user(self, numbered: list[Numbered]) -> list[Numbered]:
        if not numbered or (first := numbered[0][1])["role"] != "assistant":
            return numbered
        if self._takes("CT" if "tool_calls" in first else "AU") and self._takes("SAU") == self._takes("SU"):
            return numbered
        self._note("a conversation that starts with the assistant, so an empty message of the user's comes first")
        return [(numbered[0][0], self._empty_question), *numbered]

    @property
    def _empty_question(self) -> Message:
        return {"role": "user", "content": "" if self._takes("uAU") else "..."}

    def _needs_a_turn_between(self, before: Message, message: Message) -> bool:
        """If the two were joined, the template would leave out the reply."""
        is_reply = before["role"] == message["role"] == "assistant" and "tool_calls" not in before
        has_calls = is_reply and "tool_calls" in message and self._has_calls
        return has_calls and not self._takes("UACTAU") and not self._template.keeps_words_beside_calls()

    def _in_turns(self, numbered: list[Numbered]) -> list[Numbered]:
        runs: list[list[Numbered]] = []
        for one in numbered:
            if runs and self._needs_a_turn_between(runs[-1][-1][1], one[1]):
                self._note("a call after a reply, so an empty message of the user's comes between")
                runs += [[(one[0], self._empty_question)], [one]]
            elif runs and self._joins(runs[-1], one):
                runs[-1].append(one)
            else:
                runs.append([one])
        kept = list(map(_joined, runs))
        for at, (number, message) in enumerate(kept[: len(kept) - (not self._is_open)]):
            is_empty = message["role"] == "assistant" and not message["content"] and "tool_calls" not in message
            if is_empty and not self._takes("UaU"):
                self._note("an empty reply, so a blank one stands for it")
                kept[at] = number, message | {"content": " " if self._takes("UbU") else "..."}
        return kept

    def _joins(self, run: list[Numbered], numbered: Numbered) -> bool:
        (number, message), role = numbered, run[0][1]["role"]
        if message["role"] == role == "assistant" and "tool_calls" not in run[-1][1]:
            if self._takes("UACTAU" if "tool_calls" in message else "UAAU"):
                return False
            self._note("a reply after another, so the two are joined")
            return True
        if message["role"] != "user" or role not in ("user", "tool"):
            return False
        if role == "user" and not self._joining.isdisjoint((number, run[-1][0])):
            return True
        if not self._takes("UU" if role == "user" else "UCTU"):
            self._note("a user's message after another or after a tool's result, so the two are joined")
            return True
        return number in self._joining and self._template.forgets_thoughts()


def _joined(run: list[Numbered]) -> Numbered:
    if len(run) == 1:
        return run[0]
    joined = {key: value for _, one in reversed(run) for key, value in one.items()}
    for key in joined.keys() & {"content", "reasoning", "reasoning_content", "thinking"}:
        joined[key] = "\n\n".join(text for _, one in run if isinstance(text := one.get(key), str) and text)
    return run[0][0], joined


def _is_cut(call: Any) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    return isinstance(function, dict) and not isinstance(function.get("arguments"), dict)


def _id(holder: Any, key: str) -> str | None:
    return found if isinstance(holder, dict) and isinstance(found := holder.get(key), str) else None


def _matched(calls: list[Any], results: list[Numbered]) -> tuple[list[list[Numbered]], list[Numbered]]:
    """Each call's result if it has one, by id or else in order, and the results that are left."""
    places: dict[str | None, list[int]] = {}
    for at in reversed(range(len(calls))):
        places.setdefault(_id(calls[at], "id"), []).append(at)
    answers, unnamed = [list[Numbered]() for _ in calls], []
    for result in results:
        if waiting := places.get(_id(result[1], "tool_call_id")):
            answers[waiting.pop()].append(result)
        else:
            unnamed.append(result)
    left = iter(unnamed)
    return [found or list(itertools.islice(left, 1)) for found in answers], list(left)


def _no_result(call: Any) -> Message:
    call_id = _id(call, "id")
    return {"role": "tool", "content": NO_RESULT} | ({"tool_call_id": call_id} if call_id else {})
