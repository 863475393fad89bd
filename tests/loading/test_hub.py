"""A job asks the Hub once, reads one commit, and downloads a file once for each machine."""

import json
import re
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from fake_hub import Hub, machine
from ranks import run_ranks
from runs import FP32, tiny_config, tiny_run
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

import maingrad
from maingrad import Engine, MaingradError, Trainer, TrainingArguments
from maingrad.cli import main
from maingrad.data import byte_tokenizer
from maingrad.loading.hub import pin
from maingrad.loading.meta import empty_weights
from maingrad.planner.command import choose_layout
from maingrad.train.model import load_model, load_tokenizer, pin_names
from maingrad.verification.command import verify_arguments

pytestmark = pytest.mark.xdist_group("hub")

NOT_NEEDED = {"README.md": b"#", "pytorch_model.bin": b"", "onnx/config.json": b"{}", "original/a.model": b""}
CODE = """from transformers import LlamaForCausalLM
from .marks import MARK
class Own(LlamaForCausalLM):
    mark = MARK
"""


def commit(folder, number):
    """Every file that matters tells which commit it is of."""
    torch.manual_seed(number)
    model = AutoModelForCausalLM.from_config(tiny_config(rms_norm_eps=10.0 ** -(4 + number)))
    model.generation_config.max_new_tokens = 7 + number
    model.save_pretrained(folder, max_shard_size="20KB")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": f"commit {number}", "tools": "more"}
    tokenizer.save_pretrained(folder)
    paths = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    root = tmp_path_factory.mktemp("commits")
    files = [commit(root / str(number), number) for number in range(2)]
    models = [AutoModelForCausalLM.from_pretrained(root / str(number)) for number in range(2)]
    return files, [model.lm_head.weight.detach() for model in models]


def empty():
    with empty_weights():
        return AutoModelForCausalLM.from_config(tiny_config())


def from_engine(name):
    engine = Engine(model := empty(), torch.optim.AdamW(model.parameters()), FP32, weights=name, device="cpu")
    return engine.model.lm_head.weight.detach().clone()


def from_trainer(arguments):
    trainer = Trainer(args=arguments, strategy=FP32)
    model, tokenizer = trainer.engine.model, trainer.tokenizer
    facts = model.config.rms_norm_eps, model.generation_config.max_new_tokens, tokenizer.chat_template
    return model.lm_head.weight.detach().clone(), (*facts, model.name_or_path, tokenizer.name_or_path)


def refusal(work, *arguments):
    with pytest.raises(MaingradError) as caught:
        work(*arguments)
    return str(caught.value)


def on_two_machines(url, root, arguments):
    def named(name, **changes):
        return replace(arguments, model_name_or_path=f"acme/{name}", **changes)

    disk, found = root / f"machine-{dist.get_rank() // 2}", {}
    with machine(url, disk):
        found["engine"] = from_engine("acme/engine")
        found["trainer"] = from_trainer(named("trainer", tokenizer_name_or_path="acme/trainer"))
        found["auto"] = from_trainer(
            choose_layout(named("auto"), {"zero": 0, "tp": 1, "pp": 1, "cp": 1}, print)[0]
        )
        found["warm"] = from_trainer(named("warm")), from_trainer(named("warm"))
        found["verify"] = verify_arguments(named("verify"), FP32, 1, None).passed
        found["verified"] = maingrad.verify(empty(), FP32, weights="acme/verified", device="cpu").passed
        (model := AutoModelForCausalLM.from_config(tiny_config())).name_or_path = "acme/given"
        found["given"] = Trainer(model, replace(arguments, model_name_or_path=None)).tokenizer.chat_template
        found["bare"] = len(Trainer(args=named("bare", from_scratch=True)).tokenizer)
        for name in ("absent", "gated"):
            found[name] = refusal(from_engine, f"acme/{name}"), refusal(from_trainer, named(name))
    with machine(url, disk, offline=True):
        found["offline"] = from_trainer(named("trainer"))
        found["bare offline"] = len(Trainer(args=named("bare", from_scratch=True)).tokenizer)
    return found


