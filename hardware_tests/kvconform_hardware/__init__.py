"""The suites, controls and device probes as pytest tests under the `hardware` marker."""
