"""The results: the names of scores, the files that leave a site, and calibrations."""
