"""Questions answered with a search tool."""
