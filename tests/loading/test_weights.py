"""Meta models get the values that transformers and PyTorch would give them."""

import json
import subprocess
import sys

import pytest
import torch
from pretrained import FAMILIES, TOKENS, assert_same, auto_class, tiny_config, trained
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModel, AutoModelForSequenceClassification

from maingrad import MaingradError
from maingrad.loading.files import INDEX, StoredTensor, has_weights
from maingrad.loading.meta import empty_weights
from maingrad.loading.open import given_dtypes, open_weights
from maingrad.loading.pretrained import PretrainedWeights
from maingrad.loading.scratch import ScratchWeights
from maingrad.plan.regions import boxes

pytestmark = pytest.mark.filterwarnings("error::UserWarning:maingrad", "error::UserWarning:tests.loading")


def empty(family, auto=None, **changes):
    with empty_weights():
        return (auto or auto_class(family)).from_config(tiny_config(family, **changes)).eval()


def read_all(model, source):
    """Each parameter, read as three ranks with flat shards would."""
    values = {}
    for name, parameter in model.named_parameters():
        values[name] = torch.full(parameter.shape, torch.nan)
        cuts = [parameter.numel() * share // 7 for share in (0, 2, 5, 7)]
        for rank in range(3):
            for box in boxes(tuple(parameter.shape), cuts[rank], cuts[rank + 1]):
                index = tuple(slice(*span) for span in box)
                values[name][index] = source.read(name, index)
    return values


def rewrite(folder, change):
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


@pytest.fixture
def llama(tmp_path):
    model = trained("llama")
    model.save_pretrained(tmp_path)
    return model


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 32, padding_idx=3)
        self.attention = nn.MultiheadAttention(32, 4)
        self.norm = nn.BatchNorm1d(32)
        self.lstm = nn.LSTM(32, 32)
        self.head = nn.Linear(32, 50)
        self.head.weight = self.embed.weight


def test_empty_weights_keeps_ties_and_buffers_and_ends():
    with pytest.raises(KeyError), empty_weights():
        first, second = nn.Linear(2, 2), nn.Linear(2, 2)
        first.weight = second.weight = nn.Parameter(torch.ones(2, 2), requires_grad=False)
        raise KeyError
    assert first.weight is second.weight
    assert first.weight.is_meta
    assert not first.weight.requires_grad
    assert not nn.Linear(2, 2).weight.is_meta

    model = empty("gemma3_text")
    assert all(parameter.is_meta for parameter in model.parameters())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(model.named_buffers(), trained("gemma3_text").named_buffers())


@pytest.mark.parametrize("fill", [torch.empty, torch.zeros, torch.ones])
def test_empty_weights_allocates_nothing_for_a_parameter_that_no_machine_could_hold(fill):
    with empty_weights():
        layer = nn.Linear(2**25, 2**25, bias=False)
        layer.experts = nn.Parameter(fill(2**10, 2**20, 2**20, dtype=torch.bfloat16))
    assert layer.weight.is_meta and layer.experts.is_meta and layer.experts.is_contiguous()
    assert (layer.experts.shape, layer.experts.dtype) == ((2**10, 2**20, 2**20), torch.bfloat16)


class Tables(nn.Module):
    def __init__(self, size=1024):
        super().__init__()
        self.register_buffer("untouched", torch.zeros(size, size))
        self.register_buffer("causal", torch.ones((size, size), dtype=torch.bool).tril())
        self.register_buffer("written", torch.zeros(size, size))
        self.written[3].fill_(2)
        self.register_buffer("through_an_alias", torch.ones(size, size))
        self.through_an_alias.T.data[5] = 7
        self.weight = nn.init.normal_(nn.Parameter(torch.empty(size, size)))


def test_empty_weights_leaves_large_buffers_as_they_would_be():
    with empty_weights():
        model = Tables()
    assert model.weight.is_meta and all(buffer.is_contiguous() for buffer in model.buffers())
    assert_same(model.named_buffers(), Tables().named_buffers())


@pytest.mark.parametrize("family", FAMILIES)
def test_shard_by_shard_from_the_meta_device_equals_from_pretrained(family, tmp_path):
    trained(family).bfloat16().save_pretrained(tmp_path, max_shard_size="12KB")
    reference = auto_class(family).from_pretrained(tmp_path, dtype=torch.float32)
    with torch.device("meta"):
        model = auto_class(family).from_config(tiny_config(family)).eval()
    source = open_weights(model, tmp_path, seed=0)
    values = read_all(model, source)

    assert set(given_dtypes(model, source).values()) == {torch.bfloat16}
    assert_same(values, reference.named_parameters())
    assert_same(model.named_buffers(), reference.named_buffers())
    # functional_call follows the model's ties, so a lost one would leave a meta head.
    assert torch.equal(torch.func.functional_call(model, values, TOKENS).logits, reference(TOKENS).logits)


