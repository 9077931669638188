"""From a model's config to the GEMMs that one rank runs, without torch. Start at `serving.config_workload`."""
