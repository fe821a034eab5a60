"""What a build tells its user: the region report, and dumps of the stages."""
