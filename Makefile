# make demo [PRESET=name] | test | test-slow | lint | msrc [MSRC=path] | voc VOC=path | bench [MSRC=path]
PYTHON ?= python3
VENV ?= .venv
RUN ?= runs/msrc
MSRC ?= data/msrc21
# The paper draws its own split of VOC 2010. Other years use the devkit's.
VOC_CONFIG ?= configs/voc$(findstring 2010,$(VOC)).toml
PRESET ?=
PRESETS ?= paper default deep
# Extra options for `segcrf init`, for every stage, and for the download.
INIT ?=
FLAGS ?=
DOWNLOAD ?=

BIN := $(VENV)/bin
# uv provides the interpreter that .python-version names. Where it is not on PATH, it is installed inside $(VENV).
UV := $(or $(shell command -v uv),$(VENV)/uv/bin/uv)
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --editable
SEGCRF := $(BIN)/segcrf
STAGES := extract codebook superpixels train-boost learn-dissim fit-weights infer evaluate

.PHONY: demo test test-slow lint msrc voc bench download init report $(STAGES)

demo: $(VENV)/.installed $(if $(filter deep,$(PRESET)),$(VENV)/.installed-deep)
	$(SEGCRF) demo runs/demo$(if $(PRESET),-$(PRESET) --preset $(PRESET))

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile -m "not slow"

test-slow: $(VENV)/.installed-dev $(VENV)/.installed-cluster
	$(BIN)/pytest -m slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

msrc: report

voc: $(VENV)/.installed
	$(if $(VOC),,$(error VOC is not set. Run: make voc VOC=path/to/VOC2007))
	$(SEGCRF) run "$(VOC)" runs/voc --preset paper --config $(VOC_CONFIG) $(INIT) $(FLAGS)

# The linear probe runs in torch.
bench: download $(VENV)/.installed-bench $(VENV)/.installed-torch
	$(BIN)/python scripts/bench_commands.py "$(MSRC)" --presets $(PRESETS)
	$(BIN)/python scripts/bench_calls.py $(PRESETS:%=runs/bench/%)
	$(BIN)/python scripts/bench_jobs.py $(PRESETS:%=runs/bench/%)
	$(BIN)/python scripts/bench_crf.py "$(MSRC)"

download: $(VENV)/.installed
ifeq ($(origin MSRC),file)
	$(BIN)/python scripts/download_msrc.py "$(MSRC)" $(DOWNLOAD)
endif

# Each stage always runs, and segcrf's fingerprints decide what is left to do.
init: download
	$(SEGCRF) init "$(MSRC)" "$(RUN)" --preset paper $(INIT) $(FLAGS)

extract superpixels: init
codebook: extract
train-boost learn-dissim: codebook superpixels
fit-weights: train-boost learn-dissim
infer: fit-weights
evaluate: infer
report: evaluate
$(STAGES) report:
	$(SEGCRF) $@ "$(RUN)" $(FLAGS)

$(VENV)/uv/bin/uv:
	$(PYTHON) -m venv $(VENV)/uv
	$(VENV)/uv/bin/pip install --quiet uv

$(VENV)/.installed: pyproject.toml .python-version | $(UV)
	$(UV) venv --quiet --allow-existing $(VENV)
	$(INSTALL) .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(INSTALL) ".[$*]"
	touch $@
