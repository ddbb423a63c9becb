"""The jobs on top of plans and runs: diagnose, train, hdf5, calibrate and plot."""
