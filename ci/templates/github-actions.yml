# Save as .github/workflows/kvconform.yml, beside a kvconform.toml at the root of the repository.
# Fill in KVCONFORM_SOURCE below.
name: kvconform

on:
  pull_request:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  # Where pip gets kvconform from. It stands here because a pull request from a fork gets no
  # repository variables.
  KVCONFORM_SOURCE: git+https://HOST/OWNER/kvconform@COMMIT

jobs:
  kvconform:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - uses: actions/cache@v6
        with:
          path: ~/.cache/kvconform
          key: kvconform-${{ hashFiles('kvconform.toml') }}
      - name: Install
        # Add your connector's own requirements here.
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "$KVCONFORM_SOURCE"

      - name: The code before the change
        if: github.event_name == 'pull_request'
        # HEAD merges the pull request into its base branch, whose tip is the first parent.
        run: git worktree add --detach kvconform-base 'HEAD^1'
      - name: Fail only on what the pull request breaks
        if: github.event_name == 'pull_request'
        run: kvconform run -n auto --seed 0 --examples 400 --against kvconform-base

      - name: The cases that earlier nights have kept
        if: github.event_name != 'pull_request'
        uses: actions/cache/restore@v6
        with:
          path: kvconform-corpus
          key: kvconform-corpus-${{ github.run_id }}
          restore-keys: kvconform-corpus-
      - name: A deep search on the newest vLLM
        if: github.event_name != 'pull_request'
        run: >-
          kvconform run -n auto --corpus kvconform-corpus
          --seed "$GITHUB_RUN_NUMBER" --seconds 2400 --vllm latest
      - uses: actions/cache/save@v6
        if: always() && github.event_name != 'pull_request'
        with:
          path: kvconform-corpus
          key: kvconform-corpus-${{ github.run_id }}

      - name: Summary
        if: always() && hashFiles('kvconform-out/summary.md') != ''
        run: cat kvconform-out/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: kvconform
          path: kvconform-out
