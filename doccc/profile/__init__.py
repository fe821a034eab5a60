"""Where a library's time and energy go. Only `probes` needs the compiler, and a profile does without it."""