def test_only_the_experts_asked_for_are_read(tmp_path, monkeypatch):
    reference = trained("mixtral")
    reference.save_pretrained(tmp_path)
    keys, read = [], StoredTensor.read
    monkeypatch.setattr(
        StoredTensor, "read", lambda self, *index: keys.append(self.key) or read(self, *index)
    )
    source = PretrainedWeights(empty("mixtral"), tmp_path)
    name, index = "model.layers.1.mlp.experts.gate_up_proj", (slice(10, 11), slice(40, 60), slice(3, 9))
    assert torch.equal(source.read(name, index), reference.get_parameter(name)[index])
    assert keys == [f"model.layers.1.block_sparse_moe.experts.10.{part}.weight" for part in ("w1", "w3")]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
def test_no_file_stays_mapped(tmp_path):
    save_file({"weight": torch.ones(4, 4)}, tmp_path / "only.safetensors")
    source = PretrainedWeights(nn.Linear(4, 4, bias=False), tmp_path / "only.safetensors")
    value = source.read("weight", (slice(0, 2),))
    with open("/proc/self/maps") as maps:
        assert "only.safetensors" not in maps.read()
    assert value.sum() == 8


def test_the_base_model_prefix_is_added_and_removed(tmp_path):
    reference = trained("gpt2")
    reference.transformer.save_pretrained(tmp_path / "base")
    rewrite(tmp_path / "base", lambda tensors: tensors.update({"h.0.attn.bias": torch.ones(1, 1, 4, 4)}))
    model = empty("gpt2")
    assert_same(read_all(model, PretrainedWeights(model, tmp_path / "base")), reference.named_parameters())

    reference.save_pretrained(tmp_path / "whole")
    base = empty("gpt2", AutoModel)
    values = read_all(base, PretrainedWeights(base, tmp_path / "whole"))
    assert_same(values, reference.transformer.named_parameters())


def test_tied_weights_load_from_either_name_or_both_but_must_agree(llama, tmp_path):
    model, embed = empty("llama"), "model.embed_tokens.weight"
    rewrite(tmp_path, lambda tensors: tensors.update({"lm_head.weight": tensors.pop(embed)}))
    assert_same(read_all(model, PretrainedWeights(model, tmp_path)), llama.named_parameters())
    rewrite(tmp_path, lambda tensors: tensors.update({embed: tensors["lm_head.weight"].clone()}))
    assert_same(read_all(model, PretrainedWeights(model, tmp_path)), llama.named_parameters())
    rewrite(tmp_path, lambda tensors: tensors[embed][-1].zero_())
    with pytest.raises(MaingradError, match="tie_word_embeddings=False"):
        PretrainedWeights(model, tmp_path)


def test_a_new_head_starts_from_scratch_with_one_warning(llama, tmp_path):
    model = empty("llama", AutoModelForSequenceClassification)
    with pytest.warns(UserWarning, match="score.weight") as caught:
        values = read_all(model, open_weights(model, tmp_path, seed=5))
    assert len(caught) == 1
    assert torch.equal(values.pop("score.weight"), ScratchWeights(model, 5).read("score.weight", ()))
    assert_same(values, llama.named_parameters())


def test_unused_tensors_get_one_warning(llama, tmp_path):
    with pytest.warns(UserWarning, match=r"does not use model\.layers\.1\..* and 6 more") as caught:
        PretrainedWeights(empty("llama", num_hidden_layers=1), tmp_path)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, r"no values for the model's model\.layers\.2\."),
        ({"tie_word_embeddings": False}, r"no values for the model's lm_head\.weight"),
        ({"vocab_size": 102}, r"embed_tokens\.weight has the shape \[102, 32\] in the model but \[101, 32\]"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(llama, tmp_path, changes, message):
    for model in (empty("llama", **changes), trained("llama", **changes)):
        with pytest.raises(MaingradError, match=message):
            PretrainedWeights(model, tmp_path)


@pytest.mark.parametrize("part", ["w1", "w2"])
def test_a_missing_expert_is_refused(tmp_path, part):
    trained("mixtral").save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: tensors.pop(f"model.layers.0.block_sparse_moe.experts.4.{part}.weight"))
    with pytest.raises(MaingradError, match=r"model\.layers\.0\.mlp\.experts"):
        PretrainedWeights(empty("mixtral"), tmp_path)


