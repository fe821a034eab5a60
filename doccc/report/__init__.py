"""What a build tells its user: remarks, the region report and its page, and dumps of the stages.

`regions`, `work` and `dump` serve the compiler. The others read a finished library, and import none of it.
"""
