"""One vLLM server: what it serves, how it samples a turn, and how it gets the run's weights."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from grpo.errors import UserError
from grpo.inference.vllm.client import Client, Rejected, Unavailable
from grpo.inference.vllm.weights import PREFIX, Label, Snapshot
from grpo.models.hub import Source
from grpo.records import SamplingParams, TokenIds

UNCHANGED = "default"  # vLLM's label for the weights that it began with
NOT_FINITE = -9999.0  # what vLLM sends for such a log-probability
LORA_FLAGS = "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a --max-lora-rank that fits"


@dataclass(frozen=True)
class Served:
    """What a server was started with."""

    name: str
    root: str  # its model's Hub name or folder
    max_length: int
    dtype: str
    logprobs_mode: str
    takes_patches: bool


@dataclass(frozen=True)
class Drawn:
    token: int
    logp: float
    version: int
    top_logprobs: dict[int, float]


class Server:
    """`is_ready` while it is thought to be up, with the latest weights."""

    served: Served

    def __init__(self, client: Client, run: str, is_adapter: bool) -> None:
        self.client, self.url, self._run, self._is_adapter = client, client.url, run, is_adapter
        self.is_ready, self.requests, self.groups = False, 0, 0  # those in flight; all so far
        self.uses_patches = False
        self._syncing, self._is_paused = asyncio.Lock(), False
        self._patched: Label | None = None  # from which its transfer engine can go on

    async def connect(self) -> None:
        self.served = await self._describe()

    def began_with(self, source: Source | None) -> bool:
        """By their names. A model object may have none."""
        names = self.served.name, Source(self.served.root).public_name
        if not source or source.public_name in names:
            return True
        return Path(source.name).resolve() == Path(self.served.root).resolve()

    async def reset(self) -> None:
        """Undo what an earlier run left: its weights, or a pause."""
        if (await self._label()).startswith(PREFIX):
            await self._replace(UNCHANGED, self.served.root)
        await self.client.post("/resume")

    async def generate(
        self, context: TokenIds, params: SamplingParams, label: Label
    ) -> list[Drawn]:
        """From the weights of `label`, or later ones."""
        uses_adapter = self._is_adapter and label.serial > 0
        model = str(label) if uses_adapter else self.served.name
        if params.grammar and self.served.logprobs_mode != "processed_logprobs":
            raise UserError(
                f"{self.url} gives log-probabilities from before a grammar's mask. For JSON "
                "schemas and forced tool calls, start it with --logprobs-mode processed_logprobs."
            )
        self.requests += 1
        try:
            reply = await self.client.generate(
                model=model, token_ids=context, sampling_params=_sampling_params(params)
            )
        except Rejected as error:
            if error.status == 404 and uses_adapter:
                raise Unavailable("it has lost the adapter") from None
            raise
        finally:
            self.requests -= 1
        try:
            (choice,) = reply["choices"]
            if choice["finish_reason"] not in ("stop", "length"):
                raise Unavailable(f"a request ended with {choice['finish_reason']!r:.40}")
            entries = choice["logprobs"]["content"]
            spans = [(s["version"], s["end"] - s["start"]) for s in choice["weight_versions"]]
            versions = [v for text, count in spans for v in [self._version(text, label)] * count]
            drawn = [
                _drawn(*each, params.top_logprobs)
                for each in zip(choice["token_ids"], entries, versions, strict=True)
            ]
        except (LookupError, TypeError, ValueError):
            drawn = []
        if not drawn:
            raise UserError(
                f"{self.url} gave no tokens with their log-probabilities and weight versions. "
                "Use vLLM 0.36 or later."
            )
        return drawn

    async def holds(self, label: Label) -> bool:
        """Those weights, or later ones."""
        if not label.serial:
            return True
        names = await self._adapters() if self._is_adapter else [await self._label()]
        own = [found for found in map(Label.parse, names) if found and found.run == self._run]
        return any(found.serial >= label.serial for found in own)

    async def sync(self, snapshot: Snapshot, keep: int) -> None:
        """Give it these weights, unless it has them. Of adapters, the last `keep` stay."""
        async with self._syncing:
            if not self._is_paused and await self.holds(snapshot.label):
                return
            if self._is_adapter:
                await self._load_adapter(snapshot, keep)
            else:
                await self._load_model(snapshot)

    async def unload_adapters(self, before: float) -> None:
        for name in await self._adapters() if self._is_adapter else ():
            if (label := Label.parse(name)) and label.run == self._run and label.serial < before:
                await self.client.post("/v1/unload_lora_adapter", lora_name=name)

    async def _load_adapter(self, snapshot: Snapshot, keep: int) -> None:
        """Each version has its own name, and so its own prefix cache."""
        if snapshot.label.serial > 1 and not await self.holds(Label(self._run, 1, 0)):
            await self._require_same()
        try:
            await self.client.post(
                "/v1/load_lora_adapter",
                lora_name=str(snapshot.label),
                lora_path=str(snapshot.folder),
            )
        except Rejected as error:
            raise UserError(
                f"vLLM cannot load the adapter. Start it with {LORA_FLAGS}, where it can read "
                f"{snapshot.folder.parent} (--engine-dir). {error}"
            ) from None
        await self.unload_adapters(before=snapshot.label.serial + 1 - keep)

    async def _load_model(self, snapshot: Snapshot) -> None:
        label, now = snapshot.label, await self._label()
        self._require_own(now)
        if label.serial > 1 and not now.startswith(PREFIX):
            await self._require_same()
        last, self._patched = self._patched, None
        if last and str(last) == now and last.serial + 1 == label.serial:
            await self._replace(str(label), patch=snapshot.patch)
            self._patched = label
            return
        await self._replace(str(label), str(snapshot.folder))
        if self.uses_patches:
            # It refuses if it has taken patches from other weights. Files then serve as well.
            with suppress(Rejected):
                start = {"patch_dir": str(snapshot.folder.parent), "base_version": snapshot.patch}
                await self.client.post("/init_weight_transfer_engine", init_info=start)
                self._patched = label

    async def _replace(self, label: str, folder: str = "", patch: int = 0) -> None:
        """The pause drops the KV cache. Requests in flight then go on, with the new weights."""
        post, between = self.client.post, f"{PREFIX}{self._run}-updating"
        self._is_paused = True
        await post("/pause?mode=keep&clear_cache=true")
        await post("/update_weight_version", new_version=between)
        try:
            if patch:
                await post("/start_weight_update")
                await post("/update_weights", update_info={"version": patch})
                await post("/finish_weight_update")
            else:
                await post(
                    "/collective_rpc", method="reload_weights", kwargs={"weights_path": folder}
                )
        except Rejected as error:
            raise UserError(
                "vLLM cannot load the trained weights. It must serve the same model, and see the "
                f"same --engine-dir at the same path. Start it again. {error}"
            ) from None
        cleared = await post("/reset_prefix_cache?reset_running_requests=true")
        if cleared and not cleared.get("success"):
            raise Unavailable("it could not clear its prefix cache")
        if await self._label() != between:
            raise Unavailable("it restarted during an update")
        await post("/update_weight_version", new_version=label)
        await post("/resume")
        self._is_paused = False

    def _version(self, text: str, wanted: Label) -> int:
        self._require_own(text)
        if self._is_adapter or not wanted.serial:
            return wanted.version
        if (label := Label.parse(text)) and label.serial >= wanted.serial:
            return label.version
        raise Unavailable("it does not hold the latest weights")

    def _require_own(self, text: str) -> None:
        if text.startswith(PREFIX) and not text.startswith(f"{PREFIX}{self._run}-"):
            raise UserError(
                f"Another run has put its weights on {self.url}. Give each run its own server."
            )

    async def _require_same(self) -> None:
        """After a restart. Its log-probabilities were checked only as it was before."""
        then, now = vars(self.served), vars(await self._describe())
        if changes := [f"{k} was {then[k]}, and is {now[k]}" for k in then if then[k] != now[k]]:
            raise UserError(
                f"{self.url} came back with other settings: {'; '.join(changes)}. Start it as "
                "before, or continue with --resume, which checks it again."
            )

    async def _label(self) -> str:
        return str((await self.client.get("/weight_info"))["weight_version"])

    async def _adapters(self) -> list[str]:
        return [card["id"] for card in (await self.client.get("/v1/models"))["data"]]

    async def _describe(self) -> Served:
        try:
            card = (await self.client.get("/v1/models"))["data"][0]
            config = (await self.client.get("/server_info?config_format=json"))["vllm_config"]
            await self._label()
            model, transfer = config["model_config"], config.get("weight_transfer_config") or {}
            return Served(
                card["id"],
                card["root"],
                card["max_model_len"],
                model["dtype"].removeprefix("torch."),
                model["logprobs_mode"],
                transfer.get("backend") == "sparse_disk",
            )
        except (Rejected, LookupError, TypeError) as error:
            if isinstance(error, Rejected) and error.status == 401:
                raise
            raise UserError(
                f"{self.url} lacks the routes that training needs. Start vLLM 0.36 or later there, "
                f"with VLLM_SERVER_DEV_MODE=1 in its environment. ({error})"
            ) from None


def _drawn(token: int, entry: dict[str, Any], version: int, top: int) -> Drawn:
    logp = float(entry["logprob"])
    # The sampled token is listed first, however unlikely it is.
    listed = sorted(entry["top_logprobs"], key=lambda each: -each["logprob"])[:top] if top else []
    likeliest = {each["token_id"]: each["logprob"] for each in listed}
    likeliest = {id_: value for id_, value in likeliest.items() if value > NOT_FINITE}
    return Drawn(token, logp if logp > NOT_FINITE else np.nan, version, likeliest)


def _sampling_params(params: SamplingParams) -> dict[str, Any]:
    """All that shapes the distribution is set, so that no default of the server's can apply."""
    seed = params.seed
    seeds = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
    # By default vLLM tries XGrammar first, whose masks are not the learner's. With this unused
    # line it takes the grammar for EBNF, fails, and falls back on llguidance.
    grammar = f'{params.grammar}\nUNUSED: "::="'
    return {
        "max_tokens": params.max_tokens,
        "seed": int(seeds.generate_state(1, np.uint64)[0]) >> 1,
        "temperature": 0.0 if params.greedy else params.temperature,
        "top_p": params.top_p,
        "top_k": params.top_k,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "logprobs": params.top_logprobs,  # beside the sampled token's
        "ignore_eos": True,  # the run's end tokens are the next
        "stop_token_ids": params.stop_token_ids,
        "stop": params.stop,
        "detokenize": bool(params.stop),
        **({"structured_outputs": {"grammar": grammar}} if params.grammar else {}),
    }
