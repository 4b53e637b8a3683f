name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"  # Mondays: every case, and whatever new releases have broken.
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    env:
      SCOPE: ${{ (github.event_name == 'schedule' || github.event_name == 'workflow_dispatch') && '--all' || '' }}
    timeout-minutes: ${{ (github.event_name == 'schedule' || github.event_name == 'workflow_dispatch') && 240 || 90 }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Two CUDA builds of PyTorch need more disk than the runner has free.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: sudo PYTHON="$(command -v python)" bash .ci/run ${SCOPE:+"$SCOPE"}
