"""`watch(model)` on tiny random models of transformers."""

from pathlib import Path

import pytest
import torch

from attn_conformance import watch

transformers = pytest.importorskip("transformers")
sdpa = pytest.importorskip("transformers.integrations.sdpa_attention").sdpa_attention_forward
masking = transformers.masking_utils

SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 16}
SIZES |= {"vocab_size": 32, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": None, "initializer_range": 0.2}
GQA = {**SIZES, "num_key_value_heads": 2, "head_dim": 16}
SLIDING = {**GQA, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
LOCAL = {"num_local_experts": 2, "num_experts_per_tok": 1}
SPARSE = {**SIZES, "num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "index_topk": 3, "index_n_heads": 2}
TOKENS = torch.randint(2, 32, (2, 11), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(11) >= torch.tensor([[0], [4]])).long()


def tiny(model_type, values, implementation, auto=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **values)
    return auto.from_config(config, attn_implementation=implementation).eval()


@pytest.fixture
def own(monkeypatch):
    """Registers a user's attention function, and perhaps a mask function for it."""

    def register(function, mask=masking.sdpa_mask):
        monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "own", function)
        if mask:
            monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "own", mask)
        return "own"

    return register


def generated(model, **options):
    return model.generate(TOKENS, attention_mask=LEFT_PADDED, max_new_tokens=2, do_sample=False, **options)


@pytest.mark.parametrize(
    ("model_type", "values", "implementation", "dtype", "cache"),
    [
        ("llama", GQA, "sdpa", torch.float32, "dynamic"),
        ("llama", GQA, "eager", torch.bfloat16, "static"),
        ("gemma3_text", SLIDING, "sdpa", torch.float32, "static"),
        ("gemma2", SLIDING | {"attn_logit_softcapping": 1.0}, "eager", torch.float32, "dynamic"),
        ("deepseek_v32", SPARSE, "sdpa", torch.float32, "dynamic"),
        ("gpt_oss", SLIDING | LOCAL, "eager", torch.float32, "dynamic"),
        (
            "llama4_text",
            GQA | LOCAL | {"attention_chunk_size": 4, "no_rope_layers": [1, 0]},
            "sdpa",
            torch.float32,
            None,
        ),
    ],
)
def test_every_layer_is_right_in_generate_and_nothing_changes(model_type, values, implementation, dtype, cache):
    model = tiny(model_type, values, implementation).to(dtype)
    unwatched = generated(model, cache_implementation=cache)
    with watch(model) as seen:
        assert torch.equal(generated(model, cache_implementation=cache), unwatched)
    assert seen.ok and [result.layer for result in seen] == 2 * [f"model.layers.{n}.self_attn" for n in (0, 1)]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_static_cache_that_is_filled_in_steps():
    model = tiny("llama", GQA, "sdpa")
    cache = transformers.StaticCache(model.config, max_cache_len=16)
    with watch(model) as seen:
        for tokens in TOKENS.split([4, 6, 1], 1):
            model(tokens, None, None, cache)
    assert seen.ok and len(seen) == 6


def test_an_encoder_a_decoder_and_cross_attention_with_a_bias():
    values = {"d_model": 32, "d_kv": 16, "num_heads": 2, "num_layers": 1, "d_ff": 8, "vocab_size": 32}
    model = tiny("t5", values, "sdpa", transformers.AutoModel)
    with watch(model) as seen:
        model(TOKENS, LEFT_PADDED.flip(1), decoder_input_ids=TOKENS[:, :5])
    assert seen.ok and len(seen) == 3


def drops_the_mask(module, q, k, v, attention_mask, **options):
    return sdpa(module, q, k, v, None, **options)


@pytest.mark.parametrize(("function", "mask"), [(drops_the_mask, masking.sdpa_mask), (sdpa, None)])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_lost_padding_mask_is_wrong(own, function, mask, cache):
    """transformers gives no mask at all to a function that is registered without a mask function."""
    model = tiny("llama", GQA, own(function, mask))
    with watch(model) as seen:
        generated(model, cache_implementation=cache)
    assert [result.status for result in seen] == ["wrong"] * 4
    assert str(seen[0]).startswith("the kernel is wrong in model.layers.0.self_attn on q=11,")


@pytest.mark.parametrize("table", ["_global_mapping", "_local_mapping"])
def test_a_function_that_is_chosen_during_the_watch_gets_the_mask_that_it_would_get_unwatched(own, monkeypatch, table):
    """transformers passes over a mask function that is only in the local table."""
    model = tiny("llama", GQA, "sdpa")
    masks = masking.ALL_MASK_ATTENTION_FUNCTIONS
    with watch(model) as seen:
        getattr(masks, table)["own"] = masks["sdpa"]
        model.set_attn_implementation(own(sdpa, mask=None))
        watched = model(TOKENS, LEFT_PADDED).logits
    unwatched = model(TOKENS, LEFT_PADDED).logits
    del getattr(masks, table)["own"]
    assert torch.equal(watched, unwatched)
    assert [result.ok for result in seen] == [table == "_global_mapping"] * 2


def test_the_padding_of_the_keys_excuses_no_query_of_cross_attention(own):
    def unpads_the_queries_too(module, q, k, v, attention_mask, **options):
        out, _ = sdpa(module, q, k, v, attention_mask, **options)
        return out if module.is_causal else out * attention_mask[:, 0, 0, :, None, None], None

    values = {"d_model": 32, "vocab_size": 32, "encoder_layers": 1, "decoder_layers": 1}
    model = tiny("bart", values, own(unpads_the_queries_too), transformers.AutoModel)
    with watch(model) as seen:
        model(TOKENS, LEFT_PADDED.flip(1), decoder_input_ids=TOKENS)
    assert [result.layer for result in seen if not result.ok] == ["decoder.layers.0.encoder_attn"]


def test_a_function_may_scale_q_in_place_and_merge_the_heads(own):
    def frugal(module, q, k, v, attention_mask, scaling, **options):
        return sdpa(module, q.mul_(scaling), k, v, attention_mask, scaling=1.0, **options)[0].flatten(2), None

    model = tiny("llama", GQA, own(frugal))
    with watch(model) as seen:
        model(TOKENS, LEFT_PADDED)
    assert seen.ok


def test_an_old_transformers_is_named(monkeypatch):
    model = tiny("llama", GQA, "sdpa")
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    with pytest.raises(ValueError, match=r"needs transformers 5\.4 or later, and 4\.57\.1 is"), watch(model):
        model(TOKENS)


def test_only_the_layer_whose_window_is_lost_is_wrong(own):
    model = tiny("gemma3_text", SLIDING, own(sdpa, mask=None))
    with watch(model) as seen:
        model(TOKENS)
    assert [result.status for result in seen] == ["wrong", "right"] and "model.layers.0.self_attn" in str(seen)


def test_a_function_that_ignores_the_softcap_is_diagnosed(own):
    def uncapped(*arguments, softcap, **options):
        return sdpa(*arguments, **options)

    model = tiny("gemma2", SLIDING | {"attn_logit_softcapping": 0.5}, own(uncapped))
    with watch(model) as seen:
        model(TOKENS)
    assert {result.verdicts["output"].diagnosis for result in seen} == {"softcap-ignored"}


def unpadding(module, q, k, v, attention_mask, sliding_window=None, **options):
    """As flash attention does: it is told only of the padding, and gives zeros for a padded query."""
    ahead = torch.arange(k.shape[2]) - torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None]
    real = attention_mask[:, None, None]
    out, _ = sdpa(module, q, k, v, real & (ahead <= 0) & (-ahead < (sliding_window or k.shape[2])), **options)
    return out * attention_mask[:, -q.shape[2] :, None, None], None


