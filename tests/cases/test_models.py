import json
import math
import re
import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest

from attn_conformance.cases import Case
from attn_conformance.cases.models import length, read_model
from attn_conformance.cases.models.architectures import ARCHITECTURES, COMPOSITES
from attn_conformance.cases.user_input import InputError

BUILT_IN = list(json.loads(resources.files("attn_conformance.cases.models").joinpath("built_in.json").read_text()))
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "num_key_value_heads": 8, "torch_dtype": "bfloat16"}
GEMMA3 = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}, "dtype": "bfloat16"}


@pytest.fixture
def read(tmp_path):
    def write_and_read(values, tp=1, **changes):
        (tmp_path / "config.json").write_text(json.dumps({**values, **changes}))
        return read_model(tmp_path, tp)

    return write_and_read


def kinds(model):
    return [f"{layer.count} {layer.name} {layer.terms}" for layer in model.layers]


@pytest.mark.parametrize(
    ("name", "context", "expected"),
    [
        ("Qwen2.5-7B", 131072, ["28 full h=28/4,d=128,dtype=bf16,causal=br"]),
        ("Mistral-7B", 32768, ["32 sliding h=32/8,d=128,dtype=bf16,causal=br,window=4095:"]),
        ("Mistral-7B-Instruct-v0.3", 32768, ["32 full h=32/8,d=128,dtype=bf16,causal=br"]),
        ("Phi-3", 4096, ["32 sliding h=32,d=96,dtype=bf16,causal=br,window=2046:"]),
        ("Falcon-7B", 2048, ["32 full h=71/1,d=64,dtype=bf16,causal=br"]),
        ("gpt2", 1024, ["12 full h=12,d=64,dtype=fp32,causal=br"]),
        ("bert", 512, ["12 full h=12,d=64,dtype=fp32"]),
        ("vit", 197, ["12 vision h=12,d=64,dtype=fp32"]),
        (
            "gemma-2-9b-it",
            8192,
            [
                "21 sliding h=16/8,d=256,dtype=bf16,causal=br,window=4095:,softcap=50",
                "21 full h=16/8,d=256,dtype=bf16,causal=br,softcap=50",
            ],
        ),
        (
            "gpt-oss-20b",
            131072,
            [
                "12 sliding h=64/8,d=64,dtype=bf16,causal=br,window=127:,sinks=1",
                "12 full h=64/8,d=64,dtype=bf16,causal=br,sinks=1",
            ],
        ),
        (
            "meta-llama/Llama-4-Scout-17B-16E-Instruct",
            10 * 2**20,
            [
                "36 chunked h=40/8,d=128,dtype=bf16,causal=br,chunk=8192",
                "12 full h=40/8,d=128,dtype=bf16,causal=br",
                "34 vision h=16,d=88,dtype=bf16",
            ],
        ),
    ],
)
def test_built_in_models(name, context, expected):
    model = read_model(name)
    assert (model.context, kinds(model)) == (context, expected)


def test_mla_has_one_form_for_prefill_and_one_for_decode():
    full, latent = read_model("DeepSeek-V3", tp=8).layers
    assert (full.heads, full.kv_heads, full.d, full.dv, full.prefills, full.decodes) == (16, 16, 192, 128, True, False)
    assert (latent.heads, latent.kv_heads, latent.d, latent.dv) == (16, 1, 576, 512)
    assert (latent.latent, latent.prefills, latent.decodes) == (True, False, True)
    assert full.scale == latent.scale == pytest.approx((1 + 0.1 * math.log(40)) ** 2 / math.sqrt(192))


def test_the_latent_form_keeps_the_scale_of_the_expanded_one(read):
    full, latent = read({"model_type": "deepseek_v2"}).layers
    assert (full.scale, latent.scale) == (None, 192**-0.5)


def test_encoders_do_not_decode():
    layers = read_model("gemma-3-27b").layers
    assert [(each.name, each.decodes, each.length) for each in layers] == [
        ("sliding", True, None),
        ("full", True, None),
        ("vision", False, 4096),
    ]


@pytest.mark.parametrize("name", BUILT_IN)
def test_terms_parse_back_to_the_layer(name):
    for layer in read_model(name).layers:
        case = Case.parse(f"q=1,kv=1,{layer.terms}")
        shared = (vars(layer).keys() & vars(case).keys()) - {"chunk"}
        assert len(shared) >= 12
        assert {key: vars(case)[key] for key in shared} == {key: vars(layer)[key] for key in shared}


