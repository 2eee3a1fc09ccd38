PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEXT := .venv-next
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo examples test lint docs bench bench-quantization bench-tasks fuzz test-next test-runtimes test-arm test-smoke test-llm test-tasks test-speech cases emulator

# What other packages warn of is shown only if the demo fails.
demo: $(VENV)/.ready
	@$(BIN)/python examples/classify.py 2> $(VENV)/demo.log || { cat $(VENV)/demo.log >&2; false; }

examples: $(VENV)/.ready
	for name in own_model detect embed_sentences; do $(BIN)/python examples/$$name.py || exit; done
	$(BIN)/python examples/transcribe.py src/xnnlower/hub/tasks/sentence.wav

test: $(VENV)/.ready
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.ready
	{ sed '/^| --- /q' docs/operators.md && $(BIN)/python -m xnnlower.backend.operators.table; } > docs/operators.new
	mv docs/operators.new docs/operators.md

bench: $(VENV)/.ready
	$(BIN)/pip install -q -c constraints.txt -e '.[benchmarks]'
	rm -rf build/benchmarks
	$(BIN)/python -m benchmarks.compare
	$(BIN)/python -m benchmarks.applications
	$(BIN)/python -m benchmarks.frames
	$(BIN)/python -m benchmarks.scaling

# Pretrained models under --quantize auto and under the stock quantizer. It needs espeak-ng.
bench-quantization: $(VENV)/.ready
	$(BIN)/pip install -q -c constraints.txt -e '.[benchmarks]'
	rm -rf build/quantization
	$(BIN)/python -m benchmarks.quantization

# Each task beside optimum's ONNX export, and Whisper beside CTranslate2. It needs espeak-ng.
bench-tasks: $(VENV)/.ready
	$(BIN)/pip install -q -c constraints.txt -e '.[benchmarks]'
	$(PYTHON) -m venv .venv-optimum && .venv-optimum/bin/pip install -q 'optimum-onnx[onnxruntime]' timm
	rm -rf build/benchmarks/tasks build/benchmarks/speech
	$(BIN)/python -m benchmarks.tasks --optimum-cli .venv-optimum/bin/optimum-cli
	$(BIN)/python -m benchmarks.speech

fuzz: $(VENV)/.ready
	$(BIN)/python -m tests.differential.campaign --graphs 5000
	$(BIN)/python -m tests.runtime.fuzz --count 20000
	$(BIN)/python -m pytest -q tests/differential/test_opinfo.py --all-samples
	$(BIN)/python -m tests.differential.opinfo

# The tests on the newest supported ExecuTorch, in an environment of its own.
test-next: $(NEXT)/.ready
	$(NEXT)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

# Whole exports of each family and of two pretrained models, and our partitioner in export_llm.
test-llm: $(VENV)/.ready
	$(BIN)/python -m pytest -q -p no:logging tests/llm/slow_*.py

# Whole exports of every task, quantized too, and of pretrained models.
test-tasks: $(VENV)/.ready
	$(BIN)/python -m pytest -q tests/tasks/slow_exports.py

# Speech files on ExecuTorch's own runner. SPEECH_RUNNER names a build of its examples/models/whisper, with XNNPACK.
test-speech: $(VENV)/.ready
	SPEECH_RUNNER='$(SPEECH_RUNNER)' $(BIN)/python -m pytest -q tests/tasks/slow_runner.py

# The operator tests' files, and each known difference, on the wheels of ExecuTorch 1.0 to 1.6. Linux, with a C++ compiler.
test-runtimes: cases
	$(BIN)/python -m pytest -q -n auto tests/runtimes/test_differences.py tests/runtimes/test_recorded.py::test_release tests/runtimes/test_varying_sizes.py

# The same files on three emulated Arm CPUs, and the commands that use the emulator or a phone.
test-arm: cases emulator
	$(BIN)/python -m pytest -q -n auto tests/runtimes/test_recorded.py::test_arm tests/runtimes/test_arm_commands.py

# A few files on the oldest runtime and on emulated Arm.
test-smoke: $(VENV)/.ready emulator
	$(BIN)/python -m pytest -q -n 2 tests/runtimes/test_smoke.py

emulator:
	command -v qemu-aarch64 && command -v aarch64-linux-gnu-g++ && command -v cc || \
		{ $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq qemu-user g++-aarch64-linux-gnu gcc; }

cases: $(VENV)/.ready
	rm -rf build/cases
	$(BIN)/python -m pytest -q -n auto -p tests.runtimes.recording --record build/cases tests/backend

$(VENV)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e '.[examples,test,lint]'
	touch $@

$(NEXT)/.ready: pyproject.toml
	$(PYTHON) -m venv $(NEXT)
	$(NEXT)/bin/pip install -q 'executorch==1.6.0' 'torch==2.15.*' -e '.[test]'
	touch $@
