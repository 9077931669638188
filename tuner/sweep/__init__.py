"""A sweep: a workload cut into jobs, the jobs spread over measurers, and the rows merged into a table."""
