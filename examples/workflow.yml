# Copy to .github/workflows/attention.yml, and replace OWNER and COMMIT with those of your copy of attn-conformance.
name: attention

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  conformance:
    runs-on: ubuntu-latest # a GPU kernel needs a runner with a GPU
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      # First, so that the action finds your build of torch and keeps it.
      - name: Install the kernel
        run: python -m pip install -e .
      - uses: OWNER/attn-conformance@COMMIT
        with:
          backend: attn_kernel.py
          expectations: expectations.toml
          profile: gate # for nights and releases use standard, once you have accepted that too
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: attn-results
          path: attn-results
