"""The experiments of the AFM paper (Xiao et al. 2017): `python -m benchmarks.paper FOLDER`."""
