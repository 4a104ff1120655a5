"""Play a rank's episodes together. An episode is a coroutine that asks for replies: in plain GRPO, for just one.

The episodes run in the event loop's thread, and the sampler in the caller's. Between two of its passes the sampler
takes the calls that have come, and hands over the replies that have finished. So an episode that waits for a tool
holds up no other.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from extras.methods import rewards, stopping, user_code
from extras.methods.rewards import Question
from extras.methods.user_code import CodeError
from extras.sampling import next_token, sampler, slots
from extras.sampling.sampler import Reply, Request
from run import Interrupted, Run
from support import UserError, log, ranks
from support.models.families import Config
from support.options import Options
from support.rows.encoding import Sequence
from support.rows.messages import Message

_ROUND_SECONDS = 2  # so often the ranks tell each other of failures and signals
_IDLE_SECONDS = 0.1  # between two looks at the signals, while there is nothing to sample
_GRACE_SECONDS = 5  # for an episode that was cancelled to clean up, or to return a score
_SECONDS_TO_WARN = 120
_QUIET_MILLISECONDS = 10  # see `_hand_over`


@dataclass(eq=False)
class Episode:
    """One sample of one row."""

    question: Question
    noise: int
    longest: float  # the most tokens in a prompt and its reply
    index: int  # among those that are played together
    server: "Server" = field(init=False)
    task: asyncio.Task[None] = field(init=False)
    times_asked: Counter[int] = field(default_factory=Counter)  # each prompt, by its hash
    calls: list[asyncio.Future[Reply]] = field(default_factory=list)

    ended: str = ""  # "too_long" or "timed_out", if it met a limit
    was_cancelled: bool = False  # at that limit. It may still return a score, but gets no more replies
    is_stuck: asyncio.Event = field(default_factory=asyncio.Event)  # it has asked for one all the same
    returned: float = math.nan

    # These are filled in by extras/agents/.
    opening: list[Message] = field(default_factory=list)  # the first call's messages
    messages: list[Message] = field(default_factory=list)  # all that came after those
    tool_calls: int = 0
    failed_calls: int = 0
    environment: Any = None

    @property
    def replies(self) -> list[Reply]:
        return [call.result() for call in self.calls if call.done() and not call.cancelled()]

    async def complete(self, prompt: list[int], limit: int, **more: Any) -> Reply:
        """Sample a reply to some ids. Where there is no room for one, the episode is cancelled."""
        room = int(min(limit, self.longest - len(prompt)))
        if self.was_cancelled:
            await asyncio.sleep(0)  # a call beside the one that met the limit is cancelled here
            self.is_stuck.set()
        elif room < 1:
            self.cancel("too_long")
        if self.was_cancelled:
            await asyncio.Future()

        # A call is known by its prompt, and not by its number, which may depend on which tool answered first.
        which = next_token.noise_key(*prompt)
        self.times_asked[which] += 1
        is_the_rows_own = prompt == self.question.ids and self.times_asked[which] == 1
        noise = self.noise if is_the_rows_own else next_token.noise_key(self.noise, which, self.times_asked[which])

        self.calls.append(call := asyncio.Future[Reply]())
        self.server.ask(self, Request(prompt, noise, room, **more), call)
        reply = await call
        if not reply.stopped and len(prompt) + len(reply.ids) >= self.longest:
            self.ended = "too_long"
        return reply

    def cancel(self, why: str) -> None:
        self.ended = why
        self.was_cancelled = True
        self.task.cancel()

    def start_again(self) -> None:
        fresh = Episode(self.question, self.noise, self.longest, self.index)
        vars(self).update(vars(fresh), is_stuck=self.is_stuck)

    def sequences(self, config: Config) -> list[Sequence]:
        """Return each call's prompt and its reply, which is the targets. One that goes on from another extends it."""
        scalings = slots.scalings_by_length(config)  # with these, a longer sequence may have other frequencies
        found: list[Sequence] = []
        for reply in self.replies:
            prompt = np.array(reply.request.prompt, np.uint32)
            ids = np.append(prompt, np.array(reply.ids, np.uint32))
            weights = (np.arange(len(ids)) >= len(prompt)).astype(np.float32)
            for index, (start, _, _) in enumerate(found):
                is_alike = all(one.alike(len(start)) == one.alike(len(ids)) for one in scalings)
                if is_alike and np.array_equal(prompt[: len(start)], start):
                    weights[: len(start)] = found.pop(index).weights
                    break
            found.append(Sequence(ids, weights))
        return found


