PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt

.PHONY: install demo test lint constraints

install: .venv/installed

# The extras' own markers leave DeepSpeed and decord out where they do not run.
# DeepSpeed looks for torch while it builds, so torch goes first.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --upgrade pip
	$(PIP) "$$(grep '^torch==' constraints.txt)"
	$(PIP) --editable '.[test,deepspeed,decord,nuscenes]'
	touch $@

demo: install
	$(BIN)/drive-leo demo $(ARGS)

test: install
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadgroup $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Pin whatever .venv now holds, after the tests have passed with it.
constraints:
	echo '# The versions that CI passes with. Written by `make constraints`.' > constraints.txt
	$(BIN)/python -m pip list --format freeze --exclude-editable --exclude pip --exclude setuptools \
		| sed -E -e 's/\+.*//' -e '/^(nvidia|cuda|triton)/d' \
			-e "s/^(numpy|opencv-python-headless|pyarrow)==.*/&; python_version < '3.13'/" >> constraints.txt
