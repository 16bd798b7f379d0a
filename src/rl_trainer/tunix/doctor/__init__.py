"""The doctor's checks of Tunix. Only one process at a time can have the TPUs, so `main` imports no JAX."""