class Player(NamedTuple):
    """What is played on each row."""

    name: str
    play: Callable[[Episode], Awaitable[Any]]  # it returns the episode's reward, or None
    may_score: bool = False  # else it always returns None
    asks_once: bool = False  # so it needs no limits, and no KV cache afterwards


def one_reply(options: Options) -> Player:
    async def play(episode: Episode) -> None:
        await episode.complete(episode.question.ids, options.max_completion_length)

    return Player("of one reply", play, asks_once=True)


def play_all(run: Run, player: Player, episodes: list[Episode], sampling: Options) -> None:
    """Play this rank's episodes to their ends. Every rank must call it, and a failure on any is raised on all."""
    limits = Options() if player.asks_once else run.options
    at_once = limits.max_concurrent_episodes or len(episodes)
    began = time.monotonic()
    with sampler.serving(run, sampling, bool(sampling.compile), min(at_once, len(episodes))) as scheduler:
        server = Server(scheduler, player, episodes, at_once, limits.episode_timeout)
        try:
            while True:
                server.serve(0 if scheduler.is_sharded else _ROUND_SECONDS, run.signals)
                state = server.playing.done(), server.failure, run.signals
                are_over, failures, signals = zip(*ranks.gather(state))
                if all(are_over) or any(failures) or any(signals):
                    break
        finally:
            server.playing.cancel()

    if any(signals):
        stopping.kill_children(began)
        raise Interrupted(f"after step {run.step}")
    if any(failures):
        raise server.failure or next(filter(None, failures))  # only its own rank has its cause


