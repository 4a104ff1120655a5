"""The episodes that the options ask for: the user's own function, or the loop of --tools and --environment_factory."""

import asyncio
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from extras.agents import schemas, tool_calls
from extras.agents.conversation import Conversation, Language
from extras.methods import fingerprints, user_code
from extras.methods.episodes import Episode, Player
from extras.methods.user_code import Loader, Worker, name_of
from extras.sampling import prompt_sources
from extras.sampling.reasoning import Splitter
from run import Run
from support import UserError, log
from support.rows import chat, shapes
from support.rows.messages import Message, as_json, is_blank, kinds_of_parts, only_text
from support.rows.shapes import Dropped

Tools = dict[str, Callable[..., Any]]

_OF_A_PROMPT = ("prompt", "messages", "system", "chat_template_kwargs")
# What signal, sqlite3 and greenlet, which Playwright uses, say in a thread that is not their own.
_OF_A_WRONG_THREAD = re.compile("only works in main thread|used in that same thread|switch to a different thread")


def load(run: Run, loader: Loader, splitter: Splitter) -> Player:
    options = run.options
    if run.objective.takes != "prompts":
        raise UserError("--episode, --tools and --environment_factory need --objective grpo, with --max_steps 0 too.")
    language = Language(run, splitter)
    wording = repr([run.tok.fingerprint(), options.chat_template_kwargs, options.system_prompt])
    loader.fingerprints["the chat template or the system prompt of the episodes"] = fingerprints.digest(wording)
    if not options.episode:
        return _ToolLoop(language, loader).player
    if options.tools or options.environment_factory:
        raise UserError(
            "An --episode runs its own tools. Leave it out, or leave out --tools and --environment_factory."
        )

    name = name_of(options.episode)
    function = loader.load(options.episode, "episode", f"the episode {name}")
    if inspect.isfunction(function) and not inspect.iscoroutinefunction(inspect.unwrap(function)):
        raise UserError(f"--episode takes a function like `async def {name}(row, ask)`, and this one is not async.")

    async def play(episode: Episode) -> Any:
        row = episode.question.row
        with suppress(UserError, Dropped):  # if it asks this, it gets the random numbers of plain GRPO
            own_prompt = prompt_sources.prompt_of(deepcopy(row), run.tok, replace(options, prompt_style="chat"))
            episode.question = replace(episode.question, ids=own_prompt.ids)
        return await function(deepcopy(row), Conversation(language, episode, {}, False).ask)

    return Player(name, play, may_score=True)


class _WrongThread(BaseException):
    """A plain function has turned out to work only in the main thread."""


