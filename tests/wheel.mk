# The manylinux wheel, installed as a user would: beside the oldest PyTorch that we allow, the newest that pip gives, and
# one without CUDA, which PyPI does not have.
WHEEL_ENV = $(BUILD)/wheel-env
WHEEL_TESTS = $(addprefix tests/python/package/test_,$(addsuffix .py,ops modules gradients from_logits))

.PHONY: test-wheel
test-full: test-wheel

# The argument is the PyTorch for pip to install.
define try_wheel
	$(WHEEL_ENV)/bin/python -m pip install --quiet --disable-pip-version-check $1 pytest transformers \
		$(BUILD)/wheel/*manylinux*.whl
	$(WHEEL_ENV)/bin/blockscale run --model gpt-oss-20b
	$(WHEEL_ENV)/bin/python -m pytest $(WHEEL_TESTS)
	rm -r $(WHEEL_ENV)
endef

# The tests' own build is packaged, since `make build` would compile every kernel again.
test-wheel:
	$(MAKE) --assume-old=build wheel
	$(PYTHON) -m venv --clear $(WHEEL_ENV)
	$(call try_wheel,torch==2.11.0)
	$(PYTHON) -m venv $(WHEEL_ENV)
	$(call try_wheel,torch)
	$(VENV)/bin/python tools/conda_environment.py $(WHEEL_ENV) pytorch-cpu pip
	$(WHEEL_ENV)/bin/python -c 'import torch; assert torch.version.cuda is None'
	$(call try_wheel,)
