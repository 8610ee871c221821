"""The forward pass of the fast path: one row of tokens, with our attention in place of the model's.

A model of Llama blocks runs as `Block` restates it: the dozens of small operators in its own block
take about as long as the matrix products. Any other model, or a patched one, runs its own layers,
which reach our attention through transformers' AttentionInterface.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, gelu, silu
from transformers import AttentionInterface

from grpo.models import families
from grpo.models.layers import Forwards, checkpointed, replaced_attention, replaced_forwards
from grpo.models.policy import PolicyModel
from grpo.models.quantization import Copies, Linear
from grpo.ops import backend_for
from grpo.ops.attention import Attend, Indices, PrefixTree, Recurrence, Rule, recomputed
from grpo.ops.backend import Backend, RunBlocks
from grpo.ops.linear import Head, Linears

SILU = ("SiLU", "SiLUActivation")  # torch's and transformers'
_IMPLEMENTATION = "grpo_shared_prefix"

Inputs = dict[str, Any]  # the text model's keywords, for a batch of one row
# It gives [N, H]: the input of the output layer, with the logits' scale.
HiddenStates = Callable[[Inputs, Attend], Tensor]


class Forward:
    def __init__(self, policy: PolicyModel, backend: Backend | None = None) -> None:
        self.policy, self.backend = policy, backend or backend_for(policy.device, policy.dtype)
        config, self._model = policy.text_config, families.text_model(policy.model)
        family, self._cap = families.family_of(config), families.logit_cap(config)
        self._logit_scale = family.logit_scale(config)
        self._embedding_scale = config.embedding_multiplier if family.multipliers else 1
        layers = _llama_layers(self._model, config)
        self._linears = Linears(policy, self.backend, bool(layers) and self.backend.has_kernels)
        self._blocks = [Block(x, self.backend).using(self._linears.for_training) for x in layers]
        self._recurrences = {
            module: Recurrence(module.layer_idx, module.forward)
            for module in families.recurrent_modules(self._model)
        }
        self._restated = [self._model, *(part for layer in layers for part in layer.modules())]

    def head(self) -> Head:
        weight = self.policy.model.get_output_embeddings().weight
        return self.policy.weight_cache.get(
            "head", lambda: Head.of(weight, self._cap, self.backend)
        )

    def tree_inputs(
        self, tree: PrefixTree, nodes: Indices | slice = slice(None)
    ) -> tuple[Inputs, list[int]]:
        """(the inputs at these nodes; for each sequence, the position of a token after it)"""
        if tree.tokens.min() < 0:
            return self.policy.tower.tree_inputs(tree, nodes, self.policy)  # type: ignore[no-any-return]
        tokens, positions = (self.policy.tensor(x[None, nodes]) for x in (tree.tokens, tree.depths))
        return {"input_ids": tokens, "position_ids": positions}, list(map(len, tree.paths))

    def for_training(self, tree: PrefixTree) -> Tensor:
        """The hidden states of all the nodes, which can be differentiated."""
        policy = self.policy
        table: Any = policy.model.get_input_embeddings()
        with policy.computing():  # or a 16-bit embedding would round the images beside it
            inputs, _ = self.tree_inputs(tree)
        attend = self.backend.tree_attention(policy, tree)
        if "input_ids" in inputs and self._has_sparse_gradient(table):
            ids, padding = inputs.pop("input_ids"), table.padding_idx
            inputs["inputs_embeds"] = embedding(ids, table.weight, padding, sparse=True)
        if self.backend.has_kernels and self._is_restated():
            run = (
                self._checkpointed_blocks
                if policy.gradient_checkpointing
                else self._recomputing_blocks
            )
            with policy.computing():
                return self._run_restated(run, inputs, attend)
        saving_memory = recomputing()
        if policy.gradient_checkpointing:
            saving_memory = checkpointed(policy.model, True, self._own_attention)
        with self._own_attention(), saving_memory:
            return self._run_own(inputs, attend)

    def for_decoding(self) -> tuple[Callable[[], AbstractContextManager[None]], HiddenStates]:
        """(a context, the pass to call within it). They are good until the weights change."""
        prepared = self._linears.for_decoding
        copies: Copies = {}  # a CUDA graph holds only their addresses, so they must last
        if self._is_restated():
            blocks = [block.using(prepared) for block in self._blocks]
            run = self.backend.fused_blocks(blocks) or partial(_in_turn, blocks)
            return partial(self.policy.computing, copies), partial(self._run_restated, run)
        forwards: Forwards = {layer: prepared(layer) for layer in self._linears.within(self._model)}

        @contextmanager
        def patched() -> Iterator[None]:
            with self._own_attention(copies), replaced_forwards(forwards):
                yield

        def run_own(inputs: Inputs, attend: Attend) -> Tensor:
            # Not by a keyword, which some versions' blocks keep from their recurrent module.
            layers = self._recurrences.items()
            with replaced_forwards({module: partial(_recur, x, attend) for module, x in layers}):
                return self._run_own(inputs, attend)

        return patched, run_own

    def _is_restated(self) -> bool:
        """A hook, such as FSDP's, needs the model's own layers."""
        return bool(self._blocks) and not any(map(_is_hooked, self._restated))

    def _has_sparse_gradient(self, table: Any) -> bool:
        """A tied embedding adds its few rows to the output layer's gradient, and fills no other."""
        is_plain = type(table) is nn.Embedding and "forward" not in vars(table)
        is_tied = table.weight is self.policy.model.get_output_embeddings().weight
        is_trained = table.weight.requires_grad and not _is_hooked(table)
        return self.backend.sparse_gradients and is_plain and is_tied and is_trained

    def _run_restated(self, run: RunBlocks, inputs: Inputs, attend: Attend) -> Tensor:
        model, hidden = self._model, inputs.get("inputs_embeds")
        hidden = (model.embed_tokens(inputs["input_ids"]) if hidden is None else hidden)[0]
        hidden = _scaled(hidden, self._embedding_scale)
        (cos,), (sin,) = model.rotary_emb(hidden, inputs["position_ids"])
        return _scaled(model.norm(run(hidden, cos, sin, attend)[None])[0], self._logit_scale)

    def _recomputing_blocks(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend
    ) -> Tensor:
        with recomputing():
            return _in_turn(self._blocks, hidden, cos, sin, attend)

    def _checkpointed_blocks(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend
    ) -> Tensor:
        def run(block: Block, hidden: Tensor) -> Tensor:
            with self.policy.computing():  # the caller's has ended by the backward pass
                return block(hidden, cos, sin, attend)

        for block in self._blocks:
            hidden = recomputed(partial(run, block), hidden)
        return hidden

    def _run_own(self, inputs: Inputs, attend: Attend) -> Tensor:
        output = self._model(**inputs, use_cache=False, grpo_attend=attend)
        return _scaled(output.last_hidden_state[0], self._logit_scale)

    @contextmanager
    def _own_attention(self, copies: Copies | None = None) -> Iterator[None]:
        AttentionInterface.register(_IMPLEMENTATION, _dispatch)
        with (
            replaced_attention(self.policy.text_config, _IMPLEMENTATION),
            self.policy.computing(copies),
        ):
            yield


