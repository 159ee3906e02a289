"""The masks and score modifiers that attention-gym publishes, at one length, each with a slip in it."""

import torch
from attn_gym import masks, mods
from attn_gym.masks.document_mask import length_to_offsets

B, H, S, D = 2, 2, 256, 64

# Without a rule, eager FlexAttention calls attention-gym's operator once for each score.
torch.library.register_vmap("approx::tanh", lambda info, dims, x: (torch.ops.approx.tanh(x), dims[0]))


def _mask_mods(device):
    generator = torch.Generator().manual_seed(0)
    offsets = length_to_offsets([3, 100, 25, 128], device)
    parents = [0, *(max(0, node - 1) // 2 for node in range(1, S))]
    intervals = torch.tensor([[0, 50], [50, 70], [100, 200], [200, 256]], device=device)
    tiles = torch.rand(B, H, 4, 4, generator=generator).topk(2).indices.to(device)
    prefixes = length_to_offsets([60, 50, 46, 40, 60], device), torch.tensor([0, 0, 0, 3, 3], device=device)
    return {
        "batchify": masks.batchify_mask_mod(masks.causal_mask, 100),
        "block-diffusion": masks.generate_block_diffusion_mask(S // 2, 16),
        "causal": masks.causal_mask,
        "dilated": masks.generate_dilated_sliding_window(48, 4),
        "documents": masks.generate_doc_mask_mod(masks.causal_mask, offsets),
        "packed-documents": masks.generate_packed_causal_doc_mask_mod(offsets),
        "flamingo": masks.generate_vision_cross_attention_mask_mod(intervals, S // 4),
        "global-window": masks.generate_global_sliding_window(20, torch.arange(S, device=device) % 90 == 7),
        "jetspec-tree": masks.generate_jetspec_tree_causal_mask_mod(
            0, masks.build_tree_ancestor_matrix(parents, device)
        ),
        "jetspec-training": masks.generate_jetspec_training_mask_mod(32, 16),
        "natten": masks.generate_natten(16, 16, 5, 7),
        "tiled-natten": masks.generate_tiled_natten(16, 16, 5, 5, 8, 8),
        "morton-natten": masks.generate_morton_natten(16, 16, 5, 5),
        "prefix-lm": masks.generate_prefix_lm_mask(77),
        "shared-prefix": masks.generate_shared_prefix_mask_mod(*prefixes),
        "sliding-window": masks.generate_sliding_window(40),
        "sta-2d": masks.generate_sta_mask_mod_2d((16, 16), (12, 12), (4, 4)),
        "sta-3d": masks.generate_sta_mask_mod_3d((4, 8, 8), (2, 4, 4), (2, 4, 4)),
        "svg-spatial": masks.generate_spatial_head_mask_mod(16, 4, 60, 1, False, 16),
        "svg-temporal": masks.generate_temporal_head_mask_mod(16, 4, 60, 1),
        "vsa": masks.generate_vsa_mask_mod(tiles, 64),
    }


def _score_mods(device, dtype):
    generator = torch.Generator().manual_seed(1)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    def below(limit, *shape):
        return torch.randint(limit, shape, generator=generator, dtype=torch.int32).to(device)

    q_rope = noise(B, H, S, 8)
    k_rope = noise(B, 1, S, 8)

    def unrolled_rope(score, b, h, i, j):
        return score + 0.25 * sum(q_rope[b, h, i, n] * k_rope[b, 0, j, n] for n in range(8))

    return {
        "activation": mods.generate_activation_score_mod(),
        "relu-activation": mods.generate_activation_score_mod(torch.relu),
        "alibi": mods.generate_alibi_bias(H),
        "graphormer-spatial": mods.generate_graphormer_spatial_bias(noise(H, 8), below(8, B, S, S)),
        "graphormer-edge": mods.generate_graphormer_edge_bias(noise(H, 3, 8), below(8, B, S, S, 3), below(4, B, S, S)),
        "mla-rope": mods.generate_mla_rope_score_mod(q_rope, k_rope, H, 0.25),
        "mla-rope-unrolled": unrolled_rope,  # ours, because Inductor cannot lower the dot product in theirs
        "sandwich": mods.generate_sandwich_bias(H, S, device=device),
        "softcap": mods.generate_tanh_softcap(3),
        "approximate-softcap": mods.generate_tanh_softcap(3, approx=True),
    }


def variants(device="cpu", dtype=torch.float32):
    """By name: the keyword, the function, and the function with a slip."""
    found = {}
    for name, mod in _mask_mods(device).items():
        found[name] = "mask_mod", mod, lambda b, h, i, j, mod=mod: mod(b, h, i, (j + 1).clamp(max=S - 1))
    for name, mod in _score_mods(device, dtype).items():
        found[name] = "score_mod", mod, lambda s, b, h, i, j, mod=mod: mod(s, b, h, i, j) * 1.1
    return found


def attend(flex_attention, keyword, function, *, device, dtype):
    """The arguments of `check_attention` for one call of FlexAttention, forward and backward."""
    from torch.nn.attention.flex_attention import create_block_mask

    generator = torch.Generator().manual_seed(2)
    q, k, v, dout = torch.randn(4, B, H, S, D, generator=generator).to(device, dtype)
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    if keyword == "mask_mod":
        options = {"block_mask": create_block_mask(function, B, H, S, S, device)}
    else:
        options = {"score_mod": function}
    out, lse = flex_attention(*leaves, **options, return_lse=True)
    grads = torch.autograd.grad(out, leaves, dout)
    return {"out": out, "q": q, "k": k, "v": v, "lse": lse, "dout": dout, "grads": grads, "layout": "bhsd"}
