"""What takes both a run and its report: `debias` and `export`."""
