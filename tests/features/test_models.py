"""`--model` asks for these features where a config or a flag calls for them."""

import json

import pytest

from attn_conformance.cases.models import read_model
from attn_conformance.cases.models.workload import Workload

FP8_CACHES = [{"kv_cache_scheme": {"type": "float", "num_bits": 8}}, {"kv_cache_quant_algo": "FP8"}]


@pytest.fixture
def read(tmp_path):
    def read(**values):
        (tmp_path / "config.json").write_text(json.dumps({"dtype": "bfloat16", **values}))
        return read_model(tmp_path)

    return read


def formats(workload, phase):
    return {(case.fp8, case.e5m2) for case in workload.cases([phase])}


@pytest.mark.parametrize(("word", "e5m2"), [("fp8", False), (" FP8_E4M3", False), ("torch.float8_e5m2", True)])
def test_an_fp8_cache_is_served_from_and_not_trained_on(word, e5m2):
    workload = Workload.of(read_model("DeepSeek-V3", tp=8), kv_dtype=word)
    for phase in ("latent/decode", "full/prefill", "edges"):
        assert formats(workload, phase) == {("kv", e5m2), ("qkv", e5m2)}
    assert formats(workload, "training") == {(False, False)}


@pytest.mark.parametrize("quantization", FP8_CACHES)
def test_a_config_can_ask_for_an_fp8_cache_and_the_flag_overrides_it(read, quantization):
    model = read(model_type="llama", quantization_config=quantization)
    assert not model.not_covered and ("kv", False) in formats(Workload.of(model), "decode")
    assert formats(Workload.of(model, kv_dtype="model"), "decode") == {(False, False)}


@pytest.mark.parametrize(
    ("name", "options", "said"),
    [
        ("BERT", {"kv_dtype": "fp8"}, "no KV cache"),
        ("GPT-2", {"kv_dtype": "fp8", "dtypes": ["fp32"]}, "not with fp32"),
        ("GPT-2", {"kv_dtype": "int3"}, "kv-dtype 'int3'"),
    ],
)
def test_a_cache_that_cannot_be_is_refused(name, options, said):
    with pytest.raises(ValueError, match=said):
        Workload.of(read_model(name), **options)


def test_sparse_mla_decodes_from_lists_of_keys(read):
    workload = Workload.of(read(model_type="deepseek_v32", index_topk=4096))
    assert workload.context > 4096
    assert {(case.topk, case.causal, case.latent) for case in workload.cases(["latent"])} == {(4096, False, True)}


def test_training_has_the_configs_dropout_and_the_gradient_of_sinks(read):
    bert = Workload.of(read(model_type="bert", attention_probs_dropout_prob=0.1))
    assert {family for case, family in bert.cases().items() if case.dropout == 0.1} == {"full/training"}
    assert any(case.learned == "sinks" for case in Workload.of(read_model("gpt-oss-20b")).cases(["training"]))