@pytest.fixture(scope="module")
def job(commits, tmp_path_factory):
    """Three ranks, of which the first two share a machine."""
    root, moving = tmp_path_factory.mktemp("job"), [files | NOT_NEEDED for files in commits[0]]
    repositories = {f"acme/{name}": moving for name in ("engine", "trainer", "auto", "verify", "verified")}
    repositories |= {"acme/warm": moving[:1], "acme/gated": [dict.fromkeys(moving[0])]}
    repositories |= {"acme/given": moving, "acme/bare": [{"config.json": moving[0]["config.json"]}]}
    with Hub(repositories) as hub:
        return hub, run_ranks(3, on_two_machines, hub.url, root, tiny_run(root))


def requests(name, files, look_ups=1, machines=2):
    """There is none for a listing of the commit's files, which some mirrors cannot give."""
    downloads = {f"{method} {file}": machines for file in files for method in ("HEAD", "GET")}
    return Counter({f"GET /api/models/{name}": look_ups, **downloads})


def of_weights(files):
    return [file for file in files if file == "config.json" or "safetensors" in file]


def test_an_engine_looks_a_name_up_once_and_each_machine_downloads_once(job, commits):
    (hub, ranks), (files, heads) = job, commits
    assert hub.seen("acme/engine") == requests("acme/engine", of_weights(files[0]))
    assert all(torch.equal(found["engine"], heads[0]) for found in ranks) and not torch.equal(*heads)


@pytest.mark.parametrize(("run", "name"), [("trainer",) * 2, ("auto",) * 2, ("offline", "trainer")])
def test_a_trainer_takes_everything_from_one_commit_though_main_moves(job, commits, run, name):
    (hub, ranks), (files, heads), name = job, commits, f"acme/{name}"
    assert hub.seen(name) == requests(name, files[0])
    for head, facts in (found[run] for found in ranks):
        assert torch.equal(head, heads[0])
        assert facts == (1e-4, 7, {"default": "commit 0", "tools": "more"}, name, name)


def test_the_tokenizer_of_a_given_model_is_looked_up_once_for_the_job(job):
    assert job[0].look_ups["acme/given"] == 1
    assert [found["given"]["default"] for found in job[1]] == ["commit 0"] * 3


def test_a_repository_with_no_tokenizer_gets_bytes_offline_too_and_each_machine_asks_once(job):
    assert all(found["bare"] == found["bare offline"] == 256 for found in job[1])
    assert job[0].seen("acme/bare")["HEAD tokenizer.json"] == 2


def test_offline_the_absence_of_a_tokenizer_is_taken_from_a_cache_that_transformers_filled(commits, tmp_path):
    arguments = TrainingArguments(model_name_or_path="acme/bare", from_scratch=True)
    files = ["config.json", "tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json"]
    with Hub({"acme/bare": [{"config.json": commits[0][0]["config.json"]}]}) as hub:

        def offline_after(files):
            with machine(hub.url, tmp_path):
                for file in files:
                    cached_file("acme/bare", file, _raise_exceptions_for_missing_entries=False)
            with machine(hub.url, tmp_path, offline=True):
                return load_tokenizer(arguments, None, pretrained=False)

        assert "can be reached" in refusal(offline_after, files)
        assert len(offline_after(["vocab.txt"])) == 256


def test_a_warm_cache_costs_one_request(job, commits):
    assert job[0].seen("acme/warm") == requests("acme/warm", commits[0][0], look_ups=2)


@pytest.mark.parametrize("run", ["verify", "verified"])
def test_verify_compares_with_the_same_commit(job, run):
    assert job[0].look_ups[f"acme/{run}"] == 1 and all(found[run] for found in job[1])


def test_every_rank_hears_why_the_hub_refused(job):
    hub, ranks = job
    assert hub.seen("acme/absent") == {"GET /api/models/acme/absent": 2}
    for found in ranks:
        for message in found["absent"]:
            assert "'acme/absent' is not a local folder" in message and "Repository Not Found" in message
        for message in found["gated"]:
            assert re.search("Cannot download config.json.* of acme/gated: .*gated repo", message)


