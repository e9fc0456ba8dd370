"""The confidence adapter, which states the number on a side branch and leaves the actions alone."""
