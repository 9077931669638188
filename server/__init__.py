"""The REST service that shares tables across a fleet."""
