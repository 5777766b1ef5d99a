"""An interior-point method for batches of sparse quadratic programs that share one pattern.

Every sample takes the same steps through the same sparse factorisation, so each vector instruction serves eight.

ldl      the factorisation
method   Mehrotra's predictor and corrector, and the adjoint on the optimal face
batch    scaling samples into lanes, and the kernels
solver   the Python driver
"""
