# Add these steps to .buildkite/pipeline.yml, and a nightly schedule to the pipeline. The agent
# needs Python 3.11 or newer, and KVCONFORM_SOURCE set to where pip gets kvconform from, such as
# git+https://HOST/OWNER/kvconform@COMMIT. Add your connector's own requirements to each step.
steps:
  - label: "kvconform: fail only on what the change breaks"
    # Also before there is a pull request, since Buildkite does not build one commit twice.
    if: build.branch != pipeline.default_branch && build.source != "schedule"
    timeout_in_minutes: 30
    command:
      - python3 -m venv .kvconform-venv
      - .kvconform-venv/bin/pip install torch --index-url https://download.pytorch.org/whl/cpu
      - .kvconform-venv/bin/pip install "$$KVCONFORM_SOURCE"
      - git fetch origin "$${BUILDKITE_PULL_REQUEST_BASE_BRANCH:-$$BUILDKITE_PIPELINE_DEFAULT_BRANCH}"
      - mkdir kvconform-base
      - git archive "$$(git merge-base HEAD FETCH_HEAD)" | tar -x -C kvconform-base
      - >-
        .kvconform-venv/bin/kvconform run -n auto
        --seed 0 --examples 400 --against kvconform-base
    artifact_paths: ["kvconform-out/**/*"]

  - label: "kvconform: a deep search on the newest vLLM"
    if: build.source == "schedule"
    timeout_in_minutes: 90
    command:
      - python3 -m venv .kvconform-venv
      - .kvconform-venv/bin/pip install torch --index-url https://download.pytorch.org/whl/cpu
      - .kvconform-venv/bin/pip install "$$KVCONFORM_SOURCE"
      - >-
        .kvconform-venv/bin/kvconform run -n auto
        --corpus "$$HOME/.cache/kvconform/corpus"
        --seed "$$BUILDKITE_BUILD_NUMBER" --seconds 2400 --vllm latest
    artifact_paths: ["kvconform-out/**/*"]
