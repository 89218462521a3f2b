"""Times blockscale beside its peers. README.md has the method."""
