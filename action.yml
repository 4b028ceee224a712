name: gpubench
description: Rent a GPU, compare a pull request with its base on one pod, and post the table, the verdict and the cost.
branding: { icon: cpu, color: blue }

inputs:
  stacks:
    description: The cards, separated by commas, such as rtx4090.
    required: true
  pack:
    description: A pack's folder, or a file of ops.
  suite:
    description: A suite's name or file, in place of a pack.
  against:
    description: The commit to compare with. By default a pull request's base, or the commit before a push.
  fail-if-slower:
    description: Such as 3%. The job fails if a figure is slower than that, or if that is undecided.
  budget:
    description: The most to spend, in USD. By default each stack's own.
  arguments:
    description: More flags for `gpubench run`, quoted as for a shell, which expands nothing in them.
  runpod-api-key:
    description: From a secret.
  vast-api-key:
    description: From a secret.
  github-token:
    description: For the comment, which needs `pull-requests` to be writable. If it is empty, no comment is made.
    default: ${{ github.token }}
  working-directory:
    description: Where to run, inside the checkout.
    default: "."

outputs:
  status:
    description: The exit status of `gpubench run`. Empty if nothing was run.
    value: ${{ steps.measure.outputs.status }}
  folder:
    description: The folder of report.html, summary.md and the files for Bencher and github-action-benchmark.
    value: ${{ steps.publish.outputs.folder }}

# Inputs reach the steps as variables and never as script, and each secret goes only to the steps that use it.
runs:
  using: composite
  steps:
    - id: begin
      name: Refuse a fork's code
      shell: bash
      env:
        HEAD_REPOSITORY: ${{ github.event.pull_request.head.repo.full_name }}
      run: |
        case "$GITHUB_EVENT_NAME" in
          push | schedule | workflow_dispatch) ;;
          pull_request)
            if [ "$HEAD_REPOSITORY" != "$GITHUB_REPOSITORY" ]; then
              echo "gpubench measured nothing: this pull request is from a fork, whose code gets no key." | tee -a "$GITHUB_STEP_SUMMARY"
              exit 0
            fi ;;
          *)
            echo "::error::gpubench does not run on $GITHUB_EVENT_NAME, where a fork's code could meet a key. Use pull_request."
            exit 1 ;;
        esac
        echo "job=$(mktemp -d "$RUNNER_TEMP/gpubench-XXXXXX")" >>"$GITHUB_OUTPUT"

    - id: install
      name: Install gpubench
      if: steps.begin.outputs.job
      shell: bash
      env:
        JOB: ${{ steps.begin.outputs.job }}
      run: |
        cd "$GITHUB_ACTION_PATH"
        python3 -I -m venv "$JOB/venv"
        "$JOB/venv/bin/pip" install --quiet --disable-pip-version-check --constraint constraints.txt uv
        "$JOB/venv/bin/uv" pip install --quiet --python "$JOB/venv" --constraint constraints.txt .
        echo "python=$JOB/venv/bin/python" >>"$GITHUB_OUTPUT"

    - id: measure
      name: Rent, measure and compare
      if: steps.install.outputs.python
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        JOB: ${{ steps.begin.outputs.job }}
        PYTHON: ${{ steps.install.outputs.python }}
        INPUT_STACKS: ${{ inputs.stacks }}
        INPUT_PACK: ${{ inputs.pack }}
        INPUT_SUITE: ${{ inputs.suite }}
        INPUT_AGAINST: ${{ inputs.against }}
        INPUT_FAIL_IF_SLOWER: ${{ inputs.fail-if-slower }}
        INPUT_BUDGET: ${{ inputs.budget }}
        INPUT_ARGUMENTS: ${{ inputs.arguments }}
        INPUT_RUNPOD_API_KEY: ${{ inputs.runpod-api-key }}
        INPUT_VAST_API_KEY: ${{ inputs.vast-api-key }}
      run: exec "$PYTHON" -I -m gpubench.bench.action measure

    - id: end
      name: End this job's pods, and any past their deadline
      if: always() && steps.install.outputs.python
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        JOB: ${{ steps.begin.outputs.job }}
        PYTHON: ${{ steps.install.outputs.python }}
        INPUT_RUNPOD_API_KEY: ${{ inputs.runpod-api-key }}
        INPUT_VAST_API_KEY: ${{ inputs.vast-api-key }}
      run: exec "$PYTHON" -I -m gpubench.bench.action end

    - id: publish
      name: Write the report, the summary and the comment
      if: always() && steps.install.outputs.python
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        JOB: ${{ steps.begin.outputs.job }}
        PYTHON: ${{ steps.install.outputs.python }}
        INPUT_GITHUB_TOKEN: ${{ inputs.github-token }}
      run: exec "$PYTHON" -I -m gpubench.bench.action publish

    - name: Keep the report
      if: always() && steps.publish.outputs.folder
      uses: actions/upload-artifact@v4
      with:
        name: ${{ steps.publish.outputs.artifact }}
        path: ${{ steps.publish.outputs.folder }}
