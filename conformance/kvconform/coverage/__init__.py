"""What an example has reached: lines of the subject, situations and events."""