@pytest.mark.parametrize(
    "text", ["llama-3.1-8b", " meta-llama/Meta-Llama-3.1-8B-Instruct\n", "LLAMA 3.1 8B", "llama3.1_8b"]
)
def test_spellings_of_a_name(text):
    assert read_model(text).name == "Llama-3.1-8B"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Qwen2.5-72B", "did you mean 'Qwen2.5-7B'"),
        ("gemma-3", "did you mean 'gemma-3-1b'"),
        ("checkpoints/gpt2", "not a file, a folder or a built-in model"),
        ("", "the built-in models are Llama-2-7b, "),
        ("x" * 5000, "not a file"),
        ("a\0b", "not a file"),
    ],
    ids=range(6),
)
def test_names_that_are_not_built_in(text, message):
    with pytest.raises(InputError, match=message):
        read_model(text)


def test_a_folder_wins_over_a_built_in_name(tmp_path, monkeypatch):
    (tmp_path / "gpt2").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"config\.json: No such file"):
        read_model("gpt2")
    (tmp_path / "gpt2/config.json").write_text(json.dumps(LLAMA))
    assert read_model("gpt2") == read_model("gpt2/config.json")
    assert (read_model("gpt2").name, read_model("gpt2").layers[0].kv_heads) == ("gpt2", 8)


@pytest.mark.parametrize(("tp", "heads"), [(1, (64, 8)), (4, (16, 2)), (8, (8, 1)), (32, (2, 1))])
def test_tensor_parallel_heads(tp, heads):
    (layer,) = read_model("Llama-3.1-70B", tp).layers
    assert (layer.heads, layer.kv_heads) == heads


@pytest.mark.parametrize(
    ("name", "tp", "message"),
    [
        ("Qwen2.5-7B", 8, "tp=8 does not divide 28 query heads and 4 KV heads; choose from 1, 2, 4, 28$"),
        ("phi-4", 4, "10 KV heads"),
        ("gpt2", 0, "at least 1"),
    ],
)
def test_a_tp_that_does_not_divide(name, tp, message):
    with pytest.raises(InputError, match=message):
        read_model(name, tp)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (LLAMA | {"dtype": "float16"}, "fp16"),
        (LLAMA | {"dtype": None}, "bf16"),
        (GEMMA3 | {"dtype": None, "text_config": {"torch_dtype": "float16"}}, "fp16"),
        (GEMMA3 | {"text_config": {"torch_dtype": "float32"}}, "bf16"),
        ({"model_type": "gpt_oss"}, "bf16"),
    ],
)
def test_dtype(read, values, dtype):
    assert {layer.dtype for layer in read(values).layers} == {dtype}


def test_yarn_lengthens_the_context(read):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert read({"model_type": "qwen2"}, rope_scaling=yarn).context == 131072
    assert read({"model_type": "qwen2"}, rope_scaling=yarn | {"type": "llama3"}).context == 32768


def test_kinds_that_differ_only_in_scale_get_their_own_names(read):
    model = read({"model_type": "gpt2", "n_layer": 3, "scale_attn_by_inverse_layer_idx": True})
    assert {layer.name: layer.scale for layer in model.layers} == {"full": None, "full-2": 1 / 16, "full-3": 1 / 24}


