"""What a run has found, as plain data: between the processes, and in `report.json`."""
