PYTHON ?= python3
BIN := .venv/bin
DEMO := build/demo
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

# pip compiles nothing here, so a module's bytecode must be kept from its first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo lint test test-all wheels

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@

# The sample comes from the exported folder, through transformers alone.
define SAMPLE
import transformers
transformers.logging.disable_progress_bar()
transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained("$(DEMO)")
model = transformers.AutoModelForCausalLM.from_pretrained("$(DEMO)", dtype="float32")
print("\nA sample of its text:\n")
for start in ("The ", "A class ", "If the "):
    prompt = tokenizer(start, return_tensors="pt")
    ids = model.generate(**prompt, max_length=128, do_sample=True, temperature=0.6, pad_token_id=255)
    print("   ", *tokenizer.decode(ids[0], skip_special_tokens=True).split())
endef

demo: export SAMPLE := $(SAMPLE)
demo: setup
	rm -rf $(DEMO)
	$(BIN)/maingrad train --nproc 2 --device cpu --precision bf16 --max_steps 200 --logging_steps 20 \
		--output_dir $(DEMO)
	@$(BIN)/python -c "$$SAMPLE"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The simulated GPU is seen by a whole process, so the GPU tests have processes of their own.
test: lint
	$(PYTEST) -m "not gpu"
	$(PYTEST) --gpu

test-all: lint
	$(PYTEST) --slow -m "not gpu"
	$(PYTEST) --slow --gpu

wheels: setup
	$(BIN)/python scripts/gpu_check.py --gather-wheels