class Server:
    """It stands between the sampler and the episodes."""

    def __init__(
        self, scheduler: sampler.Scheduler, player: Player, episodes: list[Episode], at_once: int, timeout: float | None
    ) -> None:
        self.scheduler = scheduler
        self.player = player
        self.timeout = timeout
        self.failure: CodeError | None = None
        self.inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()  # what the caller's thread is to do
        self.calls: dict[Reply, tuple[Episode, asyncio.Future[Reply]]] = {}  # those in the sampler

        self.seats = asyncio.Semaphore(at_once)
        self.awake: set[Episode] = set()  # those that were just started or answered, and have not asked since
        self.under_way: list[Episode] = []
        self.loop = user_code.event_loop()
        self.playing = asyncio.run_coroutine_threadsafe(self._play_all(episodes), self.loop)
        self.playing.add_done_callback(lambda _: self.inbox.put(lambda: None))  # it ends a wait for the inbox
        self.handing_over: Future[None] = asyncio.run_coroutine_threadsafe(self._hand_over([]), self.loop)
        self.handed_over_at = self.sampled_at = time.monotonic()
        wait([self.handing_over], _ROUND_SECONDS)

    # In the caller's thread

    def serve(self, seconds: float, signals: list[int]) -> None:
        """Sample for about so long. With a sharded model, that is exactly one pass."""
        until = time.monotonic() + seconds
        while True:
            can_pass = self.scheduler.has_work() or self.scheduler.is_sharded
            self._empty_the_inbox(patience=0 if can_pass or self.playing.done() else _IDLE_SECONDS)
            finished = []
            if self.scheduler.has_work():
                self.sampled_at = time.monotonic()
            else:
                self._watch()
            if self.scheduler.has_work() or self.scheduler.is_sharded:
                finished = [(*self.calls.pop(reply), reply) for reply in self.scheduler.advance()]
            if finished:
                self._send(finished)
                wait([self.handing_over], _ROUND_SECONDS)
            if self.playing.done() or self.failure or signals or time.monotonic() >= until:
                return

    def _empty_the_inbox(self, patience: float) -> None:
        """What comes meanwhile waits for the next time, so that plain tools in this thread cannot keep it here."""
        with suppress(Empty):
            self.inbox.get(timeout=patience)()
        for _ in range(self.inbox.qsize()):
            self.inbox.get()()

    def _add(self, episode: Episode, request: Request, call: asyncio.Future[Reply]) -> None:
        try:
            self.calls[self.scheduler.add(request)] = episode, call
        except UserError as error:
            self.failure = CodeError(f"{str(error).rstrip('.')}, on {episode.question.place}.")

    def _send(self, finished: list[Any]) -> None:
        if self.handing_over.done():
            self.handed_over_at = time.monotonic()
        self.handing_over = asyncio.run_coroutine_threadsafe(self._hand_over(finished), self.loop)

    def _watch(self) -> None:
        """Tell of a long wait. An episode that never awaits also keeps the loop from timing it out."""
        now = time.monotonic()
        task = asyncio.current_task(self.loop)
        if self.handing_over.done():
            self._send([])
        elif task and self.timeout and now - self.handed_over_at > self.timeout + _GRACE_SECONDS:
            problem = f"The episode {self.player.name} has not awaited for over --episode_timeout, on {task.get_name()}"
            self.failure = CodeError(f"{problem}. Run slow code by way of asyncio.to_thread, or in a plain tool.")
            user_code.event_loop.cache_clear()
        if not self.timeout and now - self.sampled_at > _SECONDS_TO_WARN:
            self.sampled_at = math.inf
            for episode in self.under_way[:1]:
                text = f"The episode on {episode.question.place} has not asked for {_SECONDS_TO_WARN} seconds"
                log.warn(f"{text}. --episode_timeout would end it.", any_rank=True)

    # In the event loop's thread

    def ask(self, episode: Episode, request: Request, call: asyncio.Future[Reply]) -> None:
        owner = None if self.player.asks_once else episode
        self.inbox.put(partial(self._add, episode, request._replace(owner=owner), call))
        self.awake.discard(episode)

    async def in_the_callers_thread(self, function: Callable[[], Any]) -> Any:
        job, future = user_code.job_for(function)
        self.inbox.put(job)
        return await asyncio.wrap_future(future)

    async def _hand_over(self, finished: list[Any]) -> None:
        """Give the episodes their replies, and a moment to ask again. So quick ones share a pass, in every run."""
        for episode, call, reply in finished:
            if not call.done():  # it may have been cancelled
                call.set_result(reply)
                self.awake.add(episode)

        await asyncio.sleep(0)
        quiet = 0
        while self.awake and quiet < _QUIET_MILLISECONDS:
            before = set(self.awake)
            await asyncio.sleep(0.001)
            quiet = quiet + 1 if self.awake == before else 0
        self.awake.clear()

    async def _play_all(self, episodes: list[Episode]) -> None:
        await asyncio.gather(*map(self._play_within_limits, episodes))

    async def _play_within_limits(self, episode: Episode) -> None:
        async with self.seats:
            episode.server = self
            episode.task = asyncio.create_task(self._play(episode), name=episode.question.place)
            self.awake.add(episode)
            self.under_way.append(episode)
            ends = [episode.task, asyncio.create_task(episode.is_stuck.wait())]
            wait_for_an_end = partial(asyncio.wait, ends, return_when=asyncio.FIRST_COMPLETED)
            try:
                done, _ = await wait_for_an_end(timeout=self.timeout)
                if not done:
                    episode.cancel("timed_out")
                    await wait_for_an_end(timeout=_GRACE_SECONDS)
            finally:
                for end in ends:
                    end.cancel()
                for call in episode.calls:
                    call.cancel()
                self.under_way.remove(episode)
                self.inbox.put(lambda: self.scheduler.forget(episode))
        await asyncio.sleep(0)  # the next episode takes the seat first
        self.awake.discard(episode)

    async def _play(self, episode: Episode) -> None:
        try:
            returned = await self.player.play(episode)
        except BaseException as error:
            is_ours = episode.was_cancelled or episode not in self.under_way
            if not (is_ours and isinstance(error, asyncio.CancelledError)):
                self._fail(episode, f"raised {user_code.described(error)}", error)
            return

        numbers = rewards.as_numbers([returned])
        if isinstance(numbers, str):
            self._fail(episode, numbers)
        else:
            [episode.returned] = numbers

    def _fail(self, episode: Episode, fault: str, cause: BaseException | None = None) -> None:
        failure = CodeError(f"The episode {self.player.name} {fault}, on {episode.question.place}.")
        failure.__cause__ = cause
        self.failure = self.failure or failure
