# The plug-in against vLLM's real classes. vLLM brings its own, newer PyTorch, so the package's ops are tested there too.
VLLM_VENV = $(BUILD)/vllm

.PHONY: test-vllm
test-full: test-vllm

test-vllm: install-python
	test -x $(VLLM_VENV)/bin/pip || $(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install --quiet --disable-pip-version-check -r tests/vllm/requirements.txt
	$(VLLM_VENV)/bin/pip $(INSTALL_PREBUILT)
	$(VLLM_VENV)/bin/python -m pytest tests/vllm tests/python/package/test_ops.py tests/python/package/test_modules.py \
		tests/python/package/test_gradients.py tests/python/package/test_compile.py
