"""The evidence for a finding: its suspect, timeline, lines and case at serving sizes."""
