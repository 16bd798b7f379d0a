"""What every layer uses: problems, settings with their origins, YAML, hardware and the catalogue."""
