"""Model types that the table lacks, read by tracing on the meta device."""

import json

import pytest

from attn_conformance.cases.models import read_model, reader
from attn_conformance.cases.models.architectures import ARCHITECTURES
from attn_conformance.cases.user_input import InputError

pytest.importorskip("transformers")
tracing = pytest.importorskip("attn_conformance.cases.models.tracing")

TWO = {"num_hidden_layers": 2, "dtype": "bfloat16"}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture
def read(tmp_path):
    def from_file(values, tp=1):
        (tmp_path / "config.json").write_text(json.dumps(TWO | values))
        return read_model(tmp_path, tp)

    return from_file


@pytest.mark.parametrize(
    "values",
    [
        {"model_type": "gemma2"},
        {"model_type": "gpt_oss"},
        {"model_type": "llama4_text", "no_rope_layers": [1, 0]},
        {"model_type": "deepseek_v3", "first_k_dense_replace": 1},
        {"model_type": "deepseek_v32"},
        {"model_type": "modernbert"},
    ],
    ids=lambda values: values["model_type"],
)
def test_tracing_agrees_with_the_table(read, values):
    from_table = read(values)
    traced = tracing.trace(TWO | values, "bf16", 1)
    assert (traced.layers, traced.context) == (from_table.layers, from_table.context)


def test_layers_with_their_own_sizes_at_two_ranks(read):
    assert "gemma4_text" not in ARCHITECTURES
    model = read({"model_type": "gemma4", "text_config": TWO | MIXED, "vision_config": {"hidden_size": 8}}, tp=2)
    assert [(layer.name, layer.terms) for layer in model.layers] == [
        ("sliding", "h=4/2,d=256,dtype=bf16,causal=br,window=511:,scale=1"),
        ("full", "h=4/2,d=512,dtype=bf16,causal=br,scale=1"),
    ]
    assert model.not_covered == ("the part of the model in vision_config",)


def test_the_other_layers_of_a_hybrid_are_named(read):
    model = read({"model_type": "lfm2", "layer_types": ["conv", "full_attention"]})
    assert model.layers[0].count == 1 and model.not_covered == ("1 of the 2 layers, which call no attention function",)


def test_a_decoder_of_speech_has_the_context_of_its_text(read):
    assert read({"model_type": "whisper"}).context == 448


def test_an_infinity_as_transformers_saves_it(read):
    model = read({"model_type": "falcon_h1", "time_step_limit": [0.0, {"__float__": "Infinity"}]})
    assert [layer.terms for layer in model.layers] == ["h=32/8,d=128,dtype=bf16,causal=br"]


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"model_type": "doge"}, "layers that make a mask or a bias of their own"),
        ({"model_type": "bloom", "n_layer": 1}, "none of its layers calls transformers' attention interface"),
        ({"model_type": "helium", "num_attention_heads": "many"}, "could not run it.*num_attention_heads"),
        ({"model_type": "helium", "num_hidden_layers": 10**6}, "past the limit of 1,024"),
    ],
)
def test_what_cannot_be_traced_says_why(read, values, said):
    with pytest.raises(InputError, match=said):
        read(values)


def test_code_that_a_config_names_is_not_run(read, tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit")
    model = read({"model_type": "helium", "auto_map": {"AutoModelForCausalLM": "own.Model"}})
    assert model.layers[0].heads == 20 and "auto_map" in model.not_covered[0]


def test_without_transformers_the_error_says_to_install_it(read, monkeypatch):
    monkeypatch.setattr(reader, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="'helium' cannot be read; pip install transformers"):
        read({"model_type": "helium"})
