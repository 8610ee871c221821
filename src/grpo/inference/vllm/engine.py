"""The engine that samples on vLLM servers, and keeps their weights in step with the learner's."""

import asyncio
import math
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grpo.errors import UserError
from grpo.inference.sampling import Generation
from grpo.inference.vllm.client import Client, Unavailable
from grpo.inference.vllm.launch import VllmProcess
from grpo.inference.vllm.server import Drawn, Server
from grpo.inference.vllm.weights import Label, Snapshot, Snapshots
from grpo.models.policy import PolicyModel
from grpo.models.streaming import gathered
from grpo.records import Request, Turn
from grpo.utils import aio
from grpo.utils.display import Display
from grpo.utils.distributed import World

ATTEMPTS = 5  # of one request, which may be what brings a server down
REMEMBERED_GROUPS = 2**16
POLL_SECONDS = 0.1


class VllmEngine:
    """Every rank sends its own requests. The servers' owner alone writes and sends weights."""

    def __init__(
        self,
        policy: PolicyModel,
        tokenizer: Any,
        world: World,
        folder: Path | None,
        timeout: float,
        max_staleness: int = 0,
    ) -> None:
        """`folder` is for the weights, and None on a rank that is not the owner."""
        self.servers: list[Server] = []
        self._policy, self._world, self._folder, self._timeout = policy, world, folder, timeout
        # A request may ask for an adapter until its step is trained. A patch needs the last model.
        self._keep = max_staleness + 2 if policy.adapter else 2
        self._tokenizer = tokenizer
        self._label = world.on_rank_zero(Label.first)
        self._snapshot: Snapshot | None = None  # the owner's latest
        self._homes: dict[Hashable, Server] = {}  # by group
        self._watchers: list[asyncio.Task[None]] = []
        self._failure: Exception | None = None  # that a watcher has met

    @property
    def is_owner(self) -> bool:
        return self._folder is not None

    async def connect(
        self, urls: Sequence[str], api_key: str | None, processes: Sequence[VllmProcess] = ()
    ) -> None:
        """`processes` are the servers that this rank has started, which may still be loading."""
        own = {process.url: process for process in processes}
        for url in urls:
            client = Client(url, self._timeout, api_key)
            self.servers.append(server := Server(client, self._label.run, self._policy.is_adapter))
            while not await client.check_health():
                if url not in own:
                    raise UserError(
                        f"No vLLM server answers at {url}. Start it and wait until its /health "
                        "answers, or correct --engine-url, or pass --engine local."
                    )
                own[url].require_starting(self._timeout)
                await asyncio.sleep(client.interval / 4)
            try:
                await server.connect()
                if self.is_owner:
                    await server.reset()
            except Unavailable as error:
                raise UserError(f"{url} stopped answering ({error}). See its log.") from None
            server.is_ready = True
            self._watchers.append(asyncio.create_task(self._heartbeat(server, own.get(url))))
            self._watchers.append(asyncio.create_task(self._restore(server)))
        if self._folder:
            dtypes = {server.served.dtype for server in self.servers}
            dtype = getattr(torch, dtypes.pop()) if len(dtypes) == 1 else torch.float32
            # In float32 nearly every weight changes, and a patch is larger than the model.
            patches = dtype.itemsize == 2 and any(s.served.takes_patches for s in self.servers)
            self._snapshots = Snapshots(self._policy, self._folder, dtype, patches)
            for server in self.servers:
                server.uses_patches = patches and server.served.takes_patches

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        for server in self.servers:
            if self._snapshot and server.client.is_up:
                with suppress(Unavailable, UserError, TimeoutError):
                    await asyncio.wait_for(server.unload_adapters(before=math.inf), 10)
            await server.client.close()

    async def generate(self, request: Request, among: Sequence[Server] = ()) -> Turn:
        """The tokens pass through `Generation`, so a turn ends just where a local one would."""
        params, versions = request.params, list[int]()
        generation = Generation(request, self._tokenizer)
        if params.grammar:  # a second request would start it again, so the server must not stop
            params = replace(params, stop=())
        while not generation.finish_reason:  # the server may have found a stop string that we don't
            rest = replace(params, max_tokens=generation.tokens_left)
            if versions:  # with the same seed, its draws would repeat
                rest = replace(rest, seed=int(generation.rng.integers(2**63)))
            going_on = replace(request, context_ids=tuple(generation.tokens), params=rest)
            for each in await self._draw(going_on, among or self.servers):
                if not generation.finish_reason:
                    generation.append(each.token, each.logp)
                    generation.top_logprobs += [each.top_logprobs] * bool(params.top_logprobs)
                    versions.append(each.version)
        is_renormalised = bool(params.top_k) or params.top_p < 1
        return replace(generation.turn(0), versions=tuple(versions), renormalised=is_renormalised)

    async def update_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """All ranks call it together. Sharded weights are gathered one at a time."""
        await aio.on_calling_thread(partial(self._update, weights, version))

    def session(self, key: int) -> AbstractContextManager[None]:
        """A server's prefix cache needs no notice."""
        return nullcontext()

    def _update(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        label = Label(self._label.run, self._label.serial + 1, version)

        def send(whole: Iterator[tuple[str, Tensor]]) -> None:
            aio.run(self._send(self._snapshots.write(label, whole)))
            self._snapshots.keep_last(self._keep)

        self._world.consume(gathered(weights), send if self.is_owner else None)
        self._label = label

    async def _send(self, snapshot: Snapshot) -> None:
        """To every server that is up. The others get it when they are back."""

        async def send(server: Server) -> None:
            try:
                await server.sync(snapshot, self._keep)
            except Unavailable:
                server.is_ready = False

        self._snapshot = snapshot
        for server in self.servers:
            server.is_ready &= server.client.is_up
        await aio.gather(send(server) for server in self.servers if server.is_ready)
        await self._ready(self.servers)

    async def _draw(self, request: Request, among: Sequence[Server]) -> list[Drawn]:
        for _ in range(ATTEMPTS * len(among)):
            server = await self._home(request.group or request.context_ids, among)
            try:
                return await server.generate(request.context_ids, request.params, self._label)
            except Unavailable as error:
                server.is_ready, cause = False, str(error)
        raise UserError(f"A request to {server.url} keeps failing ({cause}). See the server's log.")

    async def _home(self, group: Hashable, among: Sequence[Server]) -> Server:
        """A group stays on one server, which then computes its prompt once."""
        ready = await self._ready(among)
        if (server := self._homes.pop(group, None)) is None or server not in ready:
            server = min(ready, key=lambda each: (each.requests, each.groups))
            server.groups += 1
        self._homes[group] = server
        if len(self._homes) > REMEMBERED_GROUPS:
            del self._homes[next(iter(self._homes))]
        return server

    async def _ready(self, among: Sequence[Server]) -> list[Server]:
        start = time.monotonic()
        while True:
            if self._failure:
                raise self._failure
            if ready := [server for server in among if server.is_ready]:
                return ready
            if time.monotonic() - start > self._timeout:
                raise UserError(
                    f"vLLM at {', '.join(server.url for server in among)} has been away for "
                    f"--engine-timeout {self._timeout:g} seconds. Start it again."
                )
            await asyncio.sleep(POLL_SECONDS)

    async def _heartbeat(self, server: Server, process: VllmProcess | None) -> None:
        client, was_up = server.client, True
        while True:
            await asyncio.sleep(client.interval)
            is_up = await client.check_health()
            server.is_ready &= is_up
            if is_up != was_up and self.is_owner:
                news = "is back" if is_up else "does not answer. The run waits for a server"
                Display().note_from_any_rank(f"vLLM at {server.url} {news}.")
            was_up = is_up
            try:
                if process:
                    await asyncio.to_thread(process.keep_running, is_up, self._timeout)
            except Exception as error:
                self._failure = error

    async def _restore(self, server: Server) -> None:
        """A server that has restarted holds the starting model. Its owner sends the latest."""
        while True:
            await asyncio.sleep(server.client.interval / (1 if server.is_ready else 4))
            if not server.client.is_up:
                continue
            snapshot = self._snapshot
            try:
                if snapshot:
                    await server.sync(snapshot, self._keep)
                    server.is_ready |= snapshot is self._snapshot
                elif not server.is_ready:
                    server.is_ready = await server.holds(self._label)
            except Unavailable:
                server.is_ready = False
            except Exception as error:
                if snapshot is self._snapshot:  # or else its files may have gone
                    self._failure = error
                    return
