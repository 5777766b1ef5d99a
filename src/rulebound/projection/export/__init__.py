"""A layer outside the process that made it.

text        its model and options as one checked string, which exported programs carry
operator    the torch operator that takes that string
sample      the kernel of an object file: one sample, from its parameters to its checked answer
objects     what an object file holds for a layer, or why there can be none
header      its C header
"""
