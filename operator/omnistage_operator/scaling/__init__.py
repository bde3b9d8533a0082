"""From what pods report to how many of them run."""