@pytest.mark.parametrize(
    ("values", "note"),
    [
        (LLAMA | {"auto_map": {"AutoModel": "mine.Model"}}, "own code"),
        (LLAMA | {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types, which transformers ignores"),
        (LLAMA | {"attn_logit_softcapping": 30}, "attn_logit_softcapping, which transformers ignores"),
        (LLAMA | {"quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}, "quantised KV cache"),
        (LLAMA | {"audio_config": {"layers": 2}}, "audio_config"),
        (LLAMA | {"model_type": "qwen2", "dual_chunk_attention_config": {"chunk_size": 8}}, "dual chunk"),
        (LLAMA | {"model_type": "bert", "add_cross_attention": True}, "cross-attention"),
        (LLAMA | {"model_type": "siglip_vision_model"}, "pooling head"),
        ({"model_type": "qwen3_next", "dtype": "bfloat16"}, "36 of the 48 layers, which are 'linear_attention'"),
        (GEMMA3 | {"model_type": "mistral3", "vision_config": {"patch_size": 14}}, "vision tower: .*'pixtral'"),
        (GEMMA3 | {"model_type": "llava"}, "vision tower: the config has no vision_config"),
        (GEMMA3 | {"vision_config": {"vision_use_head": False}}, "tokens of one image"),
    ],
)
def test_what_is_left_out_is_said(read, values, note):
    (said,) = read(values).not_covered
    assert re.search(note, said)


def test_a_plain_model_leaves_nothing_out(read):
    assert read(LLAMA, layer_types=["full_attention"] * 2).not_covered == ()


def test_a_tower_that_tp_does_not_divide_is_left_out():
    model = read_model("Llama-4-Scout", tp=40)
    assert [layer.name for layer in model.layers] == ["chunked", "full"]
    assert model.not_covered[0].startswith("the vision tower: tp=40 does not divide 16 query heads")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": None}, "no model_type"),
        ({"model_type": "llama9"}, "'llama9' cannot be read; .*transformers"),
        ({"model_type": "t5", "relative_attention_num_buckets": 32}, "relative position biases"),
        ({"model_type": "mamba2", "state_size": 128}, "Mamba layers"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "relative position biases"),
        ({"model_type": "bert", "position_embedding_type": "alibi"}, "own code"),
        ({"model_type": "deepseek_v3", "index_topk": 2048}, "sparse attention"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "still builds a causal mask"),
        ({"model_type": "mistral", "is_causal": False}, "sliding layers that are not causal"),
        ({"model_type": "gemma3"}, "needs a text_config"),
        (GEMMA3 | {"text_config": {"head_dim": "wide"}}, 'text_config.head_dim must be a whole number.*not "wide"'),
        ({"model_type": "gpt2", "n_head": 0}, "n_head must be a whole number"),
        ({"model_type": "gemma2", "query_pre_attn_scalar": 0}, "query_pre_attn_scalar must be a number above 0"),
        ({"model_type": "gemma2", "sliding_window": None}, "layer 0 is a sliding layer"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "1 entries for 2 layers"),
        ({"model_type": "qwen2", "layer_types": ["mamba", "mamba"]}, "no layer has attention"),
        ({"model_type": "llama4_text", "no_rope_layers": [1]}, "fewer than there are layers"),
        ({"model_type": "vit", "image_size": 8}, "smaller than patch_size"),
        ({"model_type": "vit", "image_size": [8, 0]}, "image_size must be"),
        ({"per_layer_config": {"0": {"head_dim": 8}}}, "their own sizes"),
        ({"num_attention_heads": True}, "num_attention_heads must be"),
        ({"num_key_value_heads": 5}, "5 KV heads do not divide 32 query heads"),
        ({"hidden_size": 8}, "more than its hidden size"),
        ({"hidden_size": "\ud800"}, "hidden_size must be"),
        ({"model_type": "gemma2", "query_pre_attn_scalar": 1e-320}, "scale must be finite"),
        ({"head_dim": 4096}, "limit of 1,024"),
        ({"num_hidden_layers": 10**9}, "past the limit"),
        ({"torch_dtype": "float64"}, "unknown dtype 'float64'"),
    ],
)
def test_configs_that_cannot_be_read(read, changes, message):
    with pytest.raises(InputError, match=message):
        read(LLAMA | changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ('{\n"a": 1,\n}', "not valid JSON.*line"),
        ("[" * 10**5, "not valid JSON"),
        ("[]", "object"),
    ],
    ids=["empty", "trailing-comma", "deep", "list"],
)
def test_files_that_are_not_configs(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_model(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_editors_and_scripts_save_them(tmp_path, encoding):
    values = LLAMA | {"num_key_value_heads": "4", "head_dim": 64.0, "time_step_limit": [0, math.inf]}
    (tmp_path / "mine.json").write_text(json.dumps(values, indent=2), encoding=encoding, newline="\r\n")
    model = read_model(tmp_path / "mine.json")
    assert (model.name, kinds(model)) == ("mine", ["2 full h=32/4,d=64,dtype=bf16,causal=br"])


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("128k", 2**17),
        (" 32 K", 2**15),
        ("1M", 2**20),
        ("1.5k", 1536),
        ("585", 585),
        ("131,072", 2**17),
        ("4_096", 4096),
    ],
)
def test_lengths(text, tokens):
    assert length(text) == tokens


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((text, "such as 4096") for text in ("", "k", "-1", "128kb", "1,5k", "32.000", "1e5")),
        ("0.3k", "not a whole number"),
        ("0", "between 1 and"),
        ("2m", "limit of 1,048,576"),
    ],
)
def test_bad_lengths(text, message):
    with pytest.raises(InputError, match=message):
        length(text)


def test_reading_imports_neither_torch_nor_transformers():
    script = "import sys; from attn_conformance.cases.models import *; read_model('gpt2'); print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "attn_conformance.cases.models" in modules and not modules & {"torch", "transformers"}


def test_the_docs_list_every_name_and_type():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    parts = {part for composite in COMPOSITES.values() for part in composite}
    names = [*(name.split("/")[1] for name in BUILT_IN), *(set(ARCHITECTURES) - parts), *COMPOSITES]
    assert [name for name in names if f"`{name}`" not in page] == []
