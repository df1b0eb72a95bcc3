"""The formats of `transpiler dump`. Each renders the same `Listing`."""
