# The whole-model tests on the newest transformers that pip gives. The virtual environment has the oldest that we allow.
NEWEST_TRANSFORMERS = $(abspath $(BUILD))/newest-transformers
TRANSFORMERS_TESTS = $(addprefix tests/python/package/test_,$\
	$(addsuffix .py,models round_trips saving sources refusals families quantizing released generate $\
		adapters qat training_models))

.PHONY: newest-transformers test-newest-transformers family-table
test-full: test-newest-transformers

newest-transformers: install-python
	rm -rf $(NEWEST_TRANSFORMERS)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-warn-conflicts --target $(NEWEST_TRANSFORMERS) \
		'transformers<6'

test-newest-transformers: newest-transformers
	PYTHONPATH=$(NEWEST_TRANSFORMERS) $(PYTEST) -m "full or not full" $(TRANSFORMERS_TESTS)

family-table: newest-transformers
	PYTHONPATH=$(NEWEST_TRANSFORMERS):tests/python $(VENV)/bin/python tests/python/package/family_table.py
