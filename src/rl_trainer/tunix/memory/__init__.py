"""The exact memory probe: the TPU compiler on the programs of one GRPO step, with no TPU and no weights.

rehearsal   runs the real learner for one step, on shapes, and catches each program as it is called
programs    lowers a program for TPUs, and has each distinct one compiled once
compiler    the process that holds libtpu: one program in, its memory plan out
"""
