"""A candidate cannot decline its way to green inside a domain that its caller states."""

import pytest

from attn_conformance import Extension, Unsupported, check_kernel, kernel, reference_attention

SHORT = "q=5,kv=9,h=2,d=32,dtype=fp32"
LONG = "q=5,kv=70,h=2,d=32,dtype=fp32"
ODD = "q=5,kv=9,h=2,d=40,dtype=fp32"


def right(q, k, v):
    return reference_attention(q, k, v)[0].to(q.dtype)


def raises_unsupported(q, k, v):
    if k.shape[1] > 64:
        raise Unsupported("too long")
    return right(q, k, v)


@kernel(declines=lambda case: max(case.kv) > 64 and "too long")
def declines(q, k, v):
    return right(q, k, v)


@kernel(max_length=64)
def narrows(q, k, v):
    return right(q, k, v)


@kernel(refuses=lambda error: True)
def refuses(q, k, v):
    if k.shape[1] > 64:
        raise ValueError("too long")
    return right(q, k, v)


def usual_head_dims(q, k, v):
    if q.shape[-1] == 40:
        raise ValueError("head dim 40")
    return right(q, k, v)


@pytest.mark.parametrize("candidate", [raises_unsupported, declines, narrows, refuses])
def test_declining_fails_only_inside_a_stated_domain(candidate):
    assert check_kernel(candidate, cases=[SHORT, LONG], layout="bshd").ok
    (cause,) = check_kernel(candidate, cases=[SHORT, LONG], dtypes="fp32").causes
    assert cause.case == LONG and "inside the stated domain" in cause.reason
    assert check_kernel(candidate, cases=[SHORT, LONG], dtypes="fp32", max_length=64).ok


def test_cases_are_not_fitted_to_what_the_kernel_declines():
    result = check_kernel(raises_unsupported, "smoke", fail_fast=True, dtypes="fp32", head_dims=32)
    assert result.exit_status == 1 and "too long" in result.reason


def test_a_kernel_cannot_plead_that_it_would_not_fit():
    wrong = kernel(lambda q, k, v: 2 * right(q, k, v), scratch_bytes=lambda case: 2**60 * (max(case.kv) > 64))
    assert LONG in check_kernel(wrong, cases=[SHORT, LONG], dtypes="fp32").causes[0].cases


def test_a_kernel_cannot_put_an_extension_of_its_own_in_place_of_the_task():
    def first_key(case, rng):
        return Extension({"keys": 1}, mask_mod=lambda b, h, i, j: j == 0)

    @kernel(extensions=[first_key])
    def attend(q, k, v, *, keys):
        return right(q, k[:, :keys], v[:, :keys])

    cases = [SHORT, f"{SHORT},extension=first_key"]
    assert "inside the stated domain: runs only with an ext" in check_kernel(attend, cases=cases, dtypes="fp32").reason
    assert check_kernel(attend, cases=cases, dtypes="fp32", extensions=[first_key]).ok


def test_the_callers_own_refusals_stand():
    assert check_kernel(refuses, cases=[SHORT, LONG], refuses=lambda error: "too long" in str(error)).ok


def test_an_optional_head_dim_is_required_once_it_is_listed():
    assert check_kernel(usual_head_dims, cases=[SHORT, ODD], dtypes="fp32").ok
    assert "head dim 40" in check_kernel(usual_head_dims, cases=[SHORT, ODD], head_dims=(32, 40)).reason


def test_a_keyword_or_an_lse_that_was_asked_for_cannot_be_left_out():
    assert "takes no causal" in check_kernel(right, cases=[SHORT, f"{SHORT},causal=br"], keywords="causal").reason
    assert "no LSE" in check_kernel(right, cases=SHORT, lse=True).reason


def test_nor_can_the_backward_pass():
    @kernel(backward=lambda case: False)
    def forward_only(q, k, v):
        out = right(q, k, v)

        def decline(gradient):
            raise Unsupported("no backward")

        if out.requires_grad:
            out.register_hook(decline)
        return out

    assert "no backward" in check_kernel(forward_only, cases=SHORT, backward=True).reason
    assert not check_kernel(lambda q, k, v: right(q, k, v).detach(), cases=SHORT, backward=True).ok


def test_a_file_is_held_to_it_too(tmp_path):
    file = tmp_path / "short.py"
    file.write_text(
        "from attn_conformance import kernel, reference_attention\n"
        "kernel(lambda q, k, v: reference_attention(q, k, v)[0].float(), name='short', max_length=64)\n"
    )
    assert check_kernel(file, cases=[SHORT, LONG]).ok
    assert "takes no length over 64" in check_kernel(file, cases=[SHORT, LONG], dtypes="fp32").reason
