"""`watch`, on calls of `flex_attention`."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from attn_conformance import reference_attention, watch
from attn_conformance.cli import main
from attn_conformance.direct.flex_calls import is_flex

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
Q, K, V = torch.randn(3, 2, 4, 200, 16, generator=torch.Generator().manual_seed(0))
DOCUMENTS = torch.arange(200) // 150


def documents(b, h, i, j):
    return (DOCUMENTS[i] == DOCUMENTS[j]) & (j <= i + 8 * b)


def sloped(score, b, h, i, j):
    return score - (i - j).abs() / (4 + h)


BLOCKS = create_block_mask(documents, 2, None, 200, 200, "cpu")


def compiler(change=lambda out: out, graphs=None):
    """Stands for a compiler, and its kernel may be faulty where the eager one is not."""

    def backend(graph, inputs):
        if graphs is not None:
            graphs.append(graph)
        return lambda *tensors: [change(x) if x.shape == Q.shape else x for x in graph(*tensors)]

    return backend


def test_an_eager_call_is_judged_with_both_functions():
    with watch() as seen:
        flex_attention(Q, K[:1, :2], V[:1, :2], sloped, BLOCKS, scale=0.4, enable_gqa=True)
        torch.nn.functional.scaled_dot_product_attention(Q, K, V)
    assert seen.ok and len(seen) == 2 and "mask_mod=documents,score_mod=sloped" in seen[0].call
    assert "calls of flex_attention and scaled_dot_product_attention" in str(seen)


def test_a_call_under_autocast_is_judged_on_the_inputs_that_autocast_made():
    with watch() as seen, torch.autocast("cpu", torch.bfloat16):
        flex_attention(Q, K, V)
    assert seen.ok and "dtype=bf16" in seen[0].call


@pytest.mark.parametrize("whole_model", [False, True])
def test_a_compiled_call_is_judged_as_it_is_compiled(whole_model, tmp_path):
    def model(*tensors, **options):
        return flex_attention(*tensors, **options)

    graphs = []
    compiled = torch.compile(model if whole_model else flex_attention, backend=compiler(lambda out: out * 1.05, graphs))
    with watch(None if whole_model else compiled, save=tmp_path / "bad.safetensors") as seen:
        out = compiled(Q, K, V, score_mod=sloped, block_mask=BLOCKS)
        plain = flex_attention(Q, K, V, sloped, BLOCKS)
    assert [result.status for result in seen] == ["wrong", "right"] and len(graphs) == 1
    torch.testing.assert_close(out, plain * 1.05)
    (call,) = (node for node in graphs[0].graph.nodes if is_flex(node.target))
    assert [taken.args[1] for taken in call.users if taken.users] == [0]  # Inductor on the CPU has no other result
    assert main(["check", str(tmp_path / "bad.safetensors")]) == 1


def test_a_watched_function_is_judged_with_the_block_mask_that_it_is_given():
    def attend(q, k, v, score_mod=None, block_mask=None, heeded=True):
        mods = {"score_mod": score_mod, "mask_mod": block_mask.mask_mod if heeded else None}
        return reference_attention(*(x.transpose(1, 2) for x in (q, k, v)), **mods)[0].transpose(1, 2).float()

    def tokens_first(q, k, v, mask):
        return reference_attention(q, k, v, mask_mod=mask.mask_mod)[0].float()

    with watch(attend, ignore="heeded") as seen:
        attend(Q, K, V, sloped, BLOCKS)
        attend(Q, K, V, sloped, BLOCKS, heeded=False)
    assert [result.status for result in seen] == ["right", "wrong"]
    assert seen[1].verdicts["output"].diagnosis == "mask-mod-ignored"
    with watch(tokens_first) as seen:
        tokens_first(*(x.transpose(1, 2) for x in (Q, K, V)), BLOCKS)
    assert seen.ok


def test_a_call_whose_function_cannot_be_saved_says_so(tmp_path):
    compiled = torch.compile(flex_attention, backend=compiler(lambda out: out * 1.05))
    with watch(save=tmp_path / "bad.pt") as seen:
        compiled(Q, K, V, lambda score, b, h, i, j: score.tanh())
    assert "could not be saved: a score_mod is saved as a bias" in str(seen) and not (tmp_path / "bad.pt").exists()


def test_a_kernel_that_follows_the_lists_of_blocks_is_not_accused():
    first_block = torch.ones(1, 1, 2, dtype=torch.int32), torch.zeros(1, 1, 2, 2, dtype=torch.int32)
    only_lists = BlockMask.from_kv_blocks(*first_block, seq_lengths=(200, 200))
    stale = BlockMask.from_kv_blocks(*first_block, mask_mod=lambda b, h, i, j: j >= 0, seq_lengths=(200, 200))
    of_first_block = torch.nn.functional.scaled_dot_product_attention(Q, K[:, :, :128], V[:, :, :128])
    compiled = torch.compile(flex_attention, backend=compiler(lambda out: of_first_block))
    with watch() as seen:
        compiled(Q, K, V, block_mask=only_lists)
        compiled(Q, K, V, block_mask=stale)
    assert [result.status for result in seen] == ["right"] and not seen.ok
    assert "lists of blocks disagree with its mask_mod" in str(seen)