def _dispatch(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    grpo_attend: Attend,
    **options: Any,
) -> tuple[Tensor, None]:
    """What the model's attention layers call."""
    if options.get("s_aux") is not None:
        raise NotImplementedError("attention over a prefix tree has no attention sinks")
    rule = Rule(module.layer_idx, scaling, options.get("sliding_window"), options.get("softcap"))
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    output = grpo_attend(rule, query.unflatten(1, (key.shape[1], -1)), key, value)
    return output.flatten(1, 2)[None], None  # [1, N, heads, D]


def _recur(layer: Recurrence, attend: Attend, hidden_states: Tensor, **_: Any) -> Tensor:
    """What a hybrid model's blocks call in place of their recurrent module."""
    return attend(layer, hidden_states[0])[None]


class Block:
    """The Llama block in few operators. This is the one place where we restate it."""

    qkv: Linear
    out: Linear
    gate_up: Linear
    down: Linear

    def __init__(self, layer: Any, backend: Backend) -> None:
        attention, config, self._backend = layer.self_attn, layer.self_attn.config, backend
        gate_up, self._activation, down = families.gated_mlp(layer)
        family = families.family_of(config)
        self.share = config.residual_multiplier if family.multipliers else 1
        window = families.sliding_window(config if family.window_in_config else attention)
        self.rule = Rule(attention.layer_idx, attention.scaling, window)
        self.heads = config.num_attention_heads, *[config.num_key_value_heads] * 2
        qkv = attention.q_proj, attention.k_proj, attention.v_proj
        self._layers = qkv, [attention.o_proj], gate_up, [down]
        self.norms = layer.input_layernorm, layer.post_attention_layernorm
        self.head_norms = (attention.q_norm, attention.k_norm) if family.query_key_norm else ()
        is_patched = "forward" in vars(self._activation)
        self.is_silu = type(self._activation).__name__ in SILU and not is_patched

    def using(self, fused: Callable[..., Linear]) -> Self:
        """A copy, whose linear layers are made by a method of `Linears`."""
        block = copy.copy(self)
        block.qkv, block.out, block.gate_up, block.down = (fused(*x) for x in self._layers)
        return block

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        """[N, H] in float32, and [N, D] -> [N, H]"""
        attended = self._attention(self._norm(self.norms[0], hidden), cos, sin, attend)
        hidden = self._backend.add(hidden, attended, self.share)
        return self._backend.add(hidden, self._mlp(self._norm(self.norms[1], hidden)), self.share)

    def _attention(self, inputs: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        (queries, keys, _), rows = self.heads, len(inputs)
        heads = self.qkv(inputs).view(rows, queries + 2 * keys, -1)
        if self.head_norms:
            *normed, value = heads.split_with_sizes(self.heads, dim=1)
            heads = torch.cat([*map(self._norm, self.head_norms, normed), value], dim=1)
        heads = self._backend.rotate(heads, queries + keys, cos, sin)
        query, key, value = heads.split_with_sizes(self.heads, dim=1)
        output = attend(self.rule, query.view(rows, keys, queries // keys, -1), key, value)
        return self.out(output.reshape(rows, -1).to(self._backend.dtype))

    def _mlp(self, inputs: Tensor) -> Tensor:
        gate_up = self.gate_up(inputs)
        if self.is_silu:
            return self.down(self._backend.silu_gated(gate_up))
        gate, up = gate_up.chunk(2, dim=-1)
        return self.down(self._activation.forward(gate) * up)

    def _norm(self, norm: Any, inputs: Tensor) -> Tensor:
        return self._backend.rms_norm(inputs, norm.weight, norm.variance_epsilon)


def _in_turn(
    blocks: list[Block], hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend
) -> Tensor:
    for block in blocks:
        hidden = block(hidden, cos, sin, attend)
    return hidden


def _scaled(hidden: Tensor, scale: float) -> Tensor:
    return hidden if scale == 1 else hidden * scale


def _llama_layers(model: Any, config: Any) -> list[Any]:
    """The model's blocks if `Block` computes what they all do, and otherwise none."""
    if not (families.has_llama_block(config) and families.is_unmodified(model, config)):
        return []
    layers = list(model.layers[: config.num_hidden_layers])
    for layer in layers:
        try:
            _, activation, _ = families.gated_mlp(layer)
        except AttributeError:  # someone has put another MLP in
            return []
        for name, part in layer.named_modules():
            # `Block` calls any linear layer or activation that it does not know.
            is_called = name.count(".") > 1 or part is activation or hasattr(part, "in_features")
            if not (is_called or families.is_unmodified(part, config)):
                return []
    return layers


def _is_hooked(module: nn.Module) -> bool:
    """The lists are private to torch. Without them, the model's own blocks run."""
    hooks = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks"
    return any(getattr(module, name, True) for name in hooks)


def recomputing() -> AbstractContextManager[None]:
    """Within this, autograd saves a function in place of a tensor that is cheap to get again.

    It reads the autograd graph and not the model's code, so it works for any family. In a Llama
    block it drops the outputs of the norms and the activation, and the gated product: about half.
    """
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda compute: compute())


def _pack(saved: Tensor) -> Callable[[], Tensor]:
    whole = saved if saved._base is None else saved._base  # `saved` may be a view
    unchanged = whole._version == 0 and whole.is_contiguous() and whole.dtype == saved.dtype
    if not (unchanged and (compute := _from_its_inputs(whole.grad_fn, whole.output_nr))):
        kept = saved.detach()  # an output that its own node holds would never be freed
        return kept.detach
    view = saved.shape, saved.stride(), saved.storage_offset()
    return lambda: compute().contiguous().as_strided(*view)


def _from_its_inputs(node: Any, output: int) -> Callable[[], Tensor] | None:
    """For operators that save their inputs anyway. The result must not hold on to the output."""
    match type(node).__name__:
        case "MulBackward0" if all(source for source, _ in node.next_functions):
            return lambda: node._saved_self * node._saved_other  # each is saved for the other
        case "SiluBackward0":
            return lambda: silu(node._saved_self)
        case "GeluBackward0":
            return lambda: gelu(node._saved_self, approximate=node._saved_approximate)
        case "_NormBackward" | "_GatedBackward":  # in cpu/backend.py
            return lambda: node.again(*node.saved_tensors, *node.options)
        case "GatherRowsBackward":
            return lambda: node.saved_tensors[0].index_select(0, node.indices[output])
    return None
