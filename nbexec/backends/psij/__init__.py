"""PBS, LSF, Flux, Cobalt and others, through PSI/J."""