def test_quantised_checkpoints_are_refused(llama, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    rewrite(tmp_path, lambda tensors: tensors.update({name: tensors[name].to(torch.float8_e4m3fn)}))
    with pytest.raises(MaingradError, match=r"quantised.*up_proj.*F8_E4M3"):
        PretrainedWeights(empty("llama"), tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "gptq"}}))
    with pytest.raises(MaingradError, match="quantization_config"):
        PretrainedWeights(empty("llama"), tmp_path)


class Adapted(nn.Module):
    """Named as PEFT names things."""

    def __init__(self, base_layer):
        super().__init__()
        self.base_layer, self.lora_A = base_layer, nn.Linear(32, 2, bias=False)


def test_real_adapters_on_a_meta_base_keep_their_values(llama, tmp_path):
    model = nn.ModuleDict({"model": empty("llama")})
    attention = model.model.model.layers[0].self_attn
    attention.q_proj = Adapted(attention.q_proj)
    adapter = "model.model.layers.0.self_attn.q_proj.lora_A.weight"

    assert torch.equal(open_weights(model, None, 0).read(adapter, ()), attention.q_proj.lora_A.weight)
    values = read_all(model, open_weights(model, tmp_path, 0))
    save_file(values, tmp_path / "wrapped.safetensors")
    assert_same(read_all(model, open_weights(model, tmp_path / "wrapped.safetensors", 0)), values)
    assert torch.equal(values.pop(adapter), attention.q_proj.lora_A.weight)
    unwrapped = {
        name.removeprefix("model.").replace(".base_layer", ""): value for name, value in values.items()
    }
    assert_same(unwrapped, llama.named_parameters())


@pytest.mark.parametrize("building", [empty_weights, lambda: torch.device("meta")])
def test_a_plain_module_loads_with_its_buffers(tmp_path, building):
    reference = Plain()
    reference.norm(torch.randn(8, 32))
    save_file(
        {key: value.clone() for key, value in reference.state_dict().items()}, tmp_path / "a.safetensors"
    )
    with building():
        model = Plain()
    assert_same(
        read_all(model, open_weights(model, tmp_path / "a.safetensors", 0)), reference.named_parameters()
    )
    assert_same(model.named_buffers(), reference.named_buffers())


