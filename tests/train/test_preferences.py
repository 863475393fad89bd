"""DPO's and KTO's losses, gradients and metrics are those of TRL's trainers, on the same records."""

import pytest
import torch
from objectives import RECORDS, objective_run
from runs import FP32
from transformers import AutoModelForCausalLM

from maingrad import Callback, Trainer
from maingrad.data import byte_tokenizer

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")


class Gradients(Callback):
    def on_optimizer_begin(self, trainer):
        self.found = trainer.engine.full_gradients()


def ours(arguments):
    """One step over all records, in micro-batches of 2."""
    trainer = Trainer(args=arguments, strategy=FP32, callbacks=[gradients := Gradients()])
    [record] = trainer.train().log_history
    return trainer, record, gradients.found


def theirs(folder, kind, rows, **options):
    """One batch of all rows. `rows` may change what TRL has made of the records."""
    model, reference = (AutoModelForCausalLM.from_pretrained(folder / name) for name in ("model", "other"))
    config = getattr(trl, f"{kind.upper()}Config")(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        **options,
    )
    trainer = getattr(trl, f"{kind.upper()}Trainer")(
        model,
        reference,
        args=config,
        train_dataset=datasets.Dataset.from_list(RECORDS[kind]),
        processing_class=byte_tokenizer(),
    )
    loss = trainer.compute_loss(model.train(), trainer.data_collator(rows(list(trainer.train_dataset))))
    loss.backward()
    record = {name: values[0] for name, values in trainer._metrics["train"].items()} | {"loss": loss.item()}
    return record, {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_match(record, gradients, expected, expected_gradients, names):
    assert record["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    for name in names.split():  # a reward is the difference of two FP32 sums of about 30
        assert record[name] == pytest.approx(expected[name], rel=1e-5, abs=1e-6), name
    for name, gradient in expected_gradients.items():
        assert (gradients[name] - gradient).norm() <= 1e-5 * gradient.norm(), name


STEP = {"global_batch_size": 7, "per_device_train_batch_size": 2, "max_steps": 1}
SIDES = "rewards/chosen rewards/rejected rewards/margins logps/chosen logps/rejected"
PLAIN = "hinge ipo nca_pair bco_pair sppo_hard apo_zero apo_down discopop sigmoid_norm udpo"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0], "beta": 0.3},
        {"ld_alpha": 0.4},
        *({"loss_type": [name], "label_smoothing": 0.2} for name in ("robust", "exo_pair", "udpo")),
        *(pytest.param({"loss_type": [name]}, marks=pytest.mark.slow) for name in PLAIN.split()),
        pytest.param({"max_length": 12}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_dpo_matches_trl(tmp_path, options):
    _, record, gradients = ours(objective_run(tmp_path, "dpo", **STEP, **options))
    assert_match(record, gradients, *theirs(tmp_path, "dpo", list, **options), f"{SIDES} rewards/accuracies")
    assert 0 < record["rewards/accuracies"] < 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beta": 0.4, "desirable_weight": 1.7, "undesirable_weight": 0.6},
        {"loss_type": "apo_zero_unpaired"},
    ],
    ids=str,
)
def test_kto_matches_trl(tmp_path, options):
    trainer, record, gradients = ours(objective_run(tmp_path, "kto", **STEP, **options))

    def with_our_mismatches(rows):
        """TRL pairs a prompt with the answer of its neighbour in the batch."""
        answers = [row["completion_ids"] for row in rows]
        mismatched = {}
        for sample in trainer._data.train:
            ids, labels = sample.mismatched.values()
            mismatched[tuple(ids[labels < 0].tolist())] = ids[labels >= 0].tolist()
        assert sorted(mismatched.values()) == sorted(answers)
        for row in rows:
            if "KL_completion_ids" in row:
                row["KL_completion_ids"] = mismatched[tuple(row["prompt_ids"])]
                assert row["KL_completion_ids"] != row["completion_ids"]
        return rows

    assert_match(record, gradients, *theirs(tmp_path, "kto", with_our_mismatches, **options), f"{SIDES} kl")
    assert (record["kl"] > 0) == ("loss_type" not in options)


@pytest.mark.parametrize(("beta", "temperature"), [(None, 1.0), (0.0, 2.0), (0.3, 0.7)])
def test_distillation_matches_plain_pytorch(tmp_path, beta, temperature):
    _, record, gradients = ours(
        objective_run(tmp_path, "distill", **STEP, beta=beta, temperature=temperature)
    )
    student, teacher = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("model", "other"))
    terms = []
    for one in RECORDS["distill"]:
        ids = torch.tensor([[*(one["prompt"] + one["completion"]).encode()]])
        own, target = (
            torch.distributions.Categorical(
                logits=model(ids).logits[0, len(one["prompt"]) - 1 :] / temperature
            )
            for model in (student, teacher)
        )
        kl = torch.distributions.kl_divergence
        if beta in (None, 0):
            terms.append(kl(own, target) if beta is None else kl(target, own))
        else:
            mixture = torch.distributions.Categorical(beta * target.probs + (1 - beta) * own.probs)
            terms.append(beta * kl(target, mixture) + (1 - beta) * kl(own, mixture))
    (loss := torch.cat(terms).mean()).backward()
    expected = {name: parameter.grad for name, parameter in student.named_parameters()}
    assert_match(record, gradients, {"loss": loss.item()}, expected, "")
