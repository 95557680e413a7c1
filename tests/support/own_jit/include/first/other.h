// Nothing is found here until a test puts it here.
