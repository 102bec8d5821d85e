"""The operations of `Detector` that combine several subject packages."""
