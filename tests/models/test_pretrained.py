"""Swapped models with the real transformers, accelerate and PEFT."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsecl_kernels as sk

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

forms = pytest.mark.parametrize("to", ["sparse", "masked"])
IDS = torch.arange(24).view(2, 12)
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def bert(kind="BertForSequenceClassification"):
    return getattr(transformers, kind)(
        transformers.BertConfig(vocab_size=50, initializer_range=0.2, **SIZES)
    ).eval()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def t5():
    config = transformers.T5Config(vocab_size=50, d_model=32, d_ff=64, d_kv=16, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config).eval()


def vit():
    return transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **SIZES)).eval()


@torch.no_grad()  # attention takes another kernel where a gradient is wanted
def output(model):
    images = model.main_input_name == "pixel_values"
    return model(torch.linspace(-1, 1, 192).view(1, 3, 8, 8) if images else IDS)[0]


def forms_in(model):
    return {name: type(layer) for name, layer in model.named_modules()}


@pytest.mark.filterwarnings("ignore:.*skipped lm_head")
@pytest.mark.parametrize("build", [bert, gpt2, t5, vit])
@pytest.mark.parametrize(
    "swap",
    [
        lambda model: sk.sparsify_(model, 0.2),
        lambda model: sk.sparsify_(model, 0.2, to="masked"),
        sk.methods.piggyback_,
    ],
    ids=["sparse", "masked", "supermask"],
)
def test_from_pretrained_gives_the_model_that_was_saved(build, swap, tmp_path):
    model = swap(build())
    copy.deepcopy(model).save_pretrained(tmp_path)
    loaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert forms_in(loaded) == forms_in(model)
    assert output(loaded).equal(output(model))
    loaded.save_pretrained(tmp_path)
    assert output(type(model).from_pretrained(tmp_path, device_map="cpu")).equal(output(model))


def test_the_folder_is_as_small_as_our_own_file(tmp_path):
    sk.save(model := sk.sparsify_(bert(), 0.5), tmp_path / "ours")
    model.save_pretrained(tmp_path)
    bert().save_pretrained(tmp_path / "dense")
    sizes = [
        (tmp_path / name).stat().st_size for name in ("model.safetensors", "ours", "dense/model.safetensors")
    ]
    assert sizes == sorted(sizes)


def test_a_folder_loads_with_or_without_a_head_and_in_another_dtype(tmp_path):
    (model := sk.sparsify_(bert(), 0.2)).save_pretrained(tmp_path / "head")
    (base := transformers.AutoModel.from_pretrained(tmp_path / "head")).save_pretrained(tmp_path / "base")
    again = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "base", dtype=torch.bfloat16
    )
    assert output(base).equal(output(model.bert))
    assert_close(output(again.float().bert), output(base), atol=0.1, rtol=0)


def test_a_given_state_dict_is_the_one_saved(tmp_path):
    model, other = (sk.sparsify_(bert(), 0.2) for _ in range(2))
    model.save_pretrained(tmp_path, state_dict=other.state_dict(), max_shard_size="20KB")
    assert output(type(model).from_pretrained(tmp_path)).equal(output(other))


def test_a_densified_model_saves_an_ordinary_folder(tmp_path):
    sk.sparsify_(gpt2().transformer, 0.2).save_pretrained(tmp_path)
    model = sk.densify_(transformers.AutoModel.from_pretrained(tmp_path))
    model.save_pretrained(tmp_path)
    assert "sparsecl" not in (tmp_path / "config.json").read_text()
    assert output(transformers.AutoModel.from_pretrained(tmp_path)).equal(output(model))


@forms
def test_a_model_of_which_only_a_part_was_passed_to_the_swap_never_loads_as_another(to, tmp_path):
    sk.sparsify_((model := bert()).bert.encoder, 0.2, to=to)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)
    sk.sparsify_(model, to=to).save_pretrained(tmp_path)
    assert output(type(model).from_pretrained(tmp_path)).equal(output(model))


def test_a_new_process_refuses_the_folder_until_it_imports_the_package(tmp_path):
    (model := sk.sparsify_(bert("BertModel"), 0.2)).save_pretrained(tmp_path)
    program = """
import sys, torch, transformers
try:
    transformers.AutoModel.from_pretrained(sys.argv[1])
