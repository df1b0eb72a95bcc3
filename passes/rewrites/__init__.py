"""One rewrite to a file. `passes.compile` lists them in order."""
