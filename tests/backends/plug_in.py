"""A plug-in for each engine, whose backend is the Triton one with a fault planted in its metadata."""


def for_vllm():
    from vllm.forward_context import get_forward_context
    from vllm.v1.attention.backends import registry, triton_attn

    global ShortBackend, OneStepBackend

    class ShortBuilder(triton_attn.TritonAttentionMetadataBuilder):
        """Right until a request's last page holds a single key, which it then leaves out."""

        def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
            metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
            metadata.seq_lens = metadata.seq_lens - (metadata.seq_lens % self.block_size == 1).int()
            return metadata

    class ShortBackend(triton_attn.TritonAttentionBackend):
        get_builder_cls = staticmethod(lambda: ShortBuilder)

    class OneStepImpl(triton_attn.TritonAttentionImpl):
        """It is right, and writes to its cache only in `forward`, as the interface's default has it."""

        def forward(self, layer, query, key, value, kv_cache, attn_metadata, **more):
            slots = get_forward_context().slot_mapping[layer.layer_name]
            super().do_kv_cache_update(layer, key, value, kv_cache, slots)
            return super().forward(layer, query, key, value, kv_cache, attn_metadata, **more)

        do_kv_cache_update = None

    class OneStepBackend(triton_attn.TritonAttentionBackend):
        forward_includes_kv_cache_update = True
        get_impl_cls = staticmethod(lambda: OneStepImpl)

    registry.register_backend(registry.AttentionBackendEnum.CUSTOM, f"{__name__}.ShortBackend")
    registry.AttentionBackendEnum.register("ONE_STEP", f"{__name__}.OneStepBackend")


def for_sglang():
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    @register_attention_backend("custom")
    def create(runner):
        from sglang.srt.layers.attention.triton_backend import TritonAttnBackend

        class Shifted(TritonAttnBackend):
            """In prefill, each request's list of earlier keys starts with the last of another's."""

            def init_forward_metadata(self, forward_batch):
                super().init_forward_metadata(forward_batch)
                if forward_batch.forward_mode.is_extend():
                    self.forward_metadata.kv_indices = self.forward_metadata.kv_indices.roll(1)

        return Shifted(runner)


def judge(rows, cases):
    """In this process: a run would start another for each failure, and an engine takes ten seconds to import."""
    from attn_conformance.backends import discovery
    from attn_conformance.backends.call import Call
    from attn_conformance.cases import Case, tensors
    from attn_conformance.judge import judge_all
    from attn_conformance.measure.answer import Answer
    from attn_conformance.reports.clauses import Clause
    from attn_conformance.runner.describe import describe

    found = {row.name: row for source in discovery.REGISTRIES for row in discovery.load(source)}
    for row in map(found.__getitem__, rows):
        info = describe(row, "").info
        assert not info.absent and "interpreter" in info.warnings[-1], info
        for case in map(Case.parse, cases):
            assert not (row.capabilities.why_not(case) or row.declines(case))
            problem = tensors.build(case)
            call = Call(row, case, problem)
            call.attend()
            (findings,) = judge_all(problem, [Answer(call.results(), {}, {})], [Clause.OUTPUT])
            print("judged", row.name, case, findings[Clause.OUTPUT].outcome)


def print_scale_of_mla(scale):
    import torch

    from attn_conformance.backends.adapters.served.sglang_layer import server_arguments
    from attn_conformance.backends.adapters.served.sglang_rows import _USUAL_LATENT

    _, config = server_arguments(_USUAL_LATENT._replace(backend="triton", scale=scale), torch.device("cpu"))
    print("the model's config has a scale of", config.scaling)
