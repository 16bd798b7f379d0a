"""The doctor's checks of Tunix. Only one process at a time can have the TPUs, so `main` imports no JAX.

main      all of them, in order
devices   speeds, and an all-reduce
training  a small random model's log-probs, weight sync and checkpoint
"""
