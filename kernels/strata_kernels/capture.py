FORMAT = 1
SIGNATURE = "$signature"
