"""PEFT's LoRA on packed layers. Only this package imports PEFT, and docs/internals/adapters.md has its design."""
