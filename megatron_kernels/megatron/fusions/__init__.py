"""One file a fusion: its patches, when it applies, why it would not, and its warm-up calls."""
