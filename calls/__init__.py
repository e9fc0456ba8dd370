"""A tool call as fields: parsing, matching, difficulty, rebuilding from parts."""
