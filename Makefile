# Each target sets up a private environment in .venv first. To choose the torch build, pass pip's arguments:
#   make demo TORCH="torch --index-url https://download.pytorch.org/whl/cpu"
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
ENGINE := $(VENV)/.engine
TOOLS := $(VENV)/.tools
WHEELS := .cache/wheels/.complete
REQUIREMENTS := PCASynth/pca_synth/requirements.txt

# With SLICER=/path/to/Slicer, test-slicer and benchmark run in that application, on Linux, instead of the harness.
SLICER_OPTIONS := --no-splash --additional-module-paths \
	$(foreach name,PCASynth PCASynthTrain PCASynthSegment,"$(CURDIR)/$(name)")
ifdef SLICER
SLICER_PACKAGES := .cache/slicer-packages
SLICER_PYTHON = rm -rf build/slicer-home && XDG_CONFIG_HOME="$(CURDIR)/build/slicer-home" \
	XDG_DATA_HOME="$(CURDIR)/build/slicer-home" PCASYNTH_TEST_SLICER="$(SLICER)" \
	PCASYNTH_TEST_PYTHON="$(abspath $(BIN))/python" PCASYNTH_TEST_PACKAGES="$(abspath $(SLICER_PACKAGES))" \
	"$(SLICER)" $(SLICER_OPTIONS) --python-script "$(CURDIR)/Testing/real_slicer/run_module.py" --
else
SLICER_PYTHON = PYTHONPATH="Testing$${PYTHONPATH:+:$$PYTHONPATH}" $(BIN)/python -m
PRELOAD_ENGINE = preloaded_engine $(BIN)/python -m
endif

.PHONY: demo tools test test-engine test-slicer test-real-slicer test-container test-apptainer test-slurm test-dicom-node test-gpu lint benchmark clean

demo: $(ENGINE)
	$(BIN)/pcasynth demo

tools: $(TOOLS)

# One thread a process: two processes then use two cores better than one with two threads.
test test-engine test-slicer test-container test-slurm test-dicom-node: export OMP_NUM_THREADS = 1

# The tests start hundreds of Python processes, each of which would compile the engine's source again.
unexport PYTHONDONTWRITEBYTECODE

test: $(TOOLS) $(WHEELS)
	$(MAKE) --jobs 2 --output-sync test-engine test-slicer

test-engine: $(TOOLS)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder Testing/engine Testing/gpu

test-slicer: $(TOOLS) $(WHEELS) $(SLICER_PACKAGES)
	$(SLICER_PYTHON) $(PRELOAD_ENGINE) pytest Testing/extension $(PYTEST_OPTIONS)

# These four need root, and the Debian packages that .ci/run lists. The second also needs Apptainer.
test-container: $(TOOLS) $(WHEELS)
	$(BIN)/pytest Testing/services/test_podman.py

test-apptainer: $(TOOLS) $(WHEELS)
	$(BIN)/pytest Testing/services/test_apptainer.py

test-slurm: $(TOOLS)
	$(BIN)/pytest Testing/services/test_slurm.py

# In a network namespace with only loopback, because Orthanc and storescp listen on every interface.
test-dicom-node: $(TOOLS)
	unshare --net sh -c 'ip link set lo up && $(BIN)/pytest Testing/services/test_dicom_node.py'

# make test-real-slicer SLICER=/path/to/Slicer: the self-tests and a batch run. Without a display, use xvfb-run.
IN_SLICER = PCASYNTH_PYTHON="$(abspath $(BIN))/python" "$(SLICER)" $(SLICER_OPTIONS)
test-real-slicer: $(ENGINE)
	@test -x "$(SLICER)" || { echo "Give Slicer's program: make test-real-slicer SLICER=PATH"; exit 2; }
	$(IN_SLICER) --python-script "$(CURDIR)/Testing/real_slicer/run_module.py" -- real_slicer.run_self_tests
	rm -rf build/real-slicer
	$(BIN)/pcasynth demo --minutes 0.5 --out build/real-slicer
	$(IN_SLICER) --no-main-window --python-script "$(CURDIR)/PCASynth/Resources/Scripts/batch.py" -- \
		segment "$(CURDIR)/build/real-slicer/project" "$(CURDIR)/build/real-slicer/data/test" \
		--out "$(CURDIR)/build/real-slicer/contours" --scene "$(CURDIR)/build/real-slicer/review.mrb"
	test -s build/real-slicer/review.mrb

# For a machine that has only torch, numpy, scipy and numba: nothing is installed.
test-gpu:
	PYTHONPATH=PCASynth:Testing $(PYTHON) -m unittest -v gpu.test_cuda
	PYTHONPATH=PCASynth:Testing $(PYTHON) -m benchmarks gpu

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

benchmark: $(TOOLS) $(SLICER_PACKAGES)
	$(BIN)/pip install --quiet --editable ".[benchmark]"
	$(SLICER_PYTHON) benchmarks $(NAME)

$(ENGINE): pyproject.toml $(REQUIREMENTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(TOOLS): $(ENGINE)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# For the offline installation and the offline image.
$(WHEELS): $(REQUIREMENTS) Docker/constraints.txt | $(ENGINE)
	$(BIN)/pip download --quiet --dest $(@D) --constraint Docker/constraints.txt --requirement $(REQUIREMENTS) uv
	touch $@

# What the tests need beyond Slicer's own packages. Nothing is installed into Slicer.
.cache/slicer-packages: | $(ENGINE)
	$(BIN)/pip install --quiet --no-warn-conflicts --target $@ pytest safetensors

clean:
	rm -rf $(VENV) .cache build dist
