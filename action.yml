name: attn-conformance
description: Judges attention kernels against a float64 oracle, and fails when a change makes them worse.

# An input that is left empty falls back on [tool.attn-conformance] in pyproject.toml.
inputs:
  backend:
    description: Kernel files, backend names or globs, one a line.
    default: ""
  expectations:
    description: The expectations file. Its lock must be beside it.
    default: ""
  profile:
    description: smoke, gate, standard or deep. gate is made for pull requests, and the default is standard.
    default: ""
  model:
    description: A built-in model's name, a config.json or its folder, to run in place of a profile.
    default: ""
  tp:
    description: With a model, the number of tensor-parallel ranks.
    default: ""
  batch:
    description: With a model, the sequences in a full batch.
    default: ""
  context:
    description: With a model, the most tokens in a sequence, such as 128k.
    default: ""
  shard:
    description: Run part I of N, as I/N.
    default: ""
  strict:
    description: Whether a fixed deviation fails the job, true or false.
    default: "false"
  arguments:
    description: Further arguments of `attn-conformance run`, one a line.
    default: ""
  out:
    description: The folder for results.jsonl, index.html and junit.xml.
    default: attn-results
  working-directory:
    description: The folder to run in. Other paths are relative to it.
    default: "."
  python:
    description: The interpreter that can import your kernel.
    default: python

outputs:
  status:
    description: 0 if green, 1 if red, 2 if there is no verdict.
    value: ${{ steps.gate.outputs.status }}

runs:
  using: composite
  steps:
    - name: Install attn-conformance
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ATTN_PYTHON: ${{ inputs.python }}
      run: |
        "$ATTN_PYTHON" -m pip install "$GITHUB_ACTION_PATH"

    - name: Run the gate
      id: gate
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ATTN_PYTHON: ${{ inputs.python }}
        ATTN_BACKEND: ${{ inputs.backend }}
        ATTN_EXPECTATIONS: ${{ inputs.expectations }}
        ATTN_PROFILE: ${{ inputs.profile }}
        ATTN_MODEL: ${{ inputs.model }}
        ATTN_TP: ${{ inputs.tp }}
        ATTN_BATCH: ${{ inputs.batch }}
        ATTN_CONTEXT: ${{ inputs.context }}
        ATTN_SHARD: ${{ inputs.shard }}
        ATTN_STRICT: ${{ inputs.strict }}
        ATTN_ARGUMENTS: ${{ inputs.arguments }}
        ATTN_OUT: ${{ inputs.out }}
      run: |
        options=("--out=$ATTN_OUT" "--junit=$ATTN_OUT/junit.xml" "--summary=$GITHUB_STEP_SUMMARY")
        add() {
          while read -r value; do
            if [ -n "$value" ]; then options+=("$1$value"); fi
          done <<< "$2"
        }
        add --backend= "$ATTN_BACKEND"
        add --expectations= "$ATTN_EXPECTATIONS"
        add --profile= "$ATTN_PROFILE"
        add --model= "$ATTN_MODEL"
        add --tp= "$ATTN_TP"
        add --batch= "$ATTN_BATCH"
        add --context= "$ATTN_CONTEXT"
        add --shard= "$ATTN_SHARD"
        add "" "$ATTN_ARGUMENTS"
        case "$ATTN_STRICT" in
          true) options+=(--strict) ;;
          false | "") ;;
          *) echo "attn-conformance: strict takes true or false" >&2; exit 2 ;;
        esac
        status=0
        "$ATTN_PYTHON" -m attn_conformance run "${options[@]}" || status=$?
        echo "status=$status" >> "$GITHUB_OUTPUT"
        exit "$status"
