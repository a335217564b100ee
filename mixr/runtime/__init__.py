"""The runtime holds compiled programs, and the devices that run their launch plans."""