class _ToolLoop:
    """Ask, run the calls, and ask again, until a reply has none.

    Episodes run side by side, but the calls of one reply run in order. If any of them is malformed, none is run.
    """

    def __init__(self, language: Language, loader: Loader) -> None:
        options = language.options
        self.language = language
        self.functions = [loader.load(given, "tools", f"the tool {name_of(given)}") for given in options.tools]
        self.environments: dict[int, Any] = {}  # by the index of the episode that gets each
        self.needs_the_main_thread = False
        self.warned_of: set[str] = set()

        self.factory = None
        self.player = Player(f"with {', '.join(map(name_of, options.tools))}", self.play)
        if given := options.environment_factory:
            title = f"the environment {name_of(given)}"
            self.factory = loader.load(given, "environment_factory", title, "FILE.py:CLASS")
            first = self.environments[0] = _first_environment(self.factory, name_of(given))
            self.player = Player(type(first).__name__, self.play, may_score=hasattr(first, "get_reward"))

        self.schemas = list(map(schemas.of, self.functions + _public_methods(self.environments.get(0))))
        names = [schema["function"]["name"] for schema in self.schemas]
        for name in names:
            if names.count(name) > 1:
                raise UserError(f"Two tools are named {name}, and the model could not tell them apart.")
            language.syntax.require_round_trip(tool_calls.call_of(name, {}), self.schemas)

        template = chat.template(language.tok, has_tools=True)
        length = len(language.tok.encode(template.render(template.stub, template.needs | {"tools": self.schemas})))
        log.say(f"Tools: {', '.join(names) or 'none'}. With their schemas, an empty prompt has {length:,} tokens")

    async def play(self, episode: Episode) -> Any:
        try:
            return await self._play_and_score(episode, Worker())
        except _WrongThread:
            episode.start_again()
            return await self._play_and_score(episode, Worker())

    async def _play_and_score(self, episode: Episode, worker: Worker) -> Any:
        observation = await self._reset(episode, worker) if self.factory else None
        messages, variables = self._prompt_of(episode.question.row, observation)
        try:
            await self._converse(episode, worker, messages, variables)
        except asyncio.CancelledError:
            if not episode.was_cancelled:
                raise

        if not self.player.may_score:
            return None
        if episode.ended != "timed_out":
            return await self._call(episode.environment.get_reward, episode, worker)
        with suppress(Exception, _WrongThread):  # a call was broken off, and may still have the worker
            return await self._call(episode.environment.get_reward, episode, Worker())
        return None

    def _prompt_of(self, row: dict[str, Any], observation: str | None) -> tuple[list[Message], chat.Variables]:
        """As in TRL, what an environment's `reset` returns is added to the row's `prompt`, or stands in for it."""
        options = self.language.options
        if self.factory:
            row = shapes.read_keys(row, shapes.renames(options))
            options = prompt_sources.without_renames(options)
            has_a_prompt = not all(is_blank(row.get(key)) for key in ("prompt", "messages"))
            if has_a_prompt or observation:  # the other keys were for `reset`
                row = {key: item for key, item in row.items() if key in _OF_A_PROMPT}
            if not has_a_prompt and observation:
                row["prompt"] = [{"role": "user", "content": ""}]
            if not (has_a_prompt or shapes.has_prompt(row) or "problem" in row):
                raise UserError("the row has no prompt, and reset has returned no text")

        *_, messages, variables = prompt_sources.prompt_of(deepcopy(row), self.language.tok, options)
        if not messages:
            raise UserError("tools need a prompt of messages or of plain words, and not one that is templated already")
        messages[-1]["content"] += observation or ""
        return messages, variables

    async def _reset(self, episode: Episode, worker: Worker) -> str | None:
        """Give the episode an environment. Rewards read it afterwards, so no other that is played with it gets it."""
        assert self.factory
        if episode.index not in self.environments:
            self.environments[episode.index] = await episode.server.in_the_callers_thread(self.factory)
        environment = self.environments[episode.index]
        observation = await self._call(partial(environment.reset, **deepcopy(episode.question.row)), episode, worker)
        episode.environment = environment
        return None if observation is None else only_text(observation, "what reset returns")

    async def _converse(
        self, episode: Episode, worker: Worker, messages: list[Message], variables: chat.Variables
    ) -> None:
        tools = {tool.__name__: tool for tool in self.functions + _public_methods(episode.environment)}
        conversation = Conversation(self.language, episode, variables, shares_the_limit=True)
        for rounds in count():
            reply, is_cut_off, malformed = await conversation.reply_to(messages, self.schemas, [])
            has_calls = "tool_calls" in reply or malformed
            if not has_calls or is_cut_off or rounds == self.language.options.max_tool_calling_iterations:
                return

            messages.append(reply)
            if malformed:
                error = as_json({"error": f"The tool call is malformed: {malformed}."})
                messages.append({"role": "tool", "name": "error", "tool_call_id": "c00000000", "content": error})
            for call in reply.get("tool_calls", ()):
                name = call["function"]["name"]
                result = await self._result_of(tools, name, call["function"]["arguments"], episode, worker)
                messages.append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": result})

    async def _result_of(
        self, tools: Tools, name: str, arguments: dict[str, Any], episode: Episode, worker: Worker
    ) -> str:
        try:
            if name not in tools:
                raise LookupError(f"There is no tool named {name}.")
            result = await self._call(partial(tools[name], **deepcopy(arguments)), episode, worker)
            is_in_parts = isinstance(result, list) and kinds_of_parts(result) == {"text"}
            text = only_text(result, "a result") if is_in_parts else str(result)
        except (Exception, SystemExit) as error:
            episode.failed_calls += 1
            text = as_json({"error": str(error)})
            if name in tools and name not in self.warned_of:  # it may be a fault of the tool's, and not of the model's
                self.warned_of.add(name)
                log.warn(f"The tool {name} raised {user_code.described(error)}. Errors go back to the model.")
        return text.encode(errors="replace").decode()  # a lone surrogate cannot be tokenized

    async def _call(self, function: Callable[[], Any], episode: Episode, worker: Worker) -> Any:
        """Await an async function, or run a plain one in the episode's thread, so that it holds up no other."""
        if inspect.iscoroutinefunction(function):
            return await function()
        if self.needs_the_main_thread:
            result = await episode.server.in_the_callers_thread(function)
            return await result if inspect.isawaitable(result) else result

        try:
            result = await asyncio.wrap_future(worker.submit(function))
        except asyncio.CancelledError:
            worker.interrupt()
            self.environments.pop(episode.index, None)  # the call may go on for a while
            raise
        except Exception as error:
            self._require_right_thread(error)
            raise
        self._require_right_thread(result)  # many tools return their errors
        return await result if inspect.isawaitable(result) else result

    def _require_right_thread(self, outcome: object) -> None:
        """TRL calls plain tools in the main thread, and those that set an alarm, or share a connection, rely on it."""
        complaint = _OF_A_WRONG_THREAD.search(str(outcome))
        if complaint and not self.needs_the_main_thread:
            self.needs_the_main_thread = True
            log.warn(f"A tool says '{complaint[0]}'. So plain tools run in the main thread from now on, one at a time.")
        if complaint:
            raise _WrongThread


def _first_environment(factory: Callable[[], Any], name: str) -> Any:
    try:
        instance = factory()
    except (Exception, SystemExit) as error:
        raise UserError(f"--environment_factory {name} raised {user_code.described(error)}.") from error
    if not callable(getattr(instance, "reset", None)):
        raise UserError(f"The environment {name} needs a method reset(self, **row), to start an episode.")
    return instance


def _public_methods(instance: Any) -> list[Callable[..., Any]]:
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if not name.startswith("_")]
    return [getattr(instance, name) for name in names if name not in ("reset", "get_reward")]
