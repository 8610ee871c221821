"""A small stand-in for vLLM 0.36's server.

inference/vllm/test_contract.py holds both to one behaviour. Run as a script, it takes the
arguments of `vllm serve`.
"""

import argparse
import asyncio
import copy
import json
import os
import sys
import threading
from itertools import groupby
from pathlib import Path

import torch
from aiohttp import web
from llguidance import LLMatcher, grammar_from
from llguidance.hf import from_tokenizer
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

DEV_ROUTES = "/inference", "/server_info", "/weight_info", "/pause", "/resume", "/collective_rpc"
LOADING = threading.Lock()  # transformers patches classes while it loads


class FakeVllm:
    """Its attributes may be changed while it runs."""

    def __init__(self, root, port=0, **options):
        self.root, self.port = str(Path(root).absolute()), port
        self.dtype, self.max_model_len, self.logprobs_mode = "float32", 512, "processed_logprobs"
        self.enable_lora, self.dev_mode, self.api_key, self.transfer = True, True, None, None
        self.defaults, self.forced = {}, {}  # sampling parameters: if not given; in any case
        self.ignores_updates, self.noise = False, 0.0  # as rounding, which depends on the batch
        self._noise = torch.Generator().manual_seed(0)
        self.before_token = None  # an async function of (the request's body, the token's index)
        vars(self).update(options)
        self.tokenizer = AutoTokenizer.from_pretrained(options.get("tokenizer", self.root))
        self.requests, self.calls = [], []  # the bodies to sample; the routes of all other posts
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._runner = None
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        """With its starting model, as after a crash."""
        with LOADING:
            self.model = AutoModelForCausalLM.from_pretrained(self.root, dtype=self.dtype)
        self.label, self.adapters, self._files = "default", {}, self.root
        self._cached, self._patches = {}, None  # by prompt: the model that computed its prefix
        asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()

    def stop(self):
        if runner := self._runner:
            self._runner = None
            asyncio.run_coroutine_threadsafe(runner.cleanup(), self._loop).result()

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _listen(self):
        self._running = asyncio.Event()
        self._running.set()
        application = web.Application()
        application.router.add_route("*", "/{route:.*}", self._handle)
        self._runner = web.AppRunner(application, shutdown_timeout=0.01, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=1024).start()
        self.port = self._runner.addresses[0][1]

    async def _handle(self, request):
        path, guarded = request.path, request.path.startswith(("/v1", "/inference"))
        handler = getattr(self, "on" + path.replace("/", "_"), None)
        if (
            self.api_key
            and guarded
            and request.headers.get("Authorization") != f"Bearer {self.api_key}"
        ):
            return web.json_response({"error": "Unauthorized"}, status=401)
        if not handler or (not self.dev_mode and path.startswith(DEV_ROUTES)):
            return web.json_response({"detail": "Not Found"}, status=404)
        body = await request.json() if request.can_read_body else {}
        self.calls += [path] * (request.method == "POST" and not path.startswith("/inference"))
        try:
            return web.json_response(await handler(**body, **request.query))
        except Exception as error:
            status = error.status if isinstance(error, web.HTTPError) else 500
            return web.json_response({"error": {"message": repr(error)}}, status=status)

    async def on_health(self):
        pass

    async def on_v1_models(self):
        base = {"id": self.root, "root": self.root, "max_model_len": self.max_model_len}
        return {"data": [base, *({"id": name} for name in self.adapters)]}

    async def on_server_info(self, config_format):
        model = {"dtype": f"torch.{self.dtype}", "logprobs_mode": self.logprobs_mode}
        return {"vllm_config": {"model_config": model, "weight_transfer_config": self.transfer}}

    async def on_tokenize(self, model, prompt, add_special_tokens):
        return {"tokens": self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)}

    async def on_weight_info(self):
        return {"weight_version": self.label}

    async def on_update_weight_version(self, new_version):
        self.label = new_version

    async def on_pause(self, mode, clear_cache="true"):
        assert mode == "keep"
        self._running.clear()
        if clear_cache == "true":
            self._cached.clear()

    async def on_resume(self):
        self._running.set()

    async def on_reset_prefix_cache(self, reset_running_requests="false"):
        self._cached.clear()
        return {"success": True}

    async def on_collective_rpc(self, method, kwargs):
        assert method == "reload_weights"
        self._files = kwargs["weights_path"]
        self._load(self._read(self._files))

    async def on_init_weight_transfer_engine(self, init_info):
        assert self.transfer
        assert not self._patches or self._patches["base_version"] == init_info["base_version"]
        self._patches = init_info | {"version": init_info["base_version"], "copy": None}

    async def on_start_weight_update(self):
        assert self._patches

    on_finish_weight_update = on_start_weight_update

    async def on_update_weights(self, update_info):
        state = self._patches
        weights = state["copy"] = state["copy"] or self._read(self._files)
        for number in range(state["version"] + 1, update_info["version"] + 1):
            with safe_open(f"{state['patch_dir']}/patch-{number:012}.safetensors", "pt") as file:
                assert file.metadata()["format"] == "sparse_disk/1"
                for entry in json.loads(file.metadata()["patches"]):
                    indices, values = (
                        file.get_tensor(f"{entry['group']}.{key}") for key in ("indices", "values")
                    )
                    assert len(indices) == entry["count"]
                    weights[entry["name"]].view(-1)[indices.long()] = values
        state["version"] = update_info["version"]
        self._load({name: weight.clone() for name, weight in weights.items()})

    async def on_v1_load_lora_adapter(self, lora_name, lora_path):
        if not self.enable_lora or lora_name in self.adapters:
            raise web.HTTPBadRequest
        config = json.loads(Path(lora_path, "adapter_config.json").read_text())
        factors, model = (
            load_file(f"{lora_path}/adapter_model.safetensors"),
            copy.deepcopy(self.model),
        )
        scale = config["lora_alpha"] / config["r"] ** (0.5 if config["use_rslora"] else 1)
        for name in (name for name in factors if ".lora_A." in name and not self.ignores_updates):
            layer = model.get_submodule(name.removeprefix("base_model.model.").split(".lora_A.")[0])
            layer.weight.data += scale * factors[name.replace("lora_A", "lora_B")] @ factors[name]
        self.adapters[lora_name] = model

    async def on_v1_unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]

    async def on_inference_v1_generate(self, model, token_ids, sampling_params):
        if model != self.root and model not in self.adapters:
            raise web.HTTPNotFound
        if len(token_ids) >= self.max_model_len:
            raise web.HTTPBadRequest
        body = {"model": model, "token_ids": token_ids} | sampling_params
        self.requests.append(body)
        params, adapted = self.defaults | sampling_params | self.forced, self.adapters.get(model)
        stops = {*params["stop_token_ids"]}
        stops |= set() if params["ignore_eos"] else {self.tokenizer.eos_token_id}
        generator = torch.Generator().manual_seed(params["seed"])
        tokens, logp, labels, reason = [], [], [], None
        constraint = params.get("structured_outputs")
        grammar = constraint and grammar_from("grammar", constraint["grammar"])
        assert not grammar or "::=" in grammar, "XGrammar would take it"
        matcher = grammar and LLMatcher(from_tokenizer(self.tokenizer), grammar)
        while not reason:
            await (self.before_token(body, len(tokens)) if self.before_token else asyncio.sleep(0))
            await self._running.wait()
            weights = adapted or self._cached.setdefault(tuple(token_ids), self.model)
            token, table = self._draw(weights, token_ids + tokens, params, generator, matcher)
            listed = dict.fromkeys([token, *table.topk(params["logprobs"]).indices.tolist()])
            entries = [{"token_id": id_, "logprob": float(table[id_])} for id_ in listed]
            tokens.append(token), logp.append(entries[0] | {"top_logprobs": entries})
            labels.append(self.label)
            text = self.tokenizer.decode(tokens, skip_special_tokens=True)
            if token in stops or any(string in text for string in params["stop"]):
                reason = "stop"
            elif len(tokens) in (params["max_tokens"], self.max_model_len - len(token_ids)):
                reason = "length"
        spans, end = [], 0
        for label, run in groupby(labels):
            spans.append({"version": label, "start": end, "end": (end := end + len(list(run)))})
        choice = {"token_ids": tokens, "logprobs": {"content": logp}, "finish_reason": reason}
        return {"choices": [choice | {"weight_versions": spans}]}

    @torch.no_grad()
    def _draw(self, model, ids, params, generator, matcher):
        raw = model(torch.tensor([ids]), use_cache=False).logits[0, -1].float()
        raw += self.noise * torch.randn(raw.shape, generator=self._noise)
        logits = raw / (params["temperature"] or 1)
        if matcher:
            logits[torch.tensor(list(matcher.compute_logit_bias())) == 0] = -torch.inf
        seen, penalty = torch.tensor(ids), params.get("repetition_penalty", 1)
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        falling, order = logits.sort(descending=True)
        falling[params["top_k"] or len(falling) :] = -torch.inf
        chances = falling.softmax(0)
        falling[chances.cumsum(0) - chances >= params["top_p"]] = -torch.inf
        logits[order] = falling
        noise = torch.empty_like(logits).exponential_(generator=generator).log()
        token = int((logits - noise * bool(params["temperature"])).argmax())
        reported = logits if self.logprobs_mode == "processed_logprobs" else raw
        assert not matcher or matcher.consume_token(token)
        return token, reported.log_softmax(0).nan_to_num(-9999.0).clamp(min=-9999.0)

    def _read(self, folder):
        files = list(Path(folder).glob("*.safetensors"))
        assert files, f"Cannot find any model weights with `{folder}`"
        return {name: x.clone() for file in files for name, x in load_file(file).items()}

    def _load(self, weights):
        """Under the checkpoint's names, as vLLM takes them."""
        if self.ignores_updates:
            return
        with LOADING:
            self.model, report = type(self.model).from_pretrained(
                None,
                config=self.model.config,
                state_dict=weights,
                dtype=self.model.dtype,
                output_loading_info=True,
            )
            assert not report["missing_keys"], report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("serve", "root", "--dtype", "--logprobs-mode", "--host", "--generation-config"):
        parser.add_argument(name)
    for name in ("--port", "--max-lora-rank", "--max-loras", "--kv-cache-memory-bytes"):
        parser.add_argument(name, type=int)
    parser.add_argument("--max-model-len", type=lambda text: 512 if text == "auto" else int(text))
    parser.add_argument("--gpu-memory-utilization", type=float)
    for name in ("--enable-lora", "--enforce-eager", "--disable-uvicorn-access-log"):
        parser.add_argument(name, action="store_true")
    with open("vllm.pids", "a") as pids:
        print(os.getpid(), file=pids)
    given = vars(parser.parse_args(sys.argv[1:]))
    dev_mode = os.environ.get("VLLM_SERVER_DEV_MODE") == "1"
    FakeVllm(**given, dev_mode=dev_mode, api_key=os.environ.get("VLLM_API_KEY"))
    threading.Event().wait()