except RuntimeError:
    import sparsecl_kernels
    loaded = transformers.AutoModel.from_pretrained(sys.argv[1])
    torch.save(loaded(torch.arange(24).view(2, 12))[0], sys.argv[1] + "/out.pt")
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, capture_output=True)
    assert_close(torch.load(tmp_path / "out.pt"), output(model))


class PruneMidway(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 2:
            sk.sparsify_(model, 0.3)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_a_trainer_whose_callback_swaps_layers_resumes(tmp_path):
    def train(model, folder, checkpoint=None):
        options = {"max_steps": 5, "save_steps": 2, "optim": "adamw_torch_fused", "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path / folder, disable_tqdm=True, **options)
        data = [{"input_ids": IDS[0], "labels": 1}] * 8
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[PruneMidway()]).train(
            checkpoint
        )
        return output(model.eval())

    want, checkpoint = train(bert(), "whole"), str(tmp_path / "whole" / "checkpoint-2")
    assert_close(train(type(bert()).from_pretrained(checkpoint), "loaded", checkpoint), want)
    assert_close(train(sk.sparsify_(bert(), 0.9), "swapped", checkpoint), want)
    with pytest.raises(RuntimeError, match="size mismatch"):
        train(bert(), "dense", checkpoint)


@forms
@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_lora_trains_and_merges_exactly_or_not_at_all(to, options):
    config = peft.LoraConfig(r=4, target_modules=["query", "value"], **options)
    model = peft.get_peft_model(sk.sparsify_(bert(), 0.2, to=to), config).eval()
    before = model(input_ids=IDS)[0]
    before.square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    tuned = model(input_ids=IDS)[0]
    assert not tuned.allclose(before)
    for safe in False, True:
        with pytest.raises(ValueError, match="densify_"):
            model.merge_and_unload(safe_merge=safe)
    assert model(input_ids=IDS)[0].equal(tuned)
    assert_close(output(sk.densify_(model).merge_and_unload()), tuned, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*(lm_head|fan_in_fan_out)")
@pytest.mark.parametrize("use_dora", [False, True])
def test_adapters_follow_a_swap_that_transposes_their_layer(use_dora):
    config = peft.LoraConfig(target_modules=["attn.c_proj"], init_lora_weights=False, use_dora=use_dora)
    model = peft.get_peft_model(gpt2(), config).eval()
    want = output(model)
    assert_close(output(sk.sparsify_(model, 1.0)), want)
    assert_close(output(sk.densify_(model).merge_and_unload()), want)


def test_a_folder_loads_under_a_new_head_and_its_config_makes_an_ordinary_model(tmp_path):
    (model := sk.sparsify_(bert(), 0.2)).save_pretrained(tmp_path)
    wider = type(model).from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    assert output(wider.bert).equal(output(model.bert))
    (fresh := type(model)(transformers.AutoConfig.from_pretrained(tmp_path)).eval()).save_pretrained(tmp_path)
    assert output(type(model).from_pretrained(tmp_path)).equal(output(fresh))


def test_adapters_are_left_alone():
    model = peft.get_peft_model(
        bert(), peft.LoraConfig(r=4, target_modules=["query"], init_lora_weights=False)
    )
    query = sk.sparsify_(model, 0.2).bert.encoder.layer[0].attention.self.query
    assert type(query.base_layer) is sk.nn.SparseLinear
    assert type(query.lora_A.default) is type(query.lora_B.default) is nn.Linear


@pytest.mark.parametrize("swap", [sk.methods.piggyback_, sk.methods.edge_popup_])
def test_supermasks_reach_the_blocks_of_gpt2(swap):
    with pytest.warns(UserWarning, match=r"skipped lm_head \(its weight is tied\)"):
        model = swap(gpt2())
    assert sum(isinstance(each, sk.nn.SupermaskLinear) for each in model.modules()) == 8
    assert output(model).isfinite().all()


@pytest.mark.parametrize("swap", [lambda model: sk.sparsify_(model, 0.1), sk.methods.piggyback_])
def test_a_large_share_that_stays_dense_is_named(swap):
    with pytest.warns(UserWarning, match="99% of the weights.*memory"):
        swap(nn.ModuleDict({"memory": nn.LSTM(32, 64), "head": nn.Linear(64, 4)}))
