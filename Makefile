PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test bench gpu browser

demo: $(VENV)/.has-demo
	$(BIN)/mia-eval demo

# Some tests compare bits, which only a CPU repeats. `make gpu` has those for a GPU.
test: $(VENV)/.has-dev browser
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

bench: $(VENV)/.has-dev
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.parts

# It installs and downloads nothing, so PYTHON must have the extra dev.
gpu:
	$(PYTHON) -c "import torch; print(torch.cuda.get_device_name())"
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest tests/test_devices.py
	HF_HUB_OFFLINE=1 $(PYTHON) -m benchmarks.speed --device cuda

# The report's tests open it in Chromium: the system's if there is one, and otherwise Debian's or Playwright's.
browser: $(VENV)/.has-dev
	@{ command -v chromium || command -v chromium-browser || command -v google-chrome; } >/dev/null || { \
		if [ "$$(id -u)" = 0 ] && [ -f /etc/debian_version ] && ! grep -qi ubuntu /etc/os-release; \
		then apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends chromium; \
		else $(BIN)/playwright install chromium; fi; }

$(VENV)/.has-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
