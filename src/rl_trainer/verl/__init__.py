"""What runs inside a verl environment. `plugin` is the entry point; docs/verl.md is the map."""
