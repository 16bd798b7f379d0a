"""All that is particular to one training framework. `jobs.frameworks` loads each package by name."""
