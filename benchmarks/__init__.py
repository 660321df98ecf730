"""Time each feature through the interface that users call, beside its baseline. Run `make bench`."""
