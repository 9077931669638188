"""What torch's modes, types and layouts allow a kernel of ours."""
