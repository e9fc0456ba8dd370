"""Tasks that come in other forms: a data set of prompts, and other libraries' environments."""
