"""Healthy training in real libraries gives the same bits and no warning. A planted cut is found."""

import lightning
import peft
import pytest
import stable_baselines3 as baselines
import torch
import transformers as hf

from tests.capture.helpers import assert_unchanged_and_quiet, checked
from tests.no_gradient.helpers import lines_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 32,
    "intermediate_size": 32,
}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def with_lora(reentrant=None, **options):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, **options))


def mixtral():
    config = hf.MixtralConfig(num_local_experts=32, num_key_value_heads=2, **SIZES)
    return hf.MixtralForCausalLM(config)


def switch_transformer():
    config = hf.SwitchTransformersConfig(
        d_kv=4,
        d_ff=16,
        num_decoder_layers=2,
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
        num_experts=32,
        decoder_start_token_id=0,
        **SIZES,
    )
    return hf.SwitchTransformersForConditionalGeneration(config)


MODELS = {
    "LoRA": with_lora,
    "DoRA": lambda: with_lora(use_dora=True),
    "LoRA in reentrant checkpoints": lambda: with_lora(reentrant=True),
    "LoRA with a trained copy of the head": lambda: with_lora(modules_to_save=["lm_head"]),
    "Mixtral": mixtral,
    "Switch Transformer with idle experts": switch_transformer,
}


def train(model):
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-3)
    for _ in range(5):
        ids = torch.randint(1, 32, (1, 3))
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("name", MODELS)
def test_a_hugging_face_model_gets_no_warning(name):
    assert assert_unchanged_and_quiet(lambda: train(MODELS[name]())).backwards == 5


def test_the_pooler_that_bert_computes_and_nobody_uses_gets_no_warning():
    def program():
        model = hf.BertModel(hf.BertConfig(**SIZES))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randint(32, (2, 4))).last_hidden_state[:, 0, 0].sum().backward()
            optimizer.step()
        assert model.pooler.dense.weight.grad is None
        return model.state_dict()

    rows = assert_unchanged_and_quiet(program).learning
    assert [(x.name, x.state) for x in rows if x.state != "learns"] == [("model.pooler", "unused")]


def test_a_cut_that_is_planted_under_lora_is_named():
    def steer(module, args, hidden):
        return hidden.detach()

    def program():
        model = with_lora()
        model.base_model.model.model.layers[0].register_forward_hook(steer)
        train(model)

    report = checked(program)[1]
    (warning,) = report.warnings
    assert lines_of(report, warning) == ["return hidden.detach()"]
    assert warning.variable.endswith("layers.0")


class Adversaries(lightning.LightningModule):
    def __init__(self, starves):
        super().__init__()
        self.generator, self.critic = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
        self.automatic_optimization, self.starves = False, starves

    def training_step(self, batch):
        fake = self.generator(batch)
        self.update(1, self.critic(fake.detach()).mean() - self.critic(batch).mean())
        if self.starves:
            fake = fake.data
        self.update(0, -self.critic(fake).mean())

    def validation_step(self, batch):
        self.log("score", self.critic(self.generator(batch)).mean())

    def update(self, index, loss):
        optimizer = self.optimizers()[index]
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.log("loss", loss)

    def configure_optimizers(self):
        return [torch.optim.Adam(each.parameters()) for each in (self.generator, self.critic)]


def fit(starves=False):
    model, rows = Adversaries(starves), torch.utils.data.DataLoader(torch.randn(12, 2), 4)
    lightning.Trainer(max_epochs=2, accelerator="cpu", **QUIET).fit(model, rows, rows)
    return model.state_dict()


def test_a_gan_under_lightning_gets_a_warning_only_if_its_generator_starves():
    assert_unchanged_and_quiet(fit)
    report = checked(lambda: fit(starves=True))[1]
    assert lines_of(report, *report.warnings) == ["fake = fake.data"]


@pytest.mark.parametrize(
    ("algorithm", "task"), [("DQN", "CartPole-v1"), ("SAC", "Pendulum-v1"), ("TD3", "Pendulum-v1")]
)
def test_an_agent_with_target_networks_gets_no_warning(algorithm, task):
    def program():
        agent = getattr(baselines, algorithm)(
            "MlpPolicy",
            task,
            learning_starts=8,
            batch_size=8,
            train_freq=1,
            policy_kwargs={"net_arch": [8]},
            seed=0,
            device="cpu",
        )
        return agent.learn(20).policy.state_dict()

    assert assert_unchanged_and_quiet(program).backwards >= 12