@pytest.mark.parametrize("padding", [LEFT_PADDED, LEFT_PADDED.flip(1)], ids=["left", "right"])
def test_a_function_that_gets_only_the_padding_is_held_to_the_whole_mask(own, padding):
    model = tiny("gemma3_text", SLIDING, own(unpadding, masking.flash_attention_mask))
    with watch(model) as seen:
        model(TOKENS, padding)
    assert seen.ok and len(seen) == 2


def test_a_mask_that_the_caller_made_is_taken_as_it_is():
    model = tiny("llama", GQA, "eager")
    mask = torch.randn(2, 1, 11, 11).masked_fill(torch.eye(11).roll(1, 0) > 0, torch.finfo(torch.float32).min)
    with watch(model) as seen:
        model(TOKENS, mask)
    assert seen.ok and "bias=" in seen[0].call


def test_a_layer_that_attends_by_itself_is_not_called_right():
    model = tiny("bloom", {"n_layer": 1, "hidden_size": 16, "n_head": 2, "vocab_size": 32}, "eager")
    with pytest.warns(UserWarning, match="BloomAttention does not use the attention interface"), watch(model) as seen:
        model(TOKENS)
    assert not seen.ok and seen.calls == 1


def test_the_saved_call_shows_the_fault_again(own, tmp_path, check):
    model = tiny("llama", GQA, own(drops_the_mask))
    with watch(model, save=tmp_path / "bad.safetensors"):
        model(TOKENS, LEFT_PADDED)
    assert check(tmp_path / "bad.safetensors").status == 1


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[2] / "docs/your-tensors.md").read_text()
    exec(page.split("```py\n")[1].split("```")[0], {})
