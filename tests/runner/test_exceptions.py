"""What a kernel's exception becomes in the results and on the terminal."""

CASE = "q=3,kv=5,h=2,d=16,dtype=fp32"


def test_a_compilers_log_keeps_its_cause_and_loses_its_colours(judge_cases, write_kernel):
    body = r"""
    log = "nvcc -I/usr/include " * 400 + "\n\x1b[01;31mk.cu(9): error: no tile of 3\x1b[0m\n" + "note: here\n" * 400
    raise RuntimeError(log + "ninja: build stopped")
    """
    finished = judge_cases(write_kernel(body), [CASE])
    (verdict,) = (each for each in finished.run.verdicts if each.outcome == "raised")
    for text in (verdict.message, finished.printed):
        assert "k.cu(9): error: no tile of 3 note" in text and "build stopped" in text
        assert "\x1b" not in text and "[0m" not in text


def test_an_exception_that_wraps_another_tells_of_it(judge_cases, write_kernel):
    finished = judge_cases(write_kernel('raise RuntimeError("at 12:4") from ValueError("no power of 2")'), [CASE])
    assert "RuntimeError: at 12:4; caused by ValueError: no power of 2 (at mine.py" in finished.printed
