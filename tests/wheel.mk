# The manylinux wheel, installed as a user would: beside the oldest PyTorch that we allow, and the newest that pip gives.
WHEEL_VENV = $(BUILD)/wheel-venv
WHEEL_TORCHES = torch==2.11.0 torch
WHEEL_TESTS = $(addprefix tests/python/package/test_,$(addsuffix .py,ops modules gradients from_logits))

.PHONY: test-wheel
test-full: test-wheel

# The tests' own build is packaged, since `make build` would compile every kernel again.
test-wheel:
	$(MAKE) --assume-old=build wheel
	set -e; for torch in $(WHEEL_TORCHES); do \
		$(PYTHON) -m venv --clear $(WHEEL_VENV); \
		$(WHEEL_VENV)/bin/pip install --quiet --disable-pip-version-check $$torch pytest transformers \
			$(BUILD)/wheel/*manylinux*.whl; \
		$(WHEEL_VENV)/bin/blockscale run --model gpt-oss-20b; \
		$(WHEEL_VENV)/bin/python -m pytest $(WHEEL_TESTS); \
	done
