"""The types, verdicts and caches of memory and speed. Each framework supplies its own figures."""
