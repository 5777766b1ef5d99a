"""Running a policy through scenarios: for gradients, for a report, or in service."""
