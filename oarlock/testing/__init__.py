"""Checks for users' own tests, and the calibration of a simulator."""

from oarlock.testing.calibration import calibrate
from oarlock.testing.gradients import check_gradients
from oarlock.testing.sweep import check

__all__ = ["calibrate", "check", "check_gradients"]
