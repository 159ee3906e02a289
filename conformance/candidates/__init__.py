"""`check_kernel`: a verdict on a kernel from Python. The kernel that is handed in is the *candidate*.

    the caller's process      the host, kept between calls        forked anew for each candidate
    checks ─▶ parcel ───────▶ checking: plan, session, gate ────▶ workers: parcel ─▶ declaring ─▶ the kernel
    result ◀─────────────────┘        └▶ judges, which keep problems and references

A candidate runs only in processes that end with its check, so it can spoil nothing for the next.
"""
