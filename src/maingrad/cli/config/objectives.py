"""Translates other trainers' keys for preference training and distillation."""

from maingrad.cli.config import dialects
from maingrad.cli.config.dialects import Dialect
from maingrad.cli.config.translation import Translation
from maingrad.data.options import RANKING
from maingrad.train.foreign_keys import NOT_ON

# For each key, our option and the objectives under which its trainer reads it.
_RENAMED = {
    "pref_beta rl_beta": ("beta", RANKING),
    "kto_chosen_weight kto_desirable_weight": ("desirable_weight", ("kto",)),
    "kto_rejected_weight kto_undesirable_weight": ("undesirable_weight", ("kto",)),
}


def translate(keys: Translation, dialect: Dialect) -> None:
    """It comes first, because the objective decides what other keys and defaults mean."""
    settings = keys.settings
    for key in keys.present("stage rl"):
        if keys.peek(key) and keys.is_one_of(key, "dpo kto"):
            keys.set(key, objective=keys.take(key, str).lower())
    objective = settings.get("objective", "sft")
    unread = f"the objective is {objective}"
    for names, (name, objectives) in _RENAMED.items():
        for key in keys.present(names):
            keys.rename(key, name, float) if objective in objectives else keys.ignore(key, unread)
    if objective != "dpo":
        keys.ignore_all({unread: "pref_loss dpo_label_smoothing simpo_gamma"})
    elif keys.peek("pref_loss") and keys.is_one_of("pref_loss", "sigmoid hinge ipo"):
        keys.set("pref_loss", loss_type=[keys.take("pref_loss", str).lower()])
    keys.refuse_unless_off(
        {"of its losses there are sigmoid, hinge and ipo. See --loss_type": ("pref_loss", "")}
    )
    if objective not in RANKING:
        remedy = "the loss is plain cross-entropy, unless --objective is dpo or kto"
        keys.refuse_unless_off({remedy: ("loss_type", f"{NOT_ON} nll chunked_nll")})
    elif "aot" in str(keys.peek("loss_type")):
        keys.refuse("loss_type", "aot sorts each micro-batch, so the layout would change it. Choose another")
    elif losses := keys.words("loss_type"):
        keys.set("loss_type", loss_type=losses)
    if objective == "sft":
        return
    if dialect is dialects.TRL:
        keys.default(dialect.whose, learning_rate=1e-6)
    if dialect.foreign and settings.get("disable_dropout", objective != "distill"):
        keys.discard("dropout is disabled", "lora_dropout")
        if dialect is dialects.TRL and keys.given("use_peft"):
            keys.default("disable_dropout", lora_dropout=0.0)
    if dialect.foreign and objective == "kto":
        keys.differs("kto", "the KL term is the mean over the step, not over a micro-batch on each rank")
    if dialect is dialects.TRL and objective == "distill":
        keys.differs("distill", "the student learns on the data's answers, and generates none of its own")
