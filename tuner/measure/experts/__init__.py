"""Measuring layers of experts: their weights, their routings, and the check."""
