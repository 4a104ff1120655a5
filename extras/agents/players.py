"""The episodes that the options ask for: the user's own function, or the loop of --tools and --environment_factory."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from extras.agents import schemas, tool_calls
from extras.agents.conversation import Conversation, Language
from extras.methods import fingerprints, user_code
from extras.methods.episodes import Episode, Player
from extras.methods.rewards import Reward
from extras.methods.user_code import Loader, Worker, name_of
from extras.sampling import prompt_sources
from extras.sampling.reasoning import Splitter
from run import Run
from support import UserError, log
from support.rows import chat, shapes
from support.rows.messages import Message, as_json, is_blank, kinds_of_parts, only_text

Tools = dict[str, Callable[..., Any]]

_OF_A_PROMPT = ("prompt", "messages", "system", "chat_template_kwargs")


def load(run: Run, loader: Loader, splitter: Splitter) -> Player:
    options = run.options
    if run.objective.takes != "prompts":
        raise UserError("--episode, --tools and --environment_factory need --objective grpo, with --max_steps 0 too.")
    language = Language(run, splitter)
    wording = repr([run.tok.fingerprint(), options.chat_template_kwargs, options.system_prompt])
    loader.fingerprints["the chat template or the system prompt of the episodes"] = fingerprints.digest(wording)
    if not options.episode:
        return _ToolLoop(language, loader).player()
    if options.tools or options.environment_factory:
        raise UserError(
            "An --episode runs its own tools. Leave it out, or leave out --tools and --environment_factory."
        )

    name = name_of(options.episode)
    function = loader.load(options.episode, "episode", f"the episode {name}")
    if inspect.isfunction(function) and not inspect.iscoroutinefunction(inspect.unwrap(function)):
        raise UserError(f"--episode takes a function like `async def {name}(row, ask)`, and this one is not async.")

    async def play(episode: Episode) -> Any:
        return await function(deepcopy(episode.question.row), Conversation(language, episode, {}, False).ask)

    return Player(name, play)


class _Environment(NamedTuple):
    instance: Any
    worker: Worker  # it is made and used in one thread, as a database connection or a browser must be


class _ToolLoop:
    """Ask, run the calls, and ask again, until a reply has none."""

    def __init__(self, language: Language, loader: Loader) -> None:
        options = language.options
        self.language = language
        self.functions = [loader.load(given, "tools", f"the tool {name_of(given)}") for given in options.tools]
        self.name = name_of(options.environment_factory) or f"with {', '.join(map(name_of, options.tools))}"
        self.environments: dict[int, _Environment] = {}  # by the index of the episode that gets each
        self.warned_of: set[str] = set()

        self.factory = None
        first = None
        if options.environment_factory:
            title = f"the environment {self.name}"
            self.factory = loader.load(options.environment_factory, "environment_factory", title, "FILE.py:CLASS")
            first = self._first_environment(self.factory)

        self.schemas = list(map(schemas.of, self.functions + _public_methods(first)))
        names = [schema["function"]["name"] for schema in self.schemas]
        for name in names:
            if names.count(name) > 1:
                raise UserError(f"Two tools are named {name}, and the model could not tell them apart.")
            language.syntax.require_round_trip(tool_calls.call_of(name, {}), self.schemas)

    def _first_environment(self, factory: Callable[[], Any]) -> Any:
        worker = Worker()
        try:
            instance = worker.submit(factory).result()
        except (Exception, SystemExit) as error:
            raise UserError(f"--environment_factory {self.name} raised {user_code.described(error)}.") from error
        if not callable(getattr(instance, "reset", None)):
            raise UserError(f"The environment {self.name} needs a method reset(self, **row), to start an episode.")
        self.environments[0] = _Environment(instance, worker)
        return instance

    def player(self) -> Player:
        rewards: tuple[Reward, ...] = ()
        if self.factory and hasattr(self.environments[0].instance, "get_reward"):
            rewards = (Reward(type(self.environments[0].instance).__name__, 1.0, self.get_reward),)
        return Player(self.name, self.play, rewards)

    async def get_reward(self, environments: list[Any]) -> list[Any]:
        """One that timed out in a call still has its thread busy, and one that timed out as it was made is None."""
        workers = {id(one.instance): one.worker for one in self.environments.values() if not one.worker.was_interrupted}
        return [one and await (workers.get(id(one)) or Worker()).call(one.get_reward) for one in environments]

    async def play(self, episode: Episode) -> None:
        messages, variables = self._prompt_of(episode.question.row)
        worker = await self._reset(episode, messages) if self.factory else Worker()
        tools = {tool.__name__: tool for tool in self.functions + _public_methods(episode.environment)}
        conversation = Conversation(self.language, episode, variables, shares_the_limit=True)

        rounds = 0
        while True:
            reply = await conversation.ask(messages, self.schemas)
            has_calls = "tool_calls" in reply or conversation.malformed
            if not has_calls or "truncated" in reply or rounds == self.language.options.max_tool_calling_iterations:
                return
            rounds += 1
            messages.append(reply)
            if conversation.malformed:
                error = as_json({"error": f"The tool call is malformed: {conversation.malformed}."})
                messages.append({"role": "tool", "name": "error", "tool_call_id": "call00000", "content": error})
            for call in reply.get("tool_calls", ()):
                name = call["function"]["name"]
                result = await self._result_of(tools, name, call["function"]["arguments"], worker, episode)
                messages.append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": result})

    def _prompt_of(self, row: dict[str, Any]) -> tuple[list[Message], chat.Variables]:
        """As in TRL, an environment's row may have no `prompt`, and its other keys are only for `reset`."""
        options = self.language.options
        if self.factory:
            names = shapes.renames(options)
            row = {key: item for key, item in shapes.read_keys(row, names).items() if key in _OF_A_PROMPT}
            options = prompt_sources.without_renames(options)
            if all(is_blank(row.get(key)) for key in ("prompt", "messages")):
                row["prompt"] = [{"role": "user", "content": ""}]
        *_, messages, variables = prompt_sources.prompt_of(deepcopy(row), self.language.tok, options)
        if not messages:
            raise UserError("tools need a prompt of messages or of plain words, and not one that is templated already")
        return messages, variables

    async def _reset(self, episode: Episode, messages: list[Message]) -> Worker:
        """Give the episode an environment. Rewards read it afterwards, so no other that is played with it gets it."""
        assert self.factory
        environment = self.environments.get(episode.index)
        if not environment or environment.worker.was_interrupted:
            worker = Worker()
            environment = self.environments[episode.index] = _Environment(await worker.call(self.factory), worker)
        episode.environment = environment.instance

        row = deepcopy(episode.question.row)
        observation = await environment.worker.call(partial(environment.instance.reset, **row))
        if observation is not None:
            messages[-1]["content"] += only_text(observation, "what reset returns")
        return environment.worker

    async def _result_of(
        self, tools: Tools, name: str, arguments: dict[str, Any], worker: Worker, episode: Episode
    ) -> str:
        try:
            if name not in tools:
                raise LookupError(f"There is no tool named {name}.")
            result = await worker.call(partial(tools[name], **deepcopy(arguments)))
            text = only_text(result, "a result") if kinds_of_parts(result) == {"text"} else str(result)
        except (Exception, SystemExit) as error:
            episode.failed_calls += 1
            text = as_json({"error": str(error)})
            if name in tools and name not in self.warned_of:  # it may be a fault of the tool's, and not of the model's
                self.warned_of.add(name)
                log.warn(f"The tool {name} raised {user_code.described(error)}. Errors go back to the model.")
        return text.encode(errors="replace").decode()  # a lone surrogate cannot be tokenized


def _public_methods(instance: Any) -> list[Callable[..., Any]]:
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if not name.startswith("_")]
    return [getattr(instance, name) for name in names if name not in ("reset", "get_reward")]
