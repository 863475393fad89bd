"""The balancing loss and the experts' loads of a plain model, from hooks and transformers' own functions."""

import inspect
import math
import sys
from contextlib import ExitStack, contextmanager

import torch
import transformers

BIASES = ("e_score_correction_bias", "expert_bias")


@contextmanager
def router_calls(model):
    """Yields a list that gets each call of a router: its name, the module and its results."""
    calls = []
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            kind = type(module).__name__
            routes = kind.endswith(("Router", "Gating", "V1Gate", "CDMoE")) and "Hash" not in kind
            if routes or (name.endswith(".router") and kind == "Linear"):
                hook = module.register_forward_hook(
                    lambda one, _, out, name=name: calls.append((name, one, out))
                )
                hooks.enter_context(hook)
        yield calls


def real_tokens(batch):
    """A packed row's padding is a last document that has no labels."""
    mask, labels = batch.get("attention_mask"), batch["labels"]
    if mask is not None and mask.dim() == 2:
        return mask
    mask = torch.ones_like(labels)
    for row, positions in enumerate(batch.get("position_ids", ())):
        start = len(positions) - 1 - int(positions[-1])
        if start > 0 and (labels[row, start:] == -100).all():
            mask[row, start:] = 0
    return mask


def _logits(router, output):
    kind = type(router).__name__
    if not isinstance(output, tuple):
        return output
    if kind.startswith(("Llama4", "Doge")) or not output[0].is_floating_point():
        return output[-1]
    return output[0].log() if "Gemma" in kind else output[0]


def _top_k(model, name, router, output):
    for owner in (router, model.get_submodule(name.rpartition(".")[0])):
        if hasattr(owner, "top_k"):
            return owner.top_k
    return output[2].shape[-1] if isinstance(output, tuple) else model.config.moe_topk  # an older Aria


def balancing_loss(model, batch, calls, coefficient=None):
    """The weight and the value. Without a `coefficient` both are 0 unless transformers adds that loss."""
    core = next(one for one in model.modules() if isinstance(one, transformers.PreTrainedModel))
    function = getattr(sys.modules[type(core).__module__], "load_balancing_loss_func", None)
    if coefficient is None:
        config = core.config.get_text_config()
        if function is None or not batch.get(
            "output_router_logits", getattr(config, "output_router_logits", 0)
        ):
            return 0, 0
        names = ("router_aux_loss_coef", "aux_loss_coef")
        coefficient = next(getattr(one, key) for one in (core, config) for key in names if hasattr(one, key))
    function = function or transformers.models.mixtral.modeling_mixtral.load_balancing_loss_func
    logits = tuple(_logits(router, output) for _, router, output in calls)
    sizes = [logits[0].shape[-1]]
    if "num_keys" in inspect.signature(function).parameters:
        sizes = [core.num_experts, math.isqrt(core.num_experts)]
    else:
        logits = tuple(one.flatten(0, -2) for one in logits)
    value = function(logits, *sizes, _top_k(model, *calls[0]), real_tokens(batch))
    return coefficient, value if coefficient else 0


@torch.no_grad()
def loads(model, batches):
    """By router, how many real tokens each expert gets."""
    found = {}
    for batch in batches:
        with router_calls(model) as calls:
            model(**{key: value for key, value in batch.items() if key != "labels"}, use_cache=False)
        for name, router, output in calls:
            logits = _logits(router, output)
            if hasattr(router, "num_keys"):  # Doge has an expert for each pair of keys
                logits = torch.stack([(x[:, None] + y).flatten() for x, y in zip(*logits, strict=True)])
            logits = logits.flatten(0, -2)
            told = isinstance(output, tuple) and len(output) in (3, 4) and output[2].dtype == torch.long
            chosen = output[2] if told else logits.topk(_top_k(model, name, router, output)).indices
            real = chosen.flatten(0, -2)[real_tokens(batch).flatten().bool()]
            found[name] = found.get(name, 0) + real.flatten().bincount(minlength=logits.shape[-1])
    return found


def biases(model):
    """In the order of the layers."""
    return {name: one for name, one in model.state_dict(keep_vars=True).items() if name.endswith(BIASES)}


@torch.no_grad()
def move_biases(model, batches, rate):
    """DeepSeek-V3's rule. Returns the busiest expert's load over the mean, in the worst layer."""
    found = list(loads(model, batches).values())
    for bias, load in zip(biases(model).values(), found, strict=True) if rate else ():
        bias += rate * (load.double().mean() - load).sign().float()
    return max(float(load.max() / load.double().mean()) for load in found)