def test_plain_modules_need_no_transformers(tmp_path):
    script = """
import sys, torch
sys.modules["transformers"] = None
from maingrad.checkpoint.export import export_configs, write_pretrained
from maingrad.loading.open import open_weights
model = torch.nn.Linear(2, 3, device="meta")
assert export_configs(model) == (None, None)
scratch = open_weights(model, None, 0)
write_pretrained(sys.argv[1], [(name, scratch.read(name, ())) for name in ("weight", "bias")])
assert open_weights(model, sys.argv[1], 0).read("weight", ()).equal(scratch.read("weight", ()))
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=120)


def assert_drawn_alike(values, reference):
    for name, expected in reference.named_parameters():
        assert torch.equal(values[name] == 0, expected == 0), name
        if expected.std() == 0:
            assert torch.equal(values[name], expected), name
        else:
            # Four standard errors of the ratio of two samples' deviations.
            assert abs(values[name].std() / expected.std() - 1) < 4 / expected.numel() ** 0.5, name


@pytest.mark.parametrize("family", FAMILIES)
def test_scratch_follows_the_models_own_initialisation(family):
    torch.manual_seed(0)
    reference = auto_class(family).from_config(tiny_config(family))
    model = empty(family)
    assert_drawn_alike(read_all(model, ScratchWeights(model, 0)), reference)


def test_scratch_follows_reset_parameters():
    torch.manual_seed(0)
    with torch.device("meta"):
        model = Plain()
    reference = Plain()
    assert_drawn_alike(read_all(model, open_weights(model, None, 0)), reference)
    assert_same(model.named_buffers(), reference.named_buffers())


def test_scratch_values_depend_only_on_seed_and_name():
    model = empty("gpt2")
    state = torch.get_rng_state()
    values = read_all(model, ScratchWeights(model, 1))
    assert torch.equal(torch.get_rng_state(), state)

    torch.manual_seed(99)
    source, other = ScratchWeights(model, 1), ScratchWeights(model, 2)
    # As the engine would, after it has made the source.
    model.config.n_layer = 50
    for module in model.modules():
        module._parameters.update(dict.fromkeys(module._parameters, nn.Parameter(torch.ones(1))))
    assert_same({name: source.read(name, ()) for name in reversed(values)}, values)
    first, second = (f"transformer.h.{layer}.mlp.c_fc.weight" for layer in (0, 1))
    assert not torch.equal(values[first], values[second])
    assert not torch.equal(values[first], other.read(first, ()))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))


class HalfReset(Scaled):
    def reset_parameters(self):
        self.scale[:2] = 1


def test_a_parameter_that_nothing_initialises_is_refused():
    with empty_weights():
        never, half = nn.Sequential(Scaled()), nn.Sequential(HalfReset())
    with pytest.raises(MaingradError, match=r"0\.scale.*reset_parameters"):
        ScratchWeights(never, 0)
    with pytest.raises(MaingradError, match=r"0\.scale.*reset_parameters"):
        ScratchWeights(half, 0).read("0.scale", (slice(0, 2),))


def test_initialisation_that_the_meta_device_lost_gets_a_warning():
    with empty_weights():
        model = nn.Linear(4, 4)
        nn.init.zeros_(model.weight)
    with pytest.warns(UserWarning, match="initialise weight outside reset_parameters"):
        ScratchWeights(model, 0)


def test_buffers_that_the_meta_device_lost_are_refused():
    with torch.device("meta"):
        model = nn.Linear(2, 2)
        model.register_buffer("mask", torch.ones(2, dtype=torch.bool))
        model.table = torch.arange(3)
    with pytest.raises(MaingradError, match=r"table, mask .*empty_weights"):
        open_weights(model, None, 0)


@pytest.fixture
def bare_config(llama, tmp_path):
    assert has_weights(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    return tmp_path


def test_a_folder_with_only_a_config_has_no_weights(llama, bare_config):
    (bare_config / "training_args.bin").touch()
    assert not has_weights(bare_config)
    with pytest.raises(MaingradError, match="no weights"):
        PretrainedWeights(llama, bare_config)


@pytest.mark.parametrize("file", ["pytorch_model.bin", "model-00001-of-00002.safetensors"])
def test_weights_that_cannot_be_read_are_not_taken_for_none(bare_config, file):
    (bare_config / file).touch()
    with pytest.raises(MaingradError, match=file):
        has_weights(bare_config)


@pytest.mark.parametrize(
    ("path", "message"), [("empty", "holds no model"), ("absent", "no file"), ("model.bin", "not a .safe")]
)
def test_a_path_that_is_no_model_is_refused(tmp_path, path, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "model.bin").touch()
    with pytest.raises(MaingradError, match=message):
        has_weights(tmp_path / path)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("a.safetensors", None, r"a\.safetensors is missing"),
        ("a.safetensors", lambda data: data[:-1], r"a\.safetensors is truncated or corrupt"),
        ("a.safetensors", lambda data: b"", r"a\.safetensors is truncated or corrupt"),
        ("a.safetensors", lambda data: b"version 1 of a pointer", r"a\.safetensors is truncated or corrupt"),
        (INDEX, lambda data: data[:-1], "Cannot read .*index"),
        (INDEX, lambda data: b"[]", "JSON object"),
        (INDEX, lambda data: b"{}", "no weight_map"),
        (INDEX, lambda data: data.replace(b'"a.', b'"../a.'), "outside its folder"),
        (INDEX, lambda data: data.replace(b'"a.', b'"b.'), r"places weight in b\.safetensors"),
    ],
)
def test_damaged_files_are_named(tmp_path, file, damage, message):
    save_file({"weight": torch.ones(2, 2)}, tmp_path / "a.safetensors")
    save_file({"bias": torch.ones(2)}, tmp_path / "b.safetensors")
    (tmp_path / INDEX).write_text(
        json.dumps({"weight_map": {"weight": "a.safetensors", "bias": "b.safetensors"}})
    )
    if damage is None:
        (tmp_path / file).unlink()
    else:
        (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(MaingradError, match=message):
        PretrainedWeights(nn.Linear(2, 2), tmp_path)


def test_offline_a_hub_name_loads_from_the_cache_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--some--model", "a" * 40
    reference = trained("llama")
    reference.config.save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    for name in ("some/model", "some/other", "not a/valid/name"):
        with pytest.raises(MaingradError, match="not a local folder"):
            has_weights(name)
    reference.save_pretrained(repository / "snapshots" / commit, max_shard_size="20KB")
    model = empty("llama")
    assert_same(read_all(model, PretrainedWeights(model, "some/model")), reference.named_parameters())
