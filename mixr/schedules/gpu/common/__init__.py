"""The parts of GPU schedules that the Hopper and multistage main loops share."""