def test_plan_reads_only_the_configs_and_the_next_job_gets_the_new_commit(commits, tmp_path):
    with Hub({"acme/model": commits[0]}) as hub, machine(hub.url, tmp_path):
        assert main(["plan", "--model=acme/model", "--top=1"]) == 0
        configs = ["config.json", "generation_config.json"]
        assert hub.seen("acme/model") == requests("acme/model", configs, machines=1)
        with machine(hub.url, tmp_path, offline=True):
            # Neither may be taken for a repository with no weights, or no tokenizer.
            arguments = TrainingArguments(model_name_or_path="acme/model")
            assert "can be reached" in refusal(load_model, arguments)
            assert "can be reached" in refusal(lambda: load_tokenizer(arguments, None, pretrained=False))
        assert torch.equal(from_engine("acme/model"), commits[1][1])
        assert len(load_tokenizer(arguments, None, pretrained=True)) == 256
    with machine(hub.url, tmp_path, offline=True):  # transformers can go on from the same cache.
        # In a partial snapshot it may find only the default template, as after its own sharded downloads.
        template = AutoTokenizer.from_pretrained("acme/model").chat_template
        assert template in ("commit 1", {"default": "commit 1", "tools": "more"})


def test_a_repository_with_none_of_a_models_files_is_said_to_have_no_config(tmp_path):
    with Hub({"acme/empty": [{"README.md": b"nothing"}]}) as hub, machine(hub.url, tmp_path):
        assert "has no config.json" in refusal(load_model, TrainingArguments(model_name_or_path="acme/empty"))


def test_a_hub_that_goes_away_after_the_look_up_is_named_and_not_taken_for_missing_files(commits, tmp_path):
    with Hub({"acme/model": commits[0]}) as hub:
        with machine(hub.url, tmp_path):
            name = pin("acme/model")
            cached_file("acme/model", "config.json", revision=name.commit)
        with machine(hub.url, tmp_path, offline=True):
            assert (name.download(["config.json"]) / "config.json").is_file()
            assert "Cannot download tokenizer.json of acme/model" in refusal(
                name.download, ["tokenizer.json"]
            )


def with_code(url, disk):
    with machine(url, disk):
        arguments = pin_names(TrainingArguments(model_name_or_path="acme/model", trust_remote_code=True))
        return load_model(arguments)[0].mark


def test_a_models_own_code_is_of_the_same_commit(commits, tmp_path):
    config = json.loads(commits[0][0]["config.json"]) | {"auto_map": {"AutoModelForCausalLM": "own.Own"}}
    code = {"config.json": json.dumps(config).encode(), "own.py": CODE.encode()}
    versions = [code | {"marks.py": f"MARK = {number}".encode()} for number in range(2)]
    with Hub({"acme/model": versions}) as hub:
        assert run_ranks(1, with_code, hub.url, tmp_path) == [0]
    assert hub.seen("acme/model") == requests("acme/model", versions[0], machines=1)


def test_a_revision_is_read_into_the_cache_folder_and_found_there_offline(commits, tmp_path):
    files, heads = commits
    with Hub({"acme/old": files}) as hub:
        (_, (second, _)), cache = [hub.commit("acme/old", "main") for _ in files], tmp_path / "own"
        hub.look_ups.clear()
        options = {"model_name_or_path": "acme/old", "model_revision": second, "cache_dir": cache}
        for offline in (False, True):
            with machine(hub.url, tmp_path / "disk", offline):
                head, facts = from_trainer(replace(tiny_run(tmp_path), **options))
            assert torch.equal(head, heads[1]) and facts[1] == 8
    assert list(cache.rglob("*.safetensors")) and not (tmp_path / "disk" / "hub").exists()
    assert not list(cache.rglob("refs/main"))


def test_a_folder_has_no_revision(tmp_path):
    assert "needs a model on the Hub" in refusal(
        Trainer, None, replace(tiny_run(tmp_path), model_revision="v1")
    )
