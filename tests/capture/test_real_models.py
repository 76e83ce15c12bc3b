"""Hugging Face models and trainers train to the same bits, and a planted write is located."""

import lightning
import pytest
import torch
import transformers as hf

from tests.capture.helpers import assert_unchanged_and_quiet, checked, labelled

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 32, "intermediate_size": 32}


def tokens():
    ids = torch.randint(1, 32, (2, 6))
    return {"input_ids": ids, "labels": ids}


def images():
    return {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}


MODELS = {
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=32, **SIZES)), tokens),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), tokens),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), tokens),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(vocab_size=32, d_kv=4, d_ff=32, decoder_start_token_id=0, **SIZES)
        ),
        tokens,
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(
            hf.ViTConfig(image_size=16, patch_size=4, intermediate_size=32, **SIZES)
        ),
        images,
    ),
    "resnet": (
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2])
        ),
        images,
    ),
}


def enable_checkpoints(model, reentrant):
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return
    for stage in model.resnet.encoder.stages:
        stage.forward = lambda maps, plain=stage.forward: torch.utils.checkpoint.checkpoint(
            plain, maps, use_reentrant=reentrant
        )


@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize("reentrant", [None, True, False], ids="reentrant={}".format)
@pytest.mark.parametrize("name", MODELS)
def test_trains_to_bit_equal_weights(name, reentrant, deep):
    build, batch = MODELS[name]

    def train():
        model = build().train()
        if reentrant is not None:
            enable_checkpoints(model, reentrant)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        for _ in range(2):
            model(**batch()).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert assert_unchanged_and_quiet(train, deep=deep).findings == ()


@pytest.mark.parametrize("reentrant", [None, True, False], ids="reentrant={}".format)
@pytest.mark.parametrize("name", MODELS)
def test_a_write_planted_in_the_middle_is_located(name, reentrant):
    build, batch = MODELS[name]

    def spoil(module, args, output):
        gate = output.sigmoid()
        gate *= 2
        return gate

    def train():
        model = build().train()
        if reentrant is not None:
            enable_checkpoints(model, reentrant)
        kinds = torch.nn.Linear | torch.nn.Conv2d | hf.Conv1D
        layers = [module for module in model.modules() if isinstance(module, kinds)]
        layers[len(layers) // 2].register_forward_hook(spoil)
        model(**batch()).loss.backward()

    report = checked(train)[1]
    assert labelled(report, "write") == ["gate *= 2"]
    assert labelled(report, "saved") == ["gate = output.sigmoid()"]


def test_a_hugging_face_trainer_is_unchanged(tmp_path):
    def train():
        model = MODELS["gpt2"][0]()
        rows = [{key: value[0] for key, value in tokens().items()} for _ in range(8)]
        arguments = hf.TrainingArguments(
            str(tmp_path),
            max_steps=3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
        )
        hf.Trainer(model, arguments, train_dataset=rows).train()
        return model.state_dict()

    assert assert_unchanged_and_quiet(train).backwards == 6


def test_a_lightning_trainer_is_unchanged():
    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))

        def training_step(self, batch):
            return self.net(batch).relu_().mean()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def train():
        model, rows = Regressor(), torch.utils.data.DataLoader(torch.randn(12, 2), 4)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(model, rows, rows)
        return model.state_dict()

    assert assert_unchanged_and_quiet(train).backwards == 6
